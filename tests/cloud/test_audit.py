"""Audit and repair on real damage. Each test has a lab of its own."""

import collections
import contextlib
import dataclasses
import datetime
import json
import signal
import subprocess
import sys
import tempfile
import threading
import unittest

import lab
from lab import mariadb
from lab import processes
from lab import scheduler_rpc
from lab import waiting
from lab.faults import database
from lab.faults import plan
from lab.faults import report
from lab.faults import run
from lab.faults.checker import finding
from lab.faults.checker import verdict
from lab.faults.checker.excuses import LONGEST_SILENCE
from lab.faults.history import History
from lab.faults.injector import Injector
from lab.trials import stage
from nova_saferaces.tools.audit import repair_journal
from tests.cloud import base
from tests.cloud import bystanders
from tests.cloud import programs

# Those that leave something to mend, and those that strike repair itself.
FAULTS = (
    'kill-conductor',
    'kill-api',
    'restart-database',
    'down-placement',
    '5xx-placement',
    'slow-placement',
    'drop-reply-placement',
)
# Seconds; just over the longest that a fault stalls a call.
GRACE = 12


class AuditTest(unittest.TestCase):
    def setUp(self):
        base.stop_shared_lab()
        self.directory = base.ROOT / 'audit'

    def command(self, *arguments):
        done = programs.run(
            self.lab,
            'nova-saferaces',
            *arguments,
            f'--config-file={self.lab.nova_conf}',
            '--grace=0',
            '--format=json',
        )
        self.assertIn(done.returncode, (0, 1), done.stderr)
        return json.loads(done.stdout)

    def mend_all(self, found, *arguments):
        """One pass, in which the operator names all that needs naming."""
        named = [
            f'{flag}={row["Subject"]}'
            for row in found
            for flag in ('--give-up', '--consumer')
            if flag in row['Remedy']
        ]
        return self.command('repair', '--apply', *named, *arguments)

    def broken_rules(self):
        """By the fault run's checker, which shares no code with the audit."""
        return [
            found
            for found in verdict.of_state(database.read(self.lab))
            # It names its last host, but holds nothing and can be unshelved.
            if found.detail != 'is stuck in shelved_offloaded/None'
        ]


