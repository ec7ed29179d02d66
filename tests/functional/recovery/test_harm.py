"""Ending an operation harms neither its guest nor what comes next."""

from nova.compute import api as compute_api
from nova.compute import manager as compute_manager
from nova.conductor import manager as conductor_manager

from nova_saferaces.cloud import servers
from tests.functional import interleave
from tests.functional.base import IMAGE
from tests.functional.base import as_on_stock
from tests.functional.recovery import base

HOSTS = compute_manager.ComputeManager
TASKS = conductor_manager.ComputeTaskManager
ACTIVE = ('ACTIVE', None, 'host0')


class RequestSpecs(base.Recovering):
    """The next move claims the flavor that the request spec has."""

    def assert_unshelves_with(self, server, vcpus):
        self.act(server, 'shelve')
        self.until_state(server, 'SHELVED_OFFLOADED', None, None)
        self.act(server, 'unshelve')
        self.until_state(server, 'ACTIVE', None)
        shown = self.api.get_server(server['id'])['flavor']['vcpus']
        held = sum(self.ledger()[server['id']].values())
        self.assertEqual((vcpus, vcpus), (shown, held))

    def test_after_a_resize_that_was_undone(self):
        server = self.boot_on('host0', flavor=self.make_flavor(4))
        ended = self.count_ends(TASKS, 'migrate_server')
        self.lose(server, 'resize', {'flavorRef': self.flavor}, 'prep_resize')
        self.assertEqual((1, ACTIVE), (len(ended), self.state(server)))
        self.assert_unshelves_with(server, 4)

    def test_after_a_revert_that_was_undone(self):
        server = self.boot_on('host0', **base.from_volume())
        self.act(server, 'resize', {'flavorRef': self.make_flavor(4)})
        self.until_event(server, 'resize', 'compute_finish_resize')
        self.lose(server, 'revertResize', None, 'revert_resize')
        self.act(server, 'confirmResize')
        self.until_event(server, 'confirmResize', 'compute_confirm_resize')
        self.assert_unshelves_with(server, 4)


class Live(base.Recovering):
    def configure(self):
        self.flags(max_concurrent_builds=1, max_concurrent_snapshots=1)

    def switch_unseen(self, server):
        """Its guest reaches host1 while nova-compute on host0 is stopped."""
        source, target = self.computes['host0'], self.computes['host1']

        def switch(real, *args, **kwargs):
            guest = source.driver.instances.pop(server['id'])
            target.driver.instances[server['id']] = guest

        self.wrap(source.driver, 'live_migration', switch)
        self.act(server, 'os-migrateLive', base.LIVE)
        self.until(lambda: self.guests(server) == ['host1'])
        source.manager.init_host(source.service_ref)

    @as_on_stock
    def test_a_guest_that_switched_while_its_source_restarted(self):
        server = self.boot_on('host0')
        self.switch_unseen(server)
        self.wait(300)
        self.assertIn('host1', self.ledger()[server['id']])

    @as_on_stock
    def test_undoing_a_later_operation_does_not_show_where_the_guest_is(self):
        server = self.boot_on('host0', **base.from_volume())
        self.switch_unseen(server)
        self.act(server, 'os-resetState', {'state': 'error'})
        self.wait(300)
        self.assertIn('host1', self.ledger()[server['id']], 'too soon')
        self.hold_message(base.TO_HOST, 'terminate_instance')
        self.api.delete_server(server['id'])
        self.wait(300)
        if self.protected:
            self.assertEqual(['delete'], self.fenced(server))
        self.assertIn('host1', self.ledger()[server['id']])

    @as_on_stock
    def test_an_api_that_is_paused_before_it_records_the_action(self):
        server, paused = self.boot_on('host0'), interleave.Gate()
        self.wrap(compute_api.API, '_record_action_start', paused.before)
        ended = self.count_ends(TASKS, 'live_migrate_instance')
        asked = interleave.start(
            lambda: self.act(server, 'os-migrateLive', base.LIVE)
        )
        paused.wait_until_reached()
        self.wait(300)
        paused.open()
        asked.result(60)
        self.until(lambda: ended)
        self.until(lambda: set(self.migrations(server)) <= set(servers.OVER))
        # Either it has moved, or nothing has happened.
        self.assertIn(
            (self.state(server)[0], 'Error' in self.hosts_results(server)),
            [('ACTIVE', False)],
        )

    def hosts_results(self, server):
        events = self.events(server).items()
        return [r for (_, name), r in events if name.startswith('compute_')]

    def test_a_late_evacuation_spares_a_rebuild(self):
        server = self.boot_on('host0')
        self.set_service('host0', forced_down=True)
        send = self.lose(
            server, 'evacuate', {}, 'rebuild_instance', base.TO_CONDUCTOR
        )
        self.set_service('host0', forced_down=False)
        held = self.hold_message(base.TO_HOST, 'rebuild_instance')
        ended = self.count_ends(type(self.tasks), 'rebuild_instance')
        self.act(server, 'rebuild', {'imageRef': IMAGE})
        self.until(lambda: held and ended)
        send()
        self.until(lambda: len(ended) == 2)
        self.assertEqual(
            ('REBUILD', 'rebuilding', 'host0'), self.state(server)
        )
