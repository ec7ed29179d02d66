"""An interrupted boot ends in ERROR, holds nothing, and can be deleted."""

from nova import objects
from nova.compute.manager import ComputeManager
from nova.conductor import manager as conductor_manager
from nova.tests import fixtures as nova_fixtures

from nova_saferaces.recovery import burial
from nova_saferaces.recovery import endings
from nova_saferaces.recovery import fence
from tests import functional
from tests.functional import db_faults
from tests.functional import faults
from tests.functional import interleave
from tests.functional.base import race
from tests.functional.recovery import base

TASKS = conductor_manager.ComputeTaskManager


class Boots(base.Recovering):
    HOSTS = 1

    def setUp(self):
        super().setUp()
        self.cinder = self.useFixture(nova_fixtures.CinderFixture(self))
        self.flags(instances=1, group='quota')
        self.ended = self.count_ends(
            type(self.tasks), 'schedule_and_build_instances'
        )

    def boot_up_to(self, owner, name):
        before = len(self.ended)
        died = self.kill_at(owner, name)
        server = self.start_boot(tags=['kept'], **base.from_volume())
        self.until(lambda: len(self.ended) > before)
        self.assertTrue(died)
        return server

    def assert_ended_cleanly(self, server):
        with self.unless('it stays in BUILD'):
            self.assertEqual(('ERROR', None, None), self.state(server))
        shown = self.api.get_server(server['id'])
        self.assertRegex(shown['fault']['message'], 'interrupted|gave up')
        self.assertEqual(['kept'], shown['tags'])
        self.assertEqual(['create'], self.fenced(server))
        self.assertEqual(({}, {}), (self.ledger(), self.audit()))
        self.assertEqual(1, len(self.api.get_servers()))
        self.assertEqual(204, self.delete(server))
        volumes = self.cinder.volume_ids_for_instance(server['id'])
        self.assertEqual(([], []), (self.api.get_servers(), list(volumes)))

    def delete(self, server):
        return self.call('DELETE', f'/servers/{server["id"]}').status_code

    @race
    def test_a_conductor_that_dies_at_any_step(self):
        # With a quota of one, each boot also shows that the last is gone.
        for owner, step in (
            (TASKS, '_schedule_instances'),
            (objects.HostMapping, 'get_by_host'),
            (TASKS, '_recheck_quota'),
            (TASKS, '_create_tags'),
            (objects.BuildRequest, 'destroy'),
            (base.TO_HOST, 'build_and_run_instance'),
        ):
            server = self.boot_up_to(owner, step)
            self.wait()
            self.assert_ended_cleanly(server)

    def test_a_conductor_that_dies_while_it_buries(self):
        self.set_service('host0', status='disabled')
        server = self.boot_up_to(TASKS, '_create_instance_action_for_cell0')
        self.wait()
        self.assert_ended_cleanly(server)

    @functional.slow
    def test_recovery_may_die_at_any_step(self):
        for owner, step in (
            (endings.Ending, '_read_again'),
            (burial, 'remove_strays'),
            (burial, 'complete_copy'),
            (fence, 'add_event'),
            (endings.Ending, '_drop_build_request'),
            (self.recoverer, '_mend'),
        ):
            server = self.boot_up_to(TASKS, '_recheck_quota')
            died = self.kill_at(owner, step)
            with self.assertRaisesRegex(base.Killed, ''):
                self.wait()
            self.wait(360)
            self.assertTrue(died)
            self.assert_ended_cleanly(server)

    @race
    def test_a_server_deleted_after_its_conductor_died_frees_everything(self):
        for owner, step in (
            (objects.HostMapping, 'get_by_host'),
            (TASKS, '_recheck_quota'),
        ):
            server = self.boot_up_to(owner, step)
            self.assertEqual(204, self.delete(server))
            self.hold(server['id'], host0={'VCPU': 1})  # As if that failed.
            self.wait()
            self.sweep()
            with self.unless('it keeps its claim'):
                self.assertEqual({}, self.ledger())
        self.assertEqual('ACTIVE', self.boot()['status'])

    @race
    def test_a_host_that_lost_placement_in_mid_build(self):
        def fail(host, uuid):
            self.wire.on(faults.anything, faults.unwell)
            return True

        self.fail_spawns(fail)
        server = self.start_boot(tags=['kept'], **base.from_volume())
        self.until(lambda: self.ended)
        self.until_event(
            server, 'create', 'compute__do_build_and_run_instance'
        )
        self.until(lambda: self.wire.count(lambda m, _: m == 'delete') > 1)
        self.wire.heal()
        self.wait()
        self.assert_ended_cleanly(server)

    def test_a_database_that_fails_as_the_fence_is_looked_for(self):
        self.options(database_wait=0)
        ours = self.useFixture(db_faults.OurTransactions())
        begun = self.count_ends(ComputeManager, '_do_build_and_run_instance')

        def fail(name, attempt):
            if 'recovery.fence' in name[0]:
                raise db_faults.lost_connection()
            return attempt()

        ours.hook = fail
        server = self.start_boot(tags=['kept'], **base.from_volume())
        self.until(lambda: begun)
        self.wait()
        self.assert_ended_cleanly(server)

    def test_a_slow_conductor_does_not_undo_a_give_up(self):
        for count, (owner, step) in enumerate(
            (
                (objects.HostMapping, 'get_by_host'),
                (TASKS, '_recheck_quota'),
                (TASKS, '_create_tags'),
                (objects.BuildRequest, 'destroy'),
            )
        ):
            slow = interleave.Gate()
            self.wrap(owner, step, slow.before)
            server = self.start_boot(tags=['kept'], **base.from_volume())
            slow.wait_until_reached()
            outcome = self.repair('--give-up', server['id'])
            slow.open()
            self.until(lambda count=count: len(self.ended) > count)
            self.assertEqual({server['id']: 'done'}, outcome, step)
            self.assertEqual([], self.guests(server))
            self.assert_ended_cleanly(server)

    def test_nor_does_one_that_then_fails(self):
        slow = interleave.Gate()

        def fail(real, *args, **kwargs):
            slow.stop_here()
            self.flags(instances=0, group='quota')
            return real(*args, **kwargs)

        self.wrap(TASKS, '_recheck_quota', fail)
        server = self.start_boot(tags=['kept'], **base.from_volume())
        slow.wait_until_reached()
        self.repair('--give-up', server['id'])
        slow.open()
        self.until(lambda: self.ended)
        self.assert_ended_cleanly(server)
