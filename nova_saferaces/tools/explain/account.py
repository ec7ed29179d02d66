"""Replays a request without writing anything, and puts that into rows."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
from typing import NamedTuple
import uuid

from nova import exception
from nova import objects
from nova.context import RequestContext
from nova.scheduler import weights
from oslo_config import cfg
from oslo_utils import uuidutils
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.cloud.cells import AllCells
from nova_saferaces.cloud.cells import Node
from nova_saferaces.tools import connectivity
from nova_saferaces.tools.explain import conditions
from nova_saferaces.tools.explain import replay


class Row(NamedTuple):
    kind: str
    name: str
    hosts: int | None = None
    weight: float | None = None
    detail: str | dict[str, float] | None = None


class Account:
    def __init__(
        self, context: RequestContext, server: str, host: str | None
    ) -> None:
        cells = AllCells(context, connectivity.PATIENCE)
        self._uuid = _find_server(cells, server)
        spec = _stored_request(context, self._uuid)
        self._nodes = cells.nodes()
        #: What the replay leaves out, and why.
        self.gaps = list(cells.down.values())
        self._asked = self._nodes_of(host) if host is not None else []
        asked = [node.uuid for node in self._asked]
        self._replay = replay.Replay(context, spec, cells.down, asked)
        offered = self._replay.candidates
        self._conditions = offered and conditions.Conditions(context, offered)
        self._held = allocations.read(context, self._uuid).amounts
        self.gaps += _left_out(spec, self._held)
        self._ranked = [weighed.obj.uuid for weighed in self._replay.ranked]
        #: Whether the host asked about, or else any, could take it.
        self.has_host = any(not asked or n in asked for n in self._ranked)

    def rows(self, top: int) -> Iterator[Row]:
        caveat = 'any ports or requested host are not replayed'
        yield Row('server', self._uuid, detail=f'{self._where()}; {caveat}')
        yield from self._steps()
        for weighed in self._replay.ranked[:top]:
            yield self._weighed('best', weighed)
        for node in self._asked:
            if node.uuid in self._ranked:
                ahead = self._ranked.index(node.uuid)
                row = self._weighed('in', self._replay.ranked[ahead])
                yield row._replace(hosts=ahead)
            else:
                yield Row('out', str(node), detail=self._why_out(node))
        for gap in self.gaps:
            yield Row('unknown', 'left out', detail=gap)

    def _nodes_of(self, host: str) -> list[Node]:
        found = [
            node
            for node in self._nodes.values()
            if host.lower() in (node.host.lower(), str(node.name).lower())
        ]
        if not found:
            doubt = ''.join(f', but {gap}' for gap in self.gaps)
            raise errors.Failure(f'no compute host is named {host!r}{doubt}')
        return found

    def _where(self) -> str:
        nodes = [str(self._nodes[p]) for p in self._held if p in self._nodes]
        if held := ', '.join(nodes):
            return f'holds an allocation on {held}, which counts as used'
        return 'is placed' if self._held else 'holds no allocation'

    def _steps(self) -> Iterator[Row]:
        yield Row('step', 'compute nodes', len(self._nodes))
        for step in self._replay.steps:
            left = len(step.left & self._nodes.keys())
            detail = None
            if self._conditions and step.name == replay.PLACEMENT:
                detail = self._conditions.describe()
            elif step.name == replay.REQUEST:
                detail = step.reason
            yield Row('step', step.name, left, detail=detail)
            if not left:
                return

    def _weighed(self, kind: str, weighed: weights.WeighedHost) -> Row:
        state = weighed.obj
        return Row(
            kind,
            str(self._nodes.get(state.uuid, state.host)),
            weight=round(weighed.weight, 3),
            detail=self._replay.shares[state.uuid],
        )

    def _why_out(self, node: Node) -> str:
        step = next(s for s in self._replay.steps if node.uuid not in s.left)
        if self._conditions and step.name == replay.PLACEMENT:
            reason = self._conditions.why_not(node.uuid)
            own = "; the server's own allocation counts as used"
            return reason + (own if node.uuid in self._held else '')
        said = step.said.get(node.uuid)
        return f'{step.reason}: {said}' if said else step.reason


def _find_server(cells: AllCells, name_or_uuid: str) -> str:
    if uuidutils.is_uuid_like(name_or_uuid):
        return str(uuid.UUID(name_or_uuid))
    table = servers.INSTANCES
    query = sa.select(table.c.uuid, table.c.display_name).where(
        table.c.display_name == name_or_uuid, table.c.deleted == 0
    )
    # MySQL's comparison ignores case.
    found = {each for each, name in cells.rows(query) if name == name_or_uuid}
    if len(found) == 1:
        return found.pop()
    if found:
        raise errors.Failure(
            f'{len(found)} servers are named {name_or_uuid!r}; give a '
            f'UUID, such as {min(found)}'
        )
    doubt = ''.join(f', but {cause}' for cause in cells.down.values())
    raise errors.Failure(f'no server is named {name_or_uuid!r}{doubt}')


def _stored_request(
    context: RequestContext, server_uuid: str
) -> objects.RequestSpec:
    try:
        spec = objects.RequestSpec.get_by_instance_uuid(context, server_uuid)
    except exception.RequestSpecNotFound:
        raise errors.Failure(f'no server has the UUID {server_uuid}') from None
    spec.num_instances = 1
    # Nova does not store these, and makes them again for each request.
    spec.requested_resources = []
    spec.generate_request_groups_from_pci_requests()
    return spec


def _left_out(
    spec: objects.RequestSpec, held: allocations.Amounts
) -> Iterator[str]:
    """What the request is known to have had, and Nova has not stored."""
    if 'accel:device_profile' in spec.flavor.extra_specs:
        yield "the request's accelerators are left out"
    if any(name.startswith('NET_') for each in held.values() for name in each):
        yield "the resources of the server's ports are left out"
    if cfg.CONF.scheduler.query_placement_for_routed_network_aggregates:
        yield "the segments of the server's networks are left out"
    if not spec.obj_attr_is_set('is_bfv'):
        yield 'the request is too old to say whether it boots from a volume'


@contextlib.contextmanager
def never_committing() -> Iterator[None]:
    """Nova mends some old records as it loads them. Roll that back."""

    def roll_back(conn: sa.Connection) -> None:
        conn.connection.rollback()

    sa.event.listen(sa.engine.Engine, 'commit', roll_back)
    try:
        yield
    finally:
        sa.event.remove(sa.engine.Engine, 'commit', roll_back)
