"""What older releases of Nova have left in the databases."""

from nova import objects
from nova.compute import manager as compute_manager
from nova.conductor import manager as conductor_manager

from nova_saferaces.cloud import servers
from nova_saferaces.db import engine
from tests.functional.base import as_on_stock
from tests.functional.recovery import base

HOSTS = compute_manager.ComputeManager
TASKS = conductor_manager.ComputeTaskManager
ACTIVE = ('ACTIVE', None, 'host0')


class Leftovers(base.Recovering):
    def change_mapping(self, server, **values):
        its = servers.MAPPINGS.update().filter_by(instance_uuid=server['id'])
        engine.change(its.values(**values))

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
