from nova import context as nova_context
from nova import objects
from nova.compute import api as compute_api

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
