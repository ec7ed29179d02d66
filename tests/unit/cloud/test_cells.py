"""Without eventlet's patches, as in the command."""

import contextlib
import time
import types

import fixtures
from nova import context as nova_context
from nova import objects
import testtools

from nova_saferaces.cloud import cells

TIMEOUT = 1


class CellsTest(testtools.TestCase):
    def replace(self, owner, name, value):
        self.useFixture(fixtures.MockPatchObject(owner, name, value))

    def test_a_hung_cell_takes_no_other_with_it_and_is_asked_once(self):
        asked = []

        def target_cell(context, cell):
            targeted = nova_context.get_admin_context()
            targeted.cell_uuid = cell.uuid
            return contextlib.nullcontext(targeted)

        def in_cell(context, read):
            asked.append(context.cell_uuid)
            if context.cell_uuid == 'hung':
                time.sleep(1.5 * TIMEOUT)
            return [context.cell_uuid]

        objects.register_all()
        mappings = [
            types.SimpleNamespace(uuid=name, name=name)
            for name in ('hung', 'a', 'b')
        ]
        self.replace(objects.CellMappingList, 'get_all', lambda _: mappings)
        self.replace(nova_context, 'target_cell', target_cell)
        self.replace(cells, 'in_cell', in_cell)
        self.replace(cells, 'TIMEOUT', TIMEOUT)

        cloud = cells.AllCells(nova_context.get_admin_context())
        for _ in range(2):
            self.assertEqual(['a', 'b'], cloud.rows(None))
        self.assertEqual(({'hung'}, 1), (set(cloud.down), asked.count('hung')))
