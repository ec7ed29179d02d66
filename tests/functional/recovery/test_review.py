"""Inputs on which recovery harms a server, misses one, or never stops."""

import shlex

from nova import exception
from nova import objects
from nova.compute import api as compute_api
from nova.compute import claims
from nova.compute import manager as compute_manager
from nova.conductor import manager as conductor_manager
from nova.network import neutron
import sqlalchemy as sa

from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers
from nova_saferaces.db import engine
from nova_saferaces.recovery import conductors
from nova_saferaces.recovery import hosts
from tests.functional import interleave
from tests.functional.base import IMAGE
from tests.functional.base import as_on_stock
from tests.functional.recovery import base

HOSTS = compute_manager.ComputeManager
TASKS = conductor_manager.ComputeTaskManager
ACTIVE = ('ACTIVE', None, 'host0')


class Reviewed(base.Recovering):
    def lose(self, server, action, arguments, message, client=base.TO_HOST):
        held = self.hold_message(client, message)
        self.act(server, action, arguments)
        self.until(lambda: held)
        self.wait(300)
        return held[0]

    def lose_boot(self):
        """One that has only its build request."""
        held = self.hold_message(
            base.TO_CONDUCTOR, 'schedule_and_build_instances'
        )
        server = self.start_boot()
        self.until(lambda: held)
        return server

    def change_mapping(self, server, **values):
        its = servers.MAPPINGS.update().filter_by(instance_uuid=server['id'])
        engine.change(its.values(**values))

    def count_faults(self):
        query = sa.text('SELECT id FROM instance_faults')
        return len(cells.AllCells(self.context).rows(query))


class Leftovers(Reviewed):
    """What older releases of Nova have left in the databases."""

    def running_with_build_request(self):
        self.cut_off(objects.BuildRequest, 'destroy')
        server = self.start_boot(availability_zone='nova:host0')
        self.until_state(server, *ACTIVE)
        self.until_event(
            server, 'create', 'compute__do_build_and_run_instance'
        )
        return server

    @as_on_stock
    def test_a_running_server_with_a_build_request(self):
        server = self.running_with_build_request()
        self.wait()
        self.assertEqual(ACTIVE, self.state(server))

    def test_a_running_server_whose_mapping_has_no_cell(self):
        server = self.running_with_build_request()
        self.change_mapping(server, cell_id=None)
        self.wait()
        found = servers.look_up_mappings([server['id']])
        self.assertFalse(found[server['id']].is_buried)

    def test_a_mapping_from_before_queued_for_delete(self):
        server = self.lose_boot()
        self.change_mapping(server, queued_for_delete=None)
        self.wait(600)
        self.assertEqual(('ERROR', None, None), self.state(server))

    def test_a_build_request_with_no_mapping_can_be_removed(self):
        server = self.lose_boot()
        its = servers.MAPPINGS.delete().filter_by(instance_uuid=server['id'])
        engine.change(its)
        self.wait()
        self.assertEqual([], self.api.get_servers())


class RequestSpecs(Reviewed):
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


