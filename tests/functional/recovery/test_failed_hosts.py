"""What a compute host leaves when it fails or restarts in mid-operation."""

from keystoneauth1 import exceptions
from nova import objects
from nova.compute import api as compute_api
from nova.compute import manager as compute_manager
from nova.policies import servers as policies
from nova.scheduler.client import report

from tests.functional.base import race
from tests.functional.recovery import base

HOSTS = compute_manager.ComputeManager


class FailedHosts(base.Recovering):
    @race
    def test_the_source_restarts_in_mid_resize(self):
        server = self.boot_on('host0')
        source = self.computes['host0']
        self.kill_at(source.driver, 'migrate_disk_and_power_off')
        # A killed process does not finish its event.
        events = objects.InstanceActionEvent

        def finish_others(real, context, uuid, name, **kwargs):
            if name != 'compute_resize_instance' or kwargs['exc_val'] is None:
                real(context, uuid, name, **kwargs)

        self.wrap(events, 'event_finish_with_failure', finish_others)
        ended = self.count_ends(HOSTS, 'resize_instance')
        self.act(server, 'migrate')
        self.until(lambda: ended)
        self.wait(300)
        self.assertEqual(['migrating'], self.migrations(server))
        source.manager.init_host(source.service_ref)
        self.wait()
        with self.unless('it holds the destination'):
            self.assertEqual({server['id']: {'host0': 1}}, self.ledger())
        self.assertEqual(['error'], self.migrations(server))
        self.act(server, 'migrate')
        self.until_state(server, 'VERIFY_RESIZE', None, 'host1')
        self._delete_server(server)
        self.assertEqual({}, self.ledger())

    @race
    def test_a_host_restarts_before_it_has_begun_a_build(self):
        held = self.hold_message(base.TO_HOST, 'build_and_run_instance')
        server = self.start_boot(availability_zone='nova:host0')
        self.until(lambda: held)
        host = self.computes['host0']
        host.manager.init_host(host.service_ref)
        self.assertEqual(('ERROR', None, None), self.state(server))
        self.wait()
        with self.unless('it keeps its claim'):
            self.assertEqual({}, self.ledger())
        ended = self.count_ends(HOSTS, '_do_build_and_run_instance')
        held[0]()
        self.until(lambda: ended)
        fault = self.api.get_server(server['id'])['fault']['message']
        self.assertIn('interrupted', fault)
        self.assertEqual([], self.guests(server))

    @race
    def test_a_migration_that_is_over_is_freed(self):
        server = self.boot_on('host0')
        lost = self.cut_off(HOSTS, '_delete_allocation_after_move')
        self.act(server, 'os-migrateLive', base.LIVE)
        self.until(lambda: lost)
        self.wait()
        with self.unless('the source stays claimed'):
            self.assertEqual({server['id']: {'host1': 1}}, self.ledger())

    @race
    def test_an_evacuation_whose_host_lost_placement(self):
        server = self.boot_on('host0')
        self.set_service('host0', forced_down=True)

        def fail(real, *args):
            raise exceptions.ConnectFailure()

        client = report.SchedulerReportClient
        self.wrap(client, 'get_allocations_for_consumer', fail)
        ended = self.count_ends(HOSTS, 'rebuild_instance')
        self.act(server, 'evacuate', {})
        self.until(lambda: ended)
        self.wait(90)
        with self.unless('the source would destroy the guest'):
            self.assertEqual(['error'], self.migrations(server))
        self.assertEqual({server['id']: {'host0': 1}}, self.ledger())

    def test_an_api_that_dies_before_it_records_the_action(self):
        server = self.boot_on('host0')
        self.act(server, 'os-migrateLive', base.LIVE)
        self.until_move_is(server, 'completed')
        self.cut_off(compute_api.API, '_record_action_start')
        self.hold_message(base.TO_CONDUCTOR, 'live_migrate_instance')
        self.act(server, 'os-migrateLive', base.LIVE)
        self.wait()
        self.assertEqual(('ACTIVE', None, 'host1'), self.state(server))
        path = f'/servers/{server["id"]}/os-instance-actions'
        log = self.call('GET', path).json()['instanceActions']
        self.assertEqual(['Error', None, None], [a['message'] for a in log])

    def test_an_offload_that_left_its_host_in_the_record(self):
        server = self.boot_on('host0')
        self.cut_off(HOSTS, '_nil_out_instance_obj_host_and_node')
        self.cut_off(objects.InstanceActionEvent, 'event_finish_with_failure')
        ended = self.count_ends(HOSTS, 'shelve_instance')
        self.act(server, 'shelve')
        self.until(lambda: ended)
        self.wait()
        self.assertEqual(('SHELVED_OFFLOADED', None, None), self.state(server))


class CrossCell(base.Recovering):
    HOSTS = 1
    NUMBER_OF_CELLS = 2

    def test_a_resize_after_a_reverted_one_is_left_alone(self):
        self._start_compute('far', cell_name='cell2')
        self.policy.set_rules({policies.CROSS_CELL_RESIZE: '@'}, False)
        server = self.boot_on('host0')
        resizes = self.count_ends(type(self.tasks), 'migrate_server')
        for count, end in enumerate(('revert', 'confirm')):
            self.act(server, 'migrate')
            self.until(lambda count=count: len(resizes) > count)
            self.wait(300)
            self.assertEqual(
                ('VERIFY_RESIZE', None, 'far'), self.state(server)
            )
            self.assertEqual({}, self.audit())
            name = f'{end}_snapshot_based_resize'
            ended = self.count_ends(type(self.tasks), name)
            self.act(server, f'{end}Resize')
            self.until(lambda ended=ended: ended)
            self.wait(300)
            self.assertEqual(({}, []), (self.audit(), self.fenced(server)))
            self.assert_ledger_matches_servers()
