from nova import context as nova_context
from nova import objects
from nova.compute import api as compute_api
from nova.conductor import manager
from oslo_db import exception as db_exc

from nova_saferaces import conf
from nova_saferaces.compat import patches
from tests.functional import base


class NewCell(base.Cloud):
    HOSTS = 0
    NUMBER_OF_CELLS = 2

    def setUp(self):
        super().setUp()
        self._start_compute('far', cell_name='cell2')
        self.forget_cell2()

    def forget_cell2(self):
        """As in a service that started before it was mapped."""
        cells = objects.CellMappingList.get_all(self.new_context())
        for module in (nova_context, compute_api):
            module.CELLS = [cell for cell in cells if cell.name != 'cell2']

    def test_its_servers_are_listed_and_counted(self):
        self.flags(instances=1, group='quota')
        server = self.boot()

        self.forget_cell2()
        self.assertEqual([server['id']], [s['id'] for s in self.all_settled()])
        self.forget_cell2()
        self.assertEqual(403, self.ask_to_boot().status_code)

    def test_its_hypervisors_are_listed(self):
        listed = self.call('GET', '/os-hypervisors').json()['hypervisors']
        self.assertEqual(['far'], [h['hypervisor_hostname'] for h in listed])

    def test_the_conductors_recheck_counts_its_servers(self):
        # Leave only what a conductor installs, as in a process of its own.
        patches.uninstall()
        patches.install('scheduler', conf.Switches.read())  # It still runs.
        patches.hook('conductor')
        self.restart_conductor()

        def recheck(real, *args, **kwargs):
            self.forget_cell2()
            self.flags(instances=0, group='quota')
            return real(*args, **kwargs)

        self.wrap(manager.ComputeTaskManager, '_recheck_quota', recheck)

        self.assertIn('Quota exceeded', self.boot()['fault']['message'])


class CellInTheMaking(base.Cloud):
    HOSTS = 1
    NUMBER_OF_CELLS = 2

    @base.as_on_stock
    def test_it_is_not_asked_before_its_database_is_ready(self):
        cells = objects.CellMappingList.get_all(self.new_context())
        compute_api.CELLS = [cell for cell in cells if cell.name != 'cell2']

        def list_nodes(real, context, **page):
            if context.cell_uuid == self.cell_mappings['cell2'].uuid:
                raise db_exc.DBNonExistentTable('compute_nodes')
            return real(context, **page)

        self.wrap(objects.ComputeNodeList, 'get_by_pagination', list_nodes)

        self.assertEqual(200, self.call('GET', '/os-hypervisors').status_code)