@base.long_form_only
class StockDamageTest(AuditTest):
    def test_what_stock_nova_breaks_is_found_mended_and_restored(self):
        settings = {'DEFAULT': {'rpc_response_timeout': 20}}
        spec = lab.Spec(protected=False, settings=settings)
        self.lab = self.enterContext(lab.Lab.create(self.directory, spec))
        self.compute = self.lab.client('compute')
        expected = {
            **self.free_a_claim_in_flight(),
            **self.repeat_a_request(),
            **self.work_without_placement(),
            **self.outlast_and_kill_the_conductors(),
        }

        found = self.command('audit')
        with self.subTest('the audit'):
            self.assertEqual(
                expected, {r['Subject']: r['Kind'] for r in found}
            )
        # With no fence, only its user can end a stuck boot.
        stuck = next(r for r in found if r['Kind'] == 'stuck-in-scheduling')
        self.compute.delete(f'/servers/{stuck["Subject"]}')
        damaged, found = database.read(self.lab), self.command('audit')
        path = f'{self.enterContext(tempfile.TemporaryDirectory())}/journal'
        done = self.mend_all(found, f'--journal={path}')
        self.assertEqual({'done'}, {row['Outcome'] for row in done}, done)
        self.assertEqual([], self.broken_rules())
        self.assertEqual([], self.command('audit'))

        done = self.command('repair', '--apply', f'--undo={path}')
        self.assertEqual({'done'}, {row['Outcome'] for row in done}, done)
        restored = database.read(self.lab)
        for part in ('holdings', 'by_uuid', 'hosts'):
            self.assertEqual(getattr(damaged, part), getattr(restored, part))
        self.assertFalse(self.lab.sql('nova_api', "SHOW TABLES LIKE 'safer%'"))

    def free_a_claim_in_flight(self):
        with self.paused('compute-01'):
            server = self.lab.boot(host='compute-01')
            self.until(lambda now: server in now.holdings)
            programs.run(
                self.lab,
                'nova-manage',
                f'--config-file={self.lab.nova_conf}',
                *('placement', 'audit', '--delete'),
            )
        self.until_state(server, 'active')
        return {server: 'missing-allocation'}

    def repeat_a_request(self):
        server = self.lab.boot(host='compute-02')
        self.until_state(server, 'active')
        stray = scheduler_rpc.new_request(memory_mb=1024)
        stray.spec.ignore_hosts = ['compute-02']
        with contextlib.closing(scheduler_rpc.Schedulers(self.lab)) as rpc:
            rpc.select(stray)
            rpc.select(dataclasses.replace(stray, servers=[server]))
        return {
            server: 'doubled-allocation',
            stray.servers[0]: 'unknown-consumer',
        }

    def work_without_placement(self):
        deleted, moved = (
            self.lab.boot(host='compute-03'),
            self.lab.boot(host='compute-04'),
        )
        self.until_state(deleted, 'active')
        self.until_state(moved, 'active')
        self.compute.post(f'/servers/{moved}/action', json={'migrate': None})
        self.until_state(moved, 'resized')
        pool = stage.Stage(self.lab).aggregate()
        # With its host down, the API deletes the server by itself.
        listed = self.compute.get('/os-services?host=compute-03').json()
        self.compute.put(
            f'/os-services/{listed["services"][0]["id"]}',
            json={'forced_down': True},
        )
        self.lab.kill('placement', 'compute-03')
        self.compute.delete(f'/servers/{deleted}')
        self.compute.post(
            f'/servers/{moved}/action', json={'confirmResize': None}
        )
        self.compute.post(
            f'{pool.path}/action',
            json={'add_host': {'host': 'compute-05'}},
            raise_exc=False,
        )
        self.until(lambda now: not now.busy and deleted not in now.by_uuid)
        self.lab.start('placement')
        return {
            deleted: 'orphaned-allocation',
            moved: 'migration-allocation',
            'compute-05': 'member-only-in-nova',
        }

    def outlast_and_kill_the_conductors(self):
        conductors = self.lab.names('conductor')
        with self.paused(*self.lab.names('scheduler')):
            buried = self.lab.boot()
            self.until_state(buried, 'error')
        self.until(lambda now: buried in now.holdings)
        # A conductor claims, then waits here to record the server in its cell.
        with mariadb.connect(self.lab.site, 'nova_cell1') as blocker:
            blocker.cursor().execute('LOCK TABLES instance_extra READ')
            stuck = self.lab.boot()
            self.until(lambda now: stuck in now.holdings)
            self.lab.kill(*conductors)
        return {buried: 'unbuilt-allocation', stuck: 'stuck-in-scheduling'}

    @contextlib.contextmanager
    def paused(self, *names):
        for name in names:
            self.lab.signal(name, signal.SIGSTOP)
        yield
        for name in names:
            self.lab.signal(name, signal.SIGCONT)

    def until(self, holds):
        waiting.until(
            lambda: holds(database.read(self.lab)), 'Nova', 120, interval=1
        )

    def until_state(self, server, state):
        self.until(
            lambda now: (
                server not in now.busy
                and now.by_uuid[server].vm_state == state
            )
        )


