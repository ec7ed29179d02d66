"""Recovery with its default settings: dead work ends, and slow work does not.

Each test has a lab of its own, so that separate processes can run them side
by side. With STOCK=1, those about slow work run on stock Nova.
"""

import collections
from concurrent import futures
import json
import os
import signal
import time
import unittest

import lab
from lab import mariadb
from lab import rabbitmq
from lab import waiting
from tests.cloud import base
from tests.cloud import programs

STOCK = bool(os.environ.get('STOCK'))
# In seconds.
DEADLINE = 300
PAUSE = 360
OUTAGE = 600
# Services reconnect in this time, and recovery looks three times.
AFTERMATH = 90

HOST = 'compute-11'  # It has room for 24 servers.
SERVICES = ('api', 'glance', 'neutron', 'scheduler-1', 'conductor', HOST)


class RecoveryTest(unittest.TestCase):
    def start_lab(self, name, host_settings=None):
        base.stop_shared_lab()
        name = f'recovery-{name}-stock' if STOCK else f'recovery-{name}'
        spec = lab.Spec(protected=not STOCK, only=SERVICES)
        self.lab = lab.Lab.create(base.ROOT / name, spec)
        self.lab.override(HOST, host_settings or {})
        self.enterContext(self.lab)
        self.compute = self.lab.client('compute')

    def servers(self):
        listed = self.compute.get('/servers/detail').json()['servers']
        return {server['id']: server for server in listed}

    def column(self, database, statement):
        rows = self.lab.sql(database, statement)
        return [value for row in rows for value in row.values()]

    def consumers(self):
        return set(
            self.column('placement', 'SELECT consumer_id FROM allocations')
        )

    def servers_with_event(self, condition):
        """One item for each such event."""
        statement = (
            'SELECT instance_uuid FROM instance_actions a JOIN '
            f'instance_actions_events e ON a.id = action_id WHERE {condition}'
        )
        return sorted(
            self.column('nova_cell0', statement)
            + self.column('nova_cell1', statement)
        )

    def fenced(self):
        return self.servers_with_event("event = 'saferaces_recovery'")


@base.long_form_only
@unittest.skipIf(STOCK, 'stock Nova leaves these servers in BUILD')
class InterruptedTest(RecoveryTest):
    BOOTS = 20

    def test_killed_conductors(self):
        self.start_lab('killed-conductors')
        self.assert_recovers_from_killing(*self.lab.names('conductor'))

    def test_killed_broker(self):
        self.start_lab('killed-broker')
        self.assert_recovers_from_killing('rabbitmq')

    def assert_recovers_from_killing(self, *names):
        with futures.ThreadPoolExecutor(self.BOOTS) as pool:
            boots = [pool.submit(self.lab.boot) for _ in range(self.BOOTS)]
            waiting.until(
                lambda: len(self.consumers()) >= self.BOOTS // 4,
                'the first claims',
                interval=0.05,
            )
            self.lab.kill(*names)
            built = self.column(
                'nova_cell1',
                "SELECT id FROM instances WHERE vm_state = 'active'",
            )
            self.lab.start(*names)
            returned = time.monotonic()
        self.assertLess(len(built), self.BOOTS, 'nothing was interrupted')

        outcomes, seconds = self.watch(returned)
        print(
            f'Killed {", ".join(names)} with {len(built)} built. '
            f'{seconds:.0f} s after the restart: '
            f'{dict(collections.Counter(outcomes.values()))}, '
            f'{len(self.fenced())} fenced'
        )
        self.assertEqual({boot.result() for boot in boots}, set(outcomes))
        left = {u for u, o in outcomes.items() if o not in ('built', 'ended')}
        with self.subTest('only open handlers are left'):
            self.assertEqual(
                {},
                {u: outcomes[u] for u in left if outcomes[u] != 'handler'},
            )
        with self.subTest('the audit lists what is left'):
            self.assertEqual(set(), left - self.audited())

        for uuid in outcomes:
            self.compute.delete(f'/servers/{uuid}')
        waiting.until(
            lambda: not self.servers() and not self.consumers(),
            'the servers and their allocations to go',
            interval=2,
        )

    def watch(self, returned):
        """The outcomes by the deadline, and when they last changed."""
        last, seconds = {}, 0
        while (elapsed := time.monotonic() - returned) < DEADLINE:
            if (outcomes := self.outcomes()) != last:
                last, seconds = outcomes, elapsed
            if set(last.values()) <= {'built', 'ended'}:
                break
            time.sleep(3)
        return last, seconds

    def outcomes(self):
        servers, consumers = self.servers(), self.consumers()
        handlers = self.servers_with_event(
            "event LIKE 'compute%' AND e.finish_time IS NULL"
        )

        def outcome(uuid, server):
            status, holds = server['status'], uuid in consumers
            if status == 'ACTIVE':
                return 'built' if holds else 'ACTIVE with no allocation'
            if status == 'ERROR' and server.get('fault') and not holds:
                return 'ended'
            return 'handler' if uuid in handlers else f'stuck in {status}'

        return {uuid: outcome(uuid, each) for uuid, each in servers.items()}

    def audited(self):
        done = programs.run(
            self.lab,
            *('nova-saferaces', 'audit', '--grace=0', '--format=json'),
            f'--config-file={self.lab.nova_conf}',
        )
        self.assertIn(done.returncode, (0, 1), done.stderr)
        return {row['Subject'] for row in json.loads(done.stdout)}


