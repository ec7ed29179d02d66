"""A lost message is made up for, and does nothing if it comes after all."""

import fixtures
from nova.compute import api as compute_api
from nova.compute import manager as compute_manager
from nova.conductor import manager as conductor_manager

from nova_saferaces.recovery import endings
from nova_saferaces.recovery import fence
from tests import functional
from tests.functional import interleave
from tests.functional.base import RaceShown
from tests.functional.base import race
from tests.functional.recovery import base

HOSTS = compute_manager.ComputeManager
TASKS = conductor_manager.ComputeTaskManager
ACTIVE = ('ACTIVE', None, 'host0')


class Losing(base.Recovering):
    def assert_is_harmless(self, server, send, handler, owner=HOSTS):
        before, ended = self.picture(server), self.count_ends(owner, handler)
        send()
        self.until(lambda: ended)
        with self.unless('the late message has run'):
            self.assertEqual(before, self.picture(server))


class LateMessages(Losing):
    def assert_rolled_back(self, server, action, state=ACTIVE):
        with self.unless('it is stuck'):
            self.assertEqual(state, self.state(server))
        self.assertEqual([action], self.fenced(server))
        self.assert_ledger_matches_servers()
        self.assertEqual({}, self.audit())

    @race
    def test_build(self):
        held = self.hold_message(base.TO_HOST, 'build_and_run_instance')
        server = self.start_boot()
        self.until(lambda: held)
        self.wait()
        self.assert_rolled_back(server, 'create', ('ERROR', None, None))
        self.assert_is_harmless(server, held[0], '_do_build_and_run_instance')

    @race
    def test_resize(self):
        server = self.boot_on('host0')
        send = self.lose(server, 'migrate', None, 'prep_resize')
        self.assert_rolled_back(server, 'migrate')
        self.assert_is_harmless(server, send, 'prep_resize')

    @race
    def test_resize_that_the_destination_has_claimed_for(self):
        server = self.boot_on('host0')
        held = self.hold_message(base.TO_HOST, 'resize_instance')
        self.act(server, 'resize', {'flavorRef': self.make_flavor(2)})
        self.until_event(server, 'resize', 'compute_prep_resize')
        self.wait()
        self.assert_rolled_back(server, 'resize')
        self.assert_is_harmless(server, held[0], 'resize_instance')
        self.act(server, 'migrate')
        self.until_state(server, 'VERIFY_RESIZE', None, 'host1')

    @race
    def test_live_migration(self):
        server = self.boot_on('host0')
        send = self.lose(server, 'os-migrateLive', base.LIVE, 'live_migration')
        self.assert_rolled_back(server, 'live-migration')
        self.assert_is_harmless(server, send, 'live_migration')

    @race
    def test_evacuation(self):
        server = self.boot_on('host0')
        self.set_service('host0', forced_down=True)
        held = self.hold_message(base.TO_HOST, 'rebuild_instance')
        self.act(server, 'evacuate', {})
        self.until(lambda: held)
        self.wait(60)
        self.assert_rolled_back(server, 'evacuate')
        self.assert_is_harmless(server, held[0], 'rebuild_instance')
        self.set_service('host0', forced_down=False)
        self.computes['host0'] = self.restart_compute_service(
            self.computes['host0']
        )
        self.assertEqual(['host0'], self.guests(server))

    @race
    def test_shelve(self):
        server = self.boot_on('host0')
        send = self.lose(server, 'shelve', None, 'shelve_instance')
        self.assert_rolled_back(server, 'shelve')
        self.assert_is_harmless(server, send, 'shelve_instance')

    @race
    def test_unshelve(self):
        server = self.offloaded()
        send = self.lose(server, 'unshelve', None, 'unshelve_instance')
        state = ('SHELVED_OFFLOADED', None, None)
        self.assert_rolled_back(server, 'unshelve', state)
        self.assert_is_harmless(server, send, 'unshelve_instance')

    @functional.slow
    def test_each_does_harm_without_the_fence(self):
        self.useFixture(
            fixtures.MockPatchObject(fence, 'refuses', lambda *_: False)
        )
        for test in (
            self.test_build,
            self.test_live_migration,
            self.test_unshelve,
            self.test_evacuation,
        ):
            error = self.assertRaises(RaceShown, test)
            self.assertIn('the late message has run', str(error))
            for server in self.api.get_servers():
                self.api.delete_server(server['id'])
                self.until_gone(server)
            self.sweep()

    def test_messages_to_a_conductor_spare_the_next_operation(self):
        server = self.offloaded()
        send = self.lose(
            server, 'unshelve', None, 'unshelve_instance', base.TO_CONDUCTOR
        )
        again = self.hold_message(base.TO_HOST, 'unshelve_instance')
        self.act(server, 'unshelve')
        self.until(lambda: again)
        self.assert_is_harmless(
            server, send, 'unshelve_instance', type(self.tasks)
        )
        again[0]()
        self.until_state(server, 'ACTIVE', None)

        send = self.lose(
            server, 'migrate', None, 'migrate_server', base.TO_CONDUCTOR
        )
        self.assertEqual(('ACTIVE', None), self.state(server)[:2])
        self.assert_is_harmless(server, send, 'migrate_server', TASKS)
        self.assert_ledger_matches_servers()

    def test_a_refused_handler_spares_the_next_operation(self):
        server = self.boot_on('host0')
        send = self.lose(server, 'migrate', None, 'prep_resize')
        again = self.hold_message(base.TO_HOST, 'prep_resize')
        self.act(server, 'migrate')
        self.until(lambda: again)
        self.assert_is_harmless(server, send, 'prep_resize')
        again[0]()
        self.until_state(server, 'VERIFY_RESIZE', None, 'host1')

    def test_a_host_that_begins_just_before_the_fence_goes_on(self):
        held = self.hold_message(base.TO_HOST, 'build_and_run_instance')
        server = self.start_boot()
        self.until(lambda: held)
        begun = interleave.Gate()

        def begin(real, *args):
            # Stopped before it changes the server, so only its event shows.
            self.wrap(fence, 'refuses', begun.after)
            held[0]()
            begun.wait_until_reached()
            return real(*args)

        self.wrap(endings.Ending, 'take', begin)
        self.wait(150)
        begun.wait_until_reached()
        begun.open()
        self.assertEqual('ACTIVE', self.settled(server)['status'])
        self.assertEqual([], self.fenced(server))
        self.assert_ledger_matches_servers()


