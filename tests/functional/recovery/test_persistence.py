"""Recovery misses no operation, and does not repeat itself for ever."""

from nova import exception
from nova.compute import claims
from nova.compute import manager as compute_manager
from nova.conductor import manager as conductor_manager
from nova.network import neutron
import sqlalchemy as sa

from nova_saferaces.cloud import cells
from nova_saferaces.recovery import conductors
from nova_saferaces.recovery import hosts
from tests.functional.recovery import base

HOSTS = compute_manager.ComputeManager
TASKS = conductor_manager.ComputeTaskManager
ACTIVE = ('ACTIVE', None, 'host0')


class Missed(base.Recovering):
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


class Loops(base.Recovering):
    def count_faults(self):
        query = sa.text('SELECT id FROM instance_faults')
        return len(cells.AllCells(self.context).rows(query))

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