@base.long_form_only
class SlowIsNotDeadTest(RecoveryTest):
    BOOTS = 5

    def test_paused_conductor(self):
        self.start_lab('paused-conductor')
        self.lab.stop('conductor-2')
        # Hold the boots in a statement. An RPC call would time out.
        with mariadb.connect(self.lab.site, 'nova_cell1') as blocker:
            blocker.cursor().execute('LOCK TABLES instance_extra READ')
            uuids = [self.lab.boot() for _ in range(self.BOOTS)]
            waiting.until(
                lambda: self.blocked_inserts() == self.BOOTS,
                'the conductor to hold every boot',
            )
            self.lab.signal('conductor-1', signal.SIGSTOP)
        self.lab.start('conductor-2')
        time.sleep(PAUSE)
        self.assert_waiting(uuids)
        self.lab.signal('conductor-1', signal.SIGCONT)
        self.assert_built(uuids)

    def test_broker_outage(self):
        uuids = self.queue_builds('broker-outage')
        self.lab.signal('rabbitmq', signal.SIGSTOP)
        time.sleep(OUTAGE)
        self.lab.signal('rabbitmq', signal.SIGCONT)
        self.assert_built_once_the_host_wakes(uuids)

    def test_database_outage(self):
        uuids = self.queue_builds('database-outage')
        self.lab.kill('mariadb')
        time.sleep(OUTAGE)
        self.lab.start('mariadb')
        self.assert_built_once_the_host_wakes(uuids)

    def blocked_inserts(self):
        (count,) = self.column(
            'information_schema',
            'SELECT COUNT(*) FROM processlist '
            "WHERE info LIKE 'INSERT INTO instance_extra%'",
        )
        return count

    def queue_builds(self, name):
        # The broker must drop the paused host before Nova finds it down.
        # Builds sent sooner would be in its socket, and be delivered twice.
        impatient = {'heartbeat_timeout_threshold': 15}
        self.start_lab(name, {'oslo_messaging_rabbit': impatient})
        self.lab.signal(HOST, signal.SIGSTOP)
        waiting.until(
            lambda: not self.host_queue().consumer_count,
            'the broker to drop the host',
            interval=2,
        )
        uuids = [self.lab.boot() for _ in range(self.BOOTS)]
        waiting.until(
            lambda: (
                not self.column('nova_api', 'SELECT id FROM build_requests')
                and self.host_queue().message_count >= self.BOOTS
            ),
            'the builds to be queued',
            interval=2,
        )
        return uuids

    def host_queue(self):
        with rabbitmq.connect(self.lab.site) as connection:
            channel = connection.channel()
            return channel.queue_declare(f'compute.{HOST}', passive=True)

    def statuses(self):
        return {uuid: each['status'] for uuid, each in self.servers().items()}

    def assert_waiting(self, uuids):
        self.assertEqual(dict.fromkeys(uuids, 'BUILD'), self.statuses())

    def assert_built_once_the_host_wakes(self, uuids):
        time.sleep(AFTERMATH)
        self.assert_waiting(uuids)
        self.lab.signal(HOST, signal.SIGCONT)
        self.assert_built(uuids)

    def assert_built(self, uuids):
        waiting.until(
            lambda: 'BUILD' not in self.statuses().values(),
            'the builds to end',
            interval=2,
        )
        self.assertEqual(dict.fromkeys(uuids, 'ACTIVE'), self.statuses())
        self.assertEqual(set(uuids), self.consumers())
        self.assertEqual([], self.fenced())
        self.assertEqual(
            sorted(uuids), self.servers_with_event("event LIKE 'compute%'")
        )