class Resends(Losing):
    def lose_delete(self, server, message='terminate_instance', times=1):
        held = self.hold_message(base.TO_HOST, message, times)
        self.api.delete_server(server['id'])
        self.wait()
        return held

    def test_delete(self):
        server = self.boot()
        self.lose_delete(server)
        self.until_gone(server)
        self.assertEqual(([], {}), (self.guests(server), self.ledger()))

    def test_a_soft_delete_stays_soft(self):
        self.flags(reclaim_instance_interval=3600)
        server = self.boot_on('host0')
        held = self.lose_delete(server, 'soft_delete_instance')
        self.until_state(server, 'SOFT_DELETED', None)
        self.act(server, 'restore')
        self.until_state(server, *ACTIVE)
        self.assert_is_harmless(server, held[0], 'soft_delete_instance')

    def test_a_delete_that_keeps_getting_lost_is_undone(self):
        server = self.boot_on('host0')
        held = self.lose_delete(server, times=4)
        self.wait(4 * 180)
        self.assertEqual((4, ACTIVE), (len(held), self.state(server)))
        self._delete_server(server)

    def test_a_server_with_a_volume_needs_service_credentials(self):
        server = self.boot_on('host0', **base.from_volume())
        self.lose_delete(server)
        self.assertEqual(ACTIVE, self.state(server))
        self.flags(auth_type='password', group='cinder')
        self.lose_delete(server)
        self.until_gone(server)

    def test_an_api_that_dies_in_a_local_delete(self):
        server = self.offloaded()
        self.cut_off(compute_api.API, '_local_delete')
        self.api.delete_server(server['id'])
        self.wait()
        self.assertEqual([], self.api.get_servers())

    def test_confirm(self):
        server = self.resized()
        send = self.lose(server, 'confirmResize', None, 'confirm_resize')
        self.until_event(server, 'confirmResize', 'compute_confirm_resize')
        self.assertEqual(('ACTIVE', None, 'host1'), self.state(server))
        self.assert_ledger_matches_servers()
        self.assert_is_harmless(server, send, 'confirm_resize')

    def test_revert(self):
        server = self.resized()
        send = self.lose(server, 'revertResize', None, 'revert_resize')
        self.until_event(
            server, 'revertResize', 'compute_finish_revert_resize'
        )
        self.assertEqual(ACTIVE, self.state(server))
        self.assert_ledger_matches_servers()
        self.assert_is_harmless(server, send, 'revert_resize')

    def test_offload(self):
        self.flags(shelved_offload_time=-1)
        server = self.boot_on('host0')
        self.act(server, 'shelve')
        self.until_event(server, 'shelve', 'compute_shelve_instance')
        send = self.lose(
            server, 'shelveOffload', None, 'shelve_offload_instance'
        )
        self.until_state(server, 'SHELVED_OFFLOADED', None, None)
        self.assertEqual({}, self.ledger())
        self.act(server, 'unshelve')
        self.until_state(server, 'ACTIVE', None)
        self.assert_is_harmless(server, send, 'shelve_offload_instance')
