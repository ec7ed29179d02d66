"""The server to explain, its request, and the hosts that the cells list."""

from __future__ import annotations

from collections.abc import Callable, Iterator
import dataclasses
from typing import Any
import uuid

from nova import context as nova_context
from nova import exception
from nova import objects
from oslo_config import cfg
from oslo_utils import uuidutils
import sqlalchemy as sa

from nova_saferaces import causes
from nova_saferaces import deadline
from nova_saferaces import reach
from nova_saferaces.claims import allocations
from nova_saferaces.claims import servers


@dataclasses.dataclass(frozen=True)
class Node:
    uuid: str
    host: str
    name: str
    cell: Any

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
        table = servers.NODES
        query = sa.select(
            table.c.uuid, table.c.host, table.c.hypervisor_hostname
        ).where(table.c.deleted == 0)
        return {
            node: Node(node, host, name, cell)
            for cell, (node, host, name) in self._rows(query)
        }

    def server_uuid(self, name_or_uuid: str) -> str:
        if uuidutils.is_uuid_like(name_or_uuid):
            return str(uuid.UUID(name_or_uuid))
        table = servers.INSTANCES
        query = sa.select(table.c.uuid, table.c.display_name).where(
            table.c.display_name == name_or_uuid, table.c.deleted == 0
        )
        # MySQL's comparison ignores case.
        found = sorted(
            {row[0] for _, row in self._rows(query) if row[1] == name_or_uuid}
        )
        if len(found) == 1:
            return found[0]
        if found:
            raise causes.Failure(
                f'{len(found)} servers are named {name_or_uuid!r}; give a '
                f'UUID, such as {found[0]}'
            )
        doubt = ''.join(f', but {cause}' for cause in self.silent.values())
        raise causes.Failure(f'no server is named {name_or_uuid!r}{doubt}')

    def _rows(self, query: Any) -> list[tuple[Any, Any]]:
        def read(conn: sa.engine.Connection) -> list[Any]:
            return list(conn.execute(query))

        calls = [
            (cell, deadline.Call(reach.PATIENCE, self._in_cell, cell, read))
            for cell in self._cells
            if cell.uuid not in self.silent
        ]
        found = []
        for cell, call in calls:
            try:
                found += [(cell, row) for row in call.result()]
            except Exception as error:
                name = f'the database of {cell.name or cell.uuid}'
                self.silent[cell.uuid] = causes.of_database(name, error)
        return found

    def _in_cell(self, cell: Any, read: Callable[..., Any]) -> Any:
        with nova_context.target_cell(self._context, cell) as cell_context:
            return servers.in_cell(cell_context, read)


def request_of(context: Any, server_uuid: str) -> Any:
    """The stored request, for this one server."""
    try:
        spec = objects.RequestSpec.get_by_instance_uuid(context, server_uuid)
    except exception.RequestSpecNotFound:
        raise causes.Failure(f'no server has the UUID {server_uuid}') from None
    spec.num_instances = 1
    # Nova does not store these, and makes them again for each request.
    spec.requested_resources = []
    spec.generate_request_groups_from_pci_requests()
    return spec


def left_out(spec: Any, held: allocations.Amounts) -> Iterator[str]:
    """What the request is known to have had, and Nova has not stored."""
    if 'accel:device_profile' in spec.flavor.extra_specs:
        yield "the request's accelerators are left out"
    if any(name.startswith('NET_') for each in held.values() for name in each):
        yield "the resources of the server's ports are left out"
    if cfg.CONF.scheduler.query_placement_for_routed_network_aggregates:
        yield "the segments of the server's networks are left out"
    if not spec.obj_attr_is_set('is_bfv'):
        yield 'the request is too old to say whether it boots from a volume'
