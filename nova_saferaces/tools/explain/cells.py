"""The servers and the compute nodes that the cells list."""

from __future__ import annotations

import dataclasses
from typing import Any
import uuid

from nova import context as nova_context
from nova import objects
from oslo_utils import uuidutils
import sqlalchemy as sa

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces import threads
from nova_saferaces.cloud import cells as cell_dbs
from nova_saferaces.cloud import servers
from nova_saferaces.tools import connectivity


@dataclasses.dataclass(frozen=True)
class Node:
    uuid: str
    host: str
    name: str

    def __str__(self) -> str:
        if self.name == self.host:
            return self.host
        return f'{self.host} ({self.name})'


class Cells:
    """Reads every cell, and remembers those that do not answer."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._cells = list(objects.CellMappingList.get_all(context))
        #: The cause, by cell UUID.
        self.silent: dict[str, str] = {}

    def nodes(self) -> dict[str, Node]:
        table = cell_dbs.NODES
        query = sa.select(
            table.c.uuid, table.c.host, table.c.hypervisor_hostname
        ).where(table.c.deleted == 0)
        return {row.uuid: Node(*row) for row in self._rows(query)}

    def server_uuid(self, name_or_uuid: str) -> str:
        if uuidutils.is_uuid_like(name_or_uuid):
            return str(uuid.UUID(name_or_uuid))
        table = servers.INSTANCES
        query = sa.select(table.c.uuid, table.c.display_name).where(
            table.c.display_name == name_or_uuid, table.c.deleted == 0
        )
        # MySQL's comparison ignores case.
        found = sorted(
            {
                row.uuid
                for row in self._rows(query)
                if row.display_name == name_or_uuid
            }
        )
        if len(found) == 1:
            return found[0]
        if found:
            raise errors.Failure(
                f'{len(found)} servers are named {name_or_uuid!r}; give a '
                f'UUID, such as {found[0]}'
            )
        doubt = ''.join(f', but {cause}' for cause in self.silent.values())
        raise errors.Failure(f'no server is named {name_or_uuid!r}{doubt}')

    def _rows(self, query: Any) -> list[Any]:
        calls = [
            (
                cell,
                threads.Call(
                    connectivity.PATIENCE, self._in_cell, cell, query
                ),
            )
            for cell in self._cells
            if cell.uuid not in self.silent
        ]
        found = []
        for cell, call in calls:
            try:
                found += call.result()
            except Exception as error:
                name = f'the database of {cell.name or cell.uuid}'
                self.silent[cell.uuid] = error_messages.of_database(
                    name, error
                )
        return found

    def _in_cell(self, cell: Any, query: Any) -> list[Any]:
        with nova_context.target_cell(self._context, cell) as cell_context:
            return cell_dbs.in_cell(
                cell_context, lambda conn: conn.execute(query).all()
            )