@base.long_form_only
class UnderFaultsTest(AuditTest):
    def test_a_repair_loop_harms_nothing_and_one_pass_leaves_all_clean(self):
        seed = base.fault_seed()
        history = History(seed)
        going = self.enterContext(run.running(self.directory, history, True))
        self.lab = going.lab
        journals = self.lab.site.data('journals')
        victims = bystanders.Bystanders(self.lab)
        with self.watching(going.watcher) as seen, self.repairing(journals):
            with going.workload.running(), victims.being_broken():
                injector = Injector(self.lab, history, *going.proxies)
                injector.run(plan.make(seed, 3 * len(FAULTS), FAULTS))
            self.until_nothing_changes(seen)
            going.observe()

        writes = [
            entry
            for path in journals.glob('*.jsonl')
            for entry in repair_journal.read(path, lambda _: None)
        ]
        print(f'{len(history.operations)} operations, {self.passes} passes')
        print('In the loop:', collections.Counter(e['kind'] for e in writes))
        with self.subTest('the servers that were broken on purpose'):
            print(f'{victims.breakages} allocations broken on purpose')
            self.assertGreater(victims.breakages, bystanders.COUNT)
            self.assertEqual(victims.rightful, victims.held())
            self.assertIn('doubled-allocation', {e['kind'] for e in writes})
        for entry in writes:
            if entry['subject'] not in victims.rightful:
                with self.subTest('a write of the loop'):
                    self.assert_was_needed(entry, seen)
        with self.subTest('the fault run'):
            judged = verdict.check(going.record.snapshots, history)
            text = report.text(going.record, judged)
            self.assertFalse(judged.violations, text)
            self.assertGreater(self.passes, 10)

        before = database.read(self.lab)
        found = self.command('audit')
        print('Afterwards:', collections.Counter(r['Kind'] for r in found))
        done = self.mend_all(found)
        if unsure := [row for row in done if 'either host' in row['Detail']]:
            print(f'{len(unsure)} live migrations need naming a second time')
            done = self.mend_all(self.command('audit'))
        # Where a host may be at work, giving up is refused.
        left = {
            row['Subject']
            for row in done
            if row['Kind'].startswith('stuck') and row['Outcome'] != 'done'
        }
        reported = {row['Subject'] for row in self.command('audit')}
        self.assertLessEqual(reported, left, done)
        self.assertLessEqual({f.subject for f in self.broken_rules()}, left)
        after = database.read(self.lab)
        self.assertEqual(
            {server.uuid: server.host for server in before.servers},
            {server.uuid: server.host for server in after.servers},
        )

    def until_nothing_changes(self, seen):
        """For so long that whatever is still busy is stuck."""

        def is_still():
            now = seen[-1]
            lately = (s for s in seen[::-1] if s.at > now.at - LONGEST_SILENCE)
            return all(each.servers == now.servers for each in lately)

        waiting.until(is_still, 'the cloud to come to rest', interval=2)

    def assert_was_needed(self, entry, snapshots):
        """The checker saw the same damage just before, on an idle server."""
        at = datetime.datetime.fromisoformat(entry['at']).timestamp()
        earlier = [snapshot for snapshot in snapshots if snapshot.at < at][-1]
        broken = list(verdict.of_state(earlier))
        if entry['change'] == 'membership':
            texts = [f.detail for f in broken if f.rule == finding.MIRROR]
            self.assertIn(entry['host'], ' '.join(texts), entry)
            return
        self.assertNotIn(entry['subject'], earlier.busy, entry)
        concerned = {entry['subject'], *entry['consumers']}
        self.assertTrue(concerned & {f.subject for f in broken}, entry)
        server = earlier.by_uuid.get(entry['subject'])
        own = entry['consumers'].get(entry['subject'])
        if server and server.host and own:
            self.assertIn(server.resources, own['after'].values(), entry)

    @contextlib.contextmanager
    def watching(self, watcher):
        seen, over = [watcher.latest], threading.Event()

        def watch():
            while not over.is_set() and (now := watcher.after(seen[-1].at)):
                seen.append(now)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield seen
        finally:
            over.set()

    @contextlib.contextmanager
    def repairing(self, journals):
        """With a scheduler's settings, so through the faulty proxy."""
        log = self.lab.directory / 'log' / 'repair-loop.log'
        with log.open('w') as output:
            loop = subprocess.Popen(
                [
                    *(sys.executable, '-m', 'tests.cloud.repair_loop'),
                    *(journals, str(GRACE)),
                    *self.lab.config_files('scheduler-1'),
                ],
                env=processes.environment({}),
                stdout=output,
                stderr=output,
            )
        try:
            yield
            (journals / 'stop').touch()
            loop.wait(120)
        finally:
            loop.kill()
        self.passes = log.read_text().splitlines().count('whole')