class Missed(Reviewed):
    HOSTS = 3

    def test_a_delete_that_its_user_keeps_asking_for(self):
        server = self.boot_on('host0')
        self.hold_message(base.TO_HOST, 'terminate_instance')
        for _ in range(10):
            self.call('DELETE', f'/servers/{server["id"]}')
            self.wait(60)
        self.assertEqual([], self.api.get_servers())

    def test_a_move_of_a_server_that_was_once_evacuated(self):
        server = self.boot_on('host0')
        self.set_service('host0', forced_down=True)
        self.act(server, 'evacuate', {})
        self.until_event(server, 'evacuate', 'compute_rebuild_instance')
        self.wrap(conductors, 'is_up', lambda _, row: row.host != 'host0')
        self.lose(server, 'migrate', None, 'migrate_server', base.TO_CONDUCTOR)
        self.assertEqual(('SHUTOFF', None), self.state(server)[:2])

    def test_a_build_that_is_lost_after_two_hosts_failed(self):
        """Nova finishes the first event of a name, and never the second."""
        self.fail_spawns(lambda host, uuid: True)
        ended = self.count_ends(HOSTS, '_do_build_and_run_instance')
        sent = []

        def lose_second(real, *args, **kwargs):
            sent.append(real)
            return real(*args, **kwargs) if len(sent) == 1 else None

        self.wrap(base.TO_CONDUCTOR, 'build_instances', lose_second)
        server = self.start_boot()
        self.until(lambda: len(ended) == 2)
        self.wait(300)
        self.assertEqual(('ERROR', None, None), self.state(server))

    def test_a_resize_that_is_lost_after_a_reschedule(self):
        server, tried = self.boot_on('host0'), []

        def fail_first(real, *args, **kwargs):
            tried.append(real)
            if len(tried) == 1:
                raise exception.ComputeResourcesUnavailable(reason='full')
            return real(*args, **kwargs)

        self.wrap(claims.MoveClaim, '__init__', fail_first)
        ended = self.count_ends(HOSTS, 'prep_resize')
        self.hold_message(base.TO_HOST, 'resize_instance')
        self.act(server, 'migrate')
        self.until(lambda: len(ended) == 2)
        self.wait(300)
        self.assertEqual(ACTIVE, self.state(server))

    def test_so_many_that_one_look_takes_90_seconds(self):
        held = self.hold_message(base.TO_HOST, 'build_and_run_instance', 3)
        lost = [self.start_boot() for _ in range(3)]
        self.until(lambda: len(held) == 3)

        def for_a_thousand(real, *args):
            self.seconds += 30
            return real(*args)

        self.wrap(hosts.Hosts, '_claimed_by', for_a_thousand)
        self.wait(600)
        self.assertEqual(['ERROR'] * 3, [self.state(s)[0] for s in lost])


class Loops(Reviewed):
    def test_an_unshelve_of_a_server_whose_offload_left_its_host(self):
        server = self.boot_on('host0')
        self.cut_off(HOSTS, '_nil_out_instance_obj_host_and_node')
        self.act(server, 'shelve')
        self.until_event(server, 'shelve', 'compute_shelve_instance')
        self.lose(
            server, 'unshelve', None, 'unshelve_instance', base.TO_CONDUCTOR
        )
        self.wait(600)
        before = self.count_faults()
        self.wait(900)
        self.assertEqual(before, self.count_faults())

    def test_a_local_delete_that_keeps_failing(self):
        server, tries = self.offloaded(), []

        def fail(real, *args, **kwargs):
            tries.append(real)
            raise exception.NeutronAdminCredentialConfigurationInvalid()

        self.wrap(neutron.API, 'deallocate_for_instance', fail)
        self.call('DELETE', f'/servers/{server["id"]}')
        self.wait(1800)
        self.assertIn(len(tries), range(1, 5))


class Live(Reviewed):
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


class Remedies(Reviewed):
    def test_giving_up_on_one_server_keeps_the_grace_of_the_others(self):
        stuck, other = self.lose_boot(), self.boot_on('host0')
        self.hold(other['id'], host0={'VCPU': 1}, host1={'VCPU': 1})
        remedy = self.command('audit')[0]['Remedy']
        _, *arguments = shlex.split(remedy.split('"')[-2])
        rows = self.command(*arguments, f'--journal={self.directory}/journal')
        self.assertEqual([stuck['id']], [row['Subject'] for row in rows])

    def test_an_unshelve_whose_host_died_can_be_tried_again(self):
        server, dying = self.offloaded(), interleave.Gate()
        self.addCleanup(dying.open)

        def die(real, *args, **kwargs):
            died.append(real)
            if len(died) > 1:
                return real(*args, **kwargs)
            return dying.stop_here()

        died = []
        self.wrap(HOSTS, '_unshelve_instance', die)
        self.act(server, 'unshelve')
        dying.wait_until_reached()
        for compute in self.computes.values():
            compute.manager.init_host(compute.service_ref)
        self.wait(300)
        (row,) = self.command('audit')
        self.set_service(row['Remedy'].split()[0], forced_down=True)
        self.repair('--give-up', server['id'])
        self.assertEqual('SHELVED_OFFLOADED', self.state(server)[0])
