"""Host states, rebuilt only when their rows in the cell database change."""

from __future__ import annotations

from collections.abc import Collection
import dataclasses
import datetime
import time
from typing import Any

from nova import context as nova_context
from nova import objects
from nova.db.main import models
from nova.scheduler import host_manager
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces.claims import servers
from nova_saferaces.db import engine
from nova_saferaces.scheduler import host_state

LOG = logging.getLogger(__name__)

_NODES = servers.NODES
_SERVICES = models.Service.__table__
_SERVICE_FIELDS = [
    column.name
    for column in _SERVICES.c
    if column.name in objects.service.Service.fields
]
_JOINED = _NODES.outerjoin(
    _SERVICES,
    sa.and_(
        _SERVICES.c.host == _NODES.c.host,
        _SERVICES.c.binary == 'nova-compute',
        _SERVICES.c.deleted == 0,
    ),
)
_WANTED = sa.bindparam('wanted', expanding=True)
# A node that no request has met for this long is forgotten.
_UNUSED = 900


def _digest(table: sa.Table) -> Any:
    # Of the whole row: `updated_at` has whole seconds, from many clocks.
    columns = (sa.func.coalesce(column, '~') for column in table.c)
    return sa.func.crc32(sa.func.concat_ws('|', *columns)).label('digest')


_LIVE_NODES = _NODES.c.deleted == 0
_DIGESTS = (
    sa.select(
        _NODES.c.uuid,
        _digest(_NODES).label('node'),
        _SERVICES.c.id,
        _digest(_SERVICES).label('service'),
    )
    .select_from(_JOINED)
    .where(_LIVE_NODES)
)
_IDS = (
    sa.select(_NODES.c.uuid, sa.null(), _SERVICES.c.id, sa.null())
    .select_from(_JOINED)
    .where(_LIVE_NODES)
)


@dataclasses.dataclass
class _Cached:
    #: A digest where the database can make one, else the row itself.
    version: Any
    value: Any
    used: float = 0


class CellCache:
    """Every answer is checked against the database, so it needs no lock."""

    def __init__(self, cell_uuid: str) -> None:
        self._cell_uuid = cell_uuid
        self._nodes: dict[str, _Cached] = {}
        self._services: dict[int, _Cached] = {}
        self._next_eviction = time.monotonic() + _UNUSED

    def host_states(
        self, cell_context: Any, node_uuids: Collection[str] | None
    ) -> list[Any]:
        """Private copies, without aggregates or instances."""
        index, nodes, services = servers.in_cell(
            cell_context, lambda conn: self._read(conn, node_uuids)
        )
        now = time.monotonic()
        # Outside the transaction, since building a ComputeNode may write.
        for node_uuid, node in nodes.items():
            if not isinstance(node.value, host_state.HostState):
                node.value = self._build_state(cell_context, node.value)
                self._nodes[node_uuid] = node
        states = []
        for node_uuid, _, service_id, _ in index:
            if service_id not in services:
                LOG.warning('Compute node %s has no service', node_uuid)
            elif node_uuid in nodes:
                node, service = nodes[node_uuid], services[service_id]
                node.used = service.used = now
                state = host_state.private_copy(node.value)
                state.service = service.value
                states.append(state)
        self._evict(now)
        return states

    def _read(
        self, conn: sa.engine.Connection, node_uuids: Collection[str] | None
    ) -> tuple[list[Any], dict[Any, _Cached], dict[Any, _Cached]]:
        can_digest = conn.dialect.name in ('mysql', 'mariadb')
        query = _DIGESTS if can_digest else _IDS
        if node_uuids is None:
            index = list(conn.execute(query))
        else:
            index = _rows(conn, query, _NODES.c.uuid, node_uuids)
        nodes = _fresh(
            conn,
            _NODES.c.uuid,
            self._nodes,
            {row[0]: row[1] for row in index},
            can_digest,
        )
        services = _fresh(
            conn,
            _SERVICES.c.id,
            self._services,
            {row[2]: row[3] for row in index if row[2] is not None},
            can_digest,
        )
        for service_id, service in services.items():
            if not isinstance(service.value, host_manager.ReadOnlyDict):
                service.value = _service_dict(service.value)
                self._services[service_id] = service
        return index, nodes, services

    def _build_state(self, cell_context: Any, row: Any) -> Any:
        compute = objects.ComputeNode._from_db_object(
            cell_context, objects.ComputeNode(), row
        )
        state = host_state.HostState(
            compute.host, compute.hypervisor_hostname, self._cell_uuid
        )
        state._update_from_compute_node(compute)
        return state

    def _evict(self, now: float) -> None:
        if now >= self._next_eviction:
            self._next_eviction = now + _UNUSED
            self._nodes = _used_since(self._nodes, now - _UNUSED)
            self._services = _used_since(self._services, now - _UNUSED)


class HostCache:
    def __init__(self) -> None:
        self._cells: dict[str, CellCache] = {}

    def host_states(
        self,
        context: Any,
        cells: Collection[Any],
        node_uuids: Collection[str] | None,
    ) -> list[Any]:
        """As in Nova, a cell that does not answer has no hosts."""

        def read(cell_context: Any) -> list[Any]:
            uuid = cell_context.cell_uuid
            cache = self._cells.setdefault(uuid, CellCache(uuid))
            return cache.host_states(cell_context, node_uuids)

        answers = nova_context.scatter_gather_cells(
            context, cells, nova_context.CELL_TIMEOUT, read
        )
        states = []
        for cell_uuid, answer in answers.items():
            if nova_context.is_cell_failure_sentinel(answer):
                LOG.warning('Cell %s gave no compute nodes', cell_uuid)
            else:
                states += answer
        return states


def _fresh(
    conn: sa.engine.Connection,
    key: sa.Column,
    cache: dict[Any, _Cached],
    digests: dict[Any, Any],
    can_digest: bool,
) -> dict[Any, _Cached]:
    """The cached values that are still true, and rows for the others."""
    found = {}
    if can_digest:
        for name, digest in digests.items():
            cached = cache.get(name)
            if cached and cached.version == digest:
                found[name] = cached
    table = key.table
    query = sa.select(table, *([_digest(table)] if can_digest else []))
    stale = digests.keys() - found.keys()
    for row in _rows(conn, query.where(table.c.deleted == 0), key, stale):
        values = dict(zip(row._fields, row))
        version = values['digest'] if can_digest else tuple(row)
        cached = cache.get(values[key.name])
        if not cached or cached.version != version:
            cached = _Cached(version, values)
        found[values[key.name]] = cached
    return found


def _rows(
    conn: sa.engine.Connection, query: Any, key: sa.Column, wanted: Any
) -> list[Any]:
    query = query.where(key.in_(_WANTED))
    return [
        row
        for chunk in engine.chunks(wanted)
        for row in conn.execute(query, {'wanted': chunk})
    ]


def _service_dict(row: dict[str, Any]) -> Any:
    """What `dict(objects.Service)` gives, at a tenth of the cost."""
    service = {name: row[name] for name in _SERVICE_FIELDS}
    for name, value in service.items():
        if isinstance(value, datetime.datetime):
            service[name] = value.replace(tzinfo=datetime.timezone.utc)
    service['deleted'] = bool(service['deleted'])
    return host_manager.ReadOnlyDict(service)


def _used_since(cache: dict[Any, _Cached], when: float) -> dict[Any, _Cached]:
    return {
        name: cached
        for name, cached in cache.copy().items()
        if cached.used >= when
    }
