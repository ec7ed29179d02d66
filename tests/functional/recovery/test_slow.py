"""Slow is not dead: each of these waits ten minutes, and ends as on stock."""

import contextlib

import fixtures
from nova import baserpc
from nova.compute import manager as compute_manager
import oslo_messaging as messaging

from nova_saferaces import metrics
from nova_saferaces.db import leases
from nova_saferaces.recovery import conductors
from tests import functional
from tests.functional import db_faults
from tests.functional import interleave
from tests.functional.base import as_on_stock
from tests.functional.recovery import base

LONG = 600


class Slow(base.Recovering):
    def configure(self):
        self.flags(max_concurrent_builds=1, max_concurrent_snapshots=1)

    def assert_unharmed(self, *servers):
        for server in servers:
            self.assertEqual('ACTIVE', self.settled(server)['status'])
            self.assertEqual([], self.fenced(server))
        self.assert_ledger_matches_servers()

    def queue_a_build(self):
        """No host has its message yet. Gives a call that sends it."""
        held = self.hold_message(base.TO_HOST, 'build_and_run_instance')
        server = self.start_boot()
        self.until(lambda: held)
        return server, held[0]

    @contextlib.contextmanager
    def pings_of(self, service, answer):
        """`answer(stock)` stands in for a service's answer."""
        real = baserpc.BaseRPCAPI.ping

        def ping(endpoint, context, arg):
            stock = real(endpoint, context, arg)
            return answer(stock) if endpoint.service_name == service else stock

        with fixtures.MockPatchObject(baserpc.BaseRPCAPI, 'ping', ping):
            yield

    def unanswered(self, stock):
        raise messaging.MessagingTimeout('paused')

    @as_on_stock
    def test_a_long_download_and_the_build_that_waits_behind_it(self):
        download = interleave.Gate()
        self.wrap(self.computes['host0'].driver, 'spawn', download.before)
        queued = self.count_ends(
            compute_manager.ComputeManager, 'build_and_run_instance'
        )
        first = self.start_boot(availability_zone='nova:host0')
        download.wait_until_reached()
        second = self.start_boot(availability_zone='nova:host0')
        self.until(lambda: len(queued) == 2)
        self.wait(LONG)
        self.assertEqual({}, self.audit(grace=3600))
        self.assertRegex(self.said, '2 more .* audit --grace 0" shows them')
        download.open()
        self.assert_unharmed(first, second)

    def test_a_long_download_holds_no_lost_build_once_a_slot_is_seen_free(
        self,
    ):
        self.flags(max_concurrent_builds=2)
        self.computes['host0'] = self.restart_compute_service(
            self.computes['host0']
        )
        download = interleave.Gate()
        self.wrap(self.computes['host0'].driver, 'spawn', download.before)
        slow = self.start_boot(availability_zone='nova:host0')
        download.wait_until_reached()
        held = self.hold_message(base.TO_HOST, 'build_and_run_instance')
        lost = self.start_boot(availability_zone='nova:host0')
        self.until(lambda: held)
        self.wait()
        self.assertEqual('BUILD', self.state(lost)[0])

        later = self.start_boot(availability_zone='nova:host0')
        self.until_event(later, 'create', 'compute__do_build_and_run_instance')
        self.wait()

        self.assertEqual('ERROR', self.state(lost)[0])
        download.open()
        self.assert_unharmed(slow, later)

    @as_on_stock
    def test_a_long_live_migration_and_the_one_that_waits_behind_it(self):
        servers = self.boot_on('host0'), self.boot_on('host0')
        copying = interleave.Gate()
        self.wrap(
            self.computes['host0'].driver, 'live_migration', copying.before
        )
        for server, status in zip(servers, ('running', 'queued')):
            self.act(server, 'os-migrateLive', base.LIVE)
            self.until_move_is(server, status)
        self.wait(LONG)
        self.assertEqual({}, self.audit(grace=3600))
        outcomes = self.repair(*(f'--give-up={s["id"]}' for s in servers))
        self.assertEqual(['refused'] * 2, list(outcomes.values()))
        copying.open()
        self.until(lambda: self.servers_by_host() == {'host1': 2})
        self.until(lambda: len(self.ledger()) == 2)
        self.assert_unharmed(*servers)

    @as_on_stock
    def test_a_slow_conductor(self):
        moving, slow = self.boot_on('host0'), interleave.Gate()
        self.wrap(self.tasks.query_client, 'select_destinations', slow.after)
        self.act(moving, 'migrate')
        slow.wait_until_reached()
        self.wait(LONG)
        outcomes = self.repair('--give-up', moving['id'])
        self.assertEqual({moving['id']: 'refused'}, outcomes)
        slow.open()
        self.until_state(moving, 'VERIFY_RESIZE', None)
        self.assertEqual([], self.fenced(moving))

    @as_on_stock
    def test_a_slow_conductor_of_a_boot(self):
        """It is registered in a cell, which the server is not yet in."""
        slow = interleave.Gate()
        self.wrap(self.tasks, '_schedule_instances', slow.after)
        server = self.start_boot()
        slow.wait_until_reached()
        self.wait(LONG)
        slow.open()
        self.assert_unharmed(server)

    def test_a_paused_service_or_a_broker_that_is_down(self):
        for service in ('conductor', 'compute'):
            server, send = self.queue_a_build()
            self.wait(120)
            with self.pings_of(service, self.unanswered):
                self.wait(LONG)
            self.wait(120)  # The wait has started anew.
            send()
            self.assert_unharmed(server)

    @functional.slow
    def test_one_paused_worker_of_several(self):
        def one_of_two(answer):
            answer['saferaces']['workers'] = 2
            return answer

        server, send = self.queue_a_build()
        with self.pings_of('conductor', one_of_two):
            self.wait(LONG)
        send()
        self.assert_unharmed(server)

    def test_a_database_that_is_down_or_frozen(self):
        server, send = self.queue_a_build()
        writer = self.useFixture(db_faults.Writer())
        self.wait(120)
        writer.error = db_faults.read_only
        self.wait(LONG)
        writer.error = None
        self.wait(120)
        self.seconds += LONG  # With no look at all.
        self.wait(120)
        send()
        self.assert_unharmed(server)

    def test_a_conductor_that_is_down_is_taken_for_gone_in_the_end(self):
        self.useFixture(
            fixtures.MockPatchObject(conductors, 'PING_TIMEOUT', 0.5)
        )
        self.start_service('conductor', host='other').stop()
        server, _ = self.queue_a_build()
        self.wrap(conductors, 'is_up', lambda _, row: row.host != 'other')
        self.seconds += 690
        self.wait(180)
        self.assertEqual('BUILD', self.state(server)[0])
        self.assertIn('may only be paused', self.stdlog.logger.output)
        self.wait(180)
        self.assertEqual('ERROR', self.state(server)[0])

    def assert_only_reported(self, server, why):
        gauges = []
        self.wrap(metrics, 'set_findings', lambda _, new: gauges.append(new))
        self.wait(270)
        self.assertEqual('BUILD', self.state(server)[0])
        self.assertEqual(1, gauges[-1]['stuck-in-scheduling'])
        self.assertIn(f'is stuck: {why}', self.stdlog.logger.output)
        found = self.audit(grace=3600)
        self.assertEqual([('stuck-in-scheduling', server['id'])], list(found))
        self.assertEqual(1, self.code)

    def test_beside_a_stock_conductor_it_is_only_reported(self):
        def stock(answer):
            return {'service': answer['service'], 'arg': answer['arg']}

        server, send = self.queue_a_build()
        with self.pings_of('conductor', stock):
            self.assert_only_reported(server, 'a conductor is stock')
            outcomes = self.repair('--give-up', server['id'], grace=3600)
        self.assertEqual({server['id']: 'refused'}, outcomes)
        send()
        self.assert_unharmed(server)

    def test_with_the_switch_off_it_is_only_reported(self):
        self.options(recover_operations=False)
        self.restart_recovery()
        server, _ = self.queue_a_build()
        self.assert_only_reported(server, 'recover_operations is off')
        outcomes = self.repair('--give-up', server['id'], grace=3600)
        self.assertEqual({server['id']: 'done'}, outcomes)

    def test_one_worker_looks_and_another_takes_over(self):
        self.wait(30)
        server, _ = self.queue_a_build()
        self.restart_recovery()
        self.wait()
        self.assertEqual('BUILD', self.state(server)[0])
        interleave.expire_leases('recovery')
        self.wait()
        self.assertEqual('ERROR', self.state(server)[0])
        self.assertEqual(['recovery'], list(leases.live('recovery')))
