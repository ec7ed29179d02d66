"""Host states, rebuilt only when their rows in the cell database change."""

from __future__ import annotations

from collections.abc import Collection, Hashable
import dataclasses
import datetime
import sys
import time
from typing import Any, Dict

from nova import context as nova_context
from nova import objects
from nova.context import RequestContext
from nova.db.main import models
from nova.scheduler import host_manager
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import threads
from nova_saferaces.cloud import cells as cell_dbs
from nova_saferaces.db import engine
from nova_saferaces.scheduler.fastpath.host_state import HostState

LOG = logging.getLogger(__name__)

_NODES = cell_dbs.NODES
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
_CAN_DIGEST = ('mysql', 'mariadb')
# A node that no request has met for this long is forgotten.
_UNUSED = 900
# A reading that takes longer than this many seconds is slow.
_PROMPT = 1


def _digest(table: sa.Table) -> sa.Label:
    # Of the whole row: `updated_at` has whole seconds, from many clocks.
    columns = (sa.func.coalesce(column, '~') for column in table.c)
    return sa.func.crc32(sa.func.concat_ws('|', *columns)).label('digest')


class _Rows:
    """Statements are built once: that costs more than running them."""

    def __init__(self, query: sa.Select, key: sa.Column) -> None:
        self._all = query
        self._some = query.where(key.in_(sa.bindparam('keys', expanding=True)))
        # MySQL's drivers take a list as one parameter, at a third of the cost.
        self._some_mysql = query.where(
            key.bool_op('IN')(sa.bindparam('keys', type_=sa.types.NullType()))
        )

    def read(
        self, conn: sa.engine.Connection, keys: Collection[Hashable] | None
    ) -> list[sa.Row]:
        if keys is None:
            return conn.execute(self._all).all()
        takes_lists = conn.dialect.driver in ('pymysql', 'mysqldb')
        query = self._some_mysql if takes_lists else self._some
        return [
            row
            for chunk in engine.chunks(keys)
            for row in conn.execute(query, {'keys': tuple(chunk)}).all()
        ]


class _Table:
    def __init__(self, key: sa.Column) -> None:
        table = key.table
        live = sa.select(table).where(table.c.deleted == 0)
        self.key_name = key.name
        self.plain = _Rows(live, key)
        self.digested = _Rows(live.add_columns(_digest(table)), key)


def _index(*columns: sa.ColumnElement) -> _Rows:
    query = sa.select(*columns).select_from(_JOINED)
    return _Rows(query.where(_NODES.c.deleted == 0), _NODES.c.uuid)


_NODE_ROWS = _Table(_NODES.c.uuid)
_SERVICE_ROWS = _Table(_SERVICES.c.id)
_DIGESTS = _index(
    _NODES.c.uuid,
    _digest(_NODES).label('node'),
    _SERVICES.c.id,
    _digest(_SERVICES).label('service'),
)
_IDS = _index(_NODES.c.uuid, sa.null(), _SERVICES.c.id, sa.null())


@dataclasses.dataclass
class _Cached:
    #: A digest where the database can make one, else the row itself.
    version: object
    #: The row, until the HostState or the service is built from it.
    value: Any
    used: float = 0


# By a node's UUID or a service's ID.
_Cache = Dict[Any, _Cached]


class CellCache:
    """Every answer is checked against the database, so it needs no lock."""

    def __init__(self, cell_uuid: str) -> None:
        self._cell_uuid = cell_uuid
        self._nodes: _Cache = {}
        self._services: _Cache = {}
        self._no_metrics = objects.MonitorMetricList(objects=[])

    def current(
        self, cell_context: RequestContext, node_uuids: Collection[str] | None
    ) -> list[HostState]:
        """Each node's state, with its service. They are not to be changed."""
        index, nodes, services = cell_dbs.in_cell(
            cell_context, lambda conn: self._read(conn, node_uuids)
        )
        now = time.monotonic()
        # Outside the transaction, since building a ComputeNode may write.
        for node_uuid, node in nodes.items():
            if not isinstance(node.value, HostState):
                node.value = self._build_state(cell_context, node.value)
                self._nodes[node_uuid] = node
        states = []
        for node_uuid, _, service_id, _ in index:
            if service_id not in services:
                LOG.warning('Compute node %s has no service', node_uuid)
            elif node_uuid in nodes:
                node, service = nodes[node_uuid], services[service_id]
                node.used = service.used = now
                state = node.value
                if state.service is not service.value:
                    state = state._copy()
                    state._set_service(service.value)
                    node.value = state
                states.append(state)
        return states

    def _read(
        self, conn: sa.engine.Connection, node_uuids: Collection[str] | None
    ) -> tuple[list[sa.Row], _Cache, _Cache]:
        can_digest = conn.dialect.name in _CAN_DIGEST
        index = (_DIGESTS if can_digest else _IDS).read(conn, node_uuids)
        of_nodes = {row[0]: row[1] for row in index}
        of_services = {row[2]: row[3] for row in index if row[2] is not None}
        nodes = _fresh(conn, _NODE_ROWS, self._nodes, of_nodes)
        services = _fresh(conn, _SERVICE_ROWS, self._services, of_services)
        for service_id, service in services.items():
            if not isinstance(service.value, host_manager.ReadOnlyDict):
                service.value = _service_dict(service.value)
                self._services[service_id] = service
        return index, nodes, services

    def _build_state(
        self, cell_context: RequestContext, row: dict[str, object]
    ) -> HostState:
        compute = objects.ComputeNode._from_db_object(
            cell_context, objects.ComputeNode(), row
        )
        state = HostState(
            compute.host, compute.hypervisor_hostname, self._cell_uuid
        )
        state._update_from_compute_node(compute)
        state.service = None
        state._plain_weights = []
        platform = state.hypervisor_version, state.cpu_info
        state._platform = sys.intern(
            repr((*platform, state.supported_instances))
        )
        if not state.uuid:  # Nova has left it empty.
            return state
        # Nova's dict would keep the whole ComputeNode alive.
        state.stats = dict(state.stats or {})
        state.cpu_info = state.cpu_info and sys.intern(state.cpu_info)
        if state.metrics is not None and not len(state.metrics):
            state.metrics = self._no_metrics
        return state

    def forget_unused_since(self, when: float) -> None:
        self._nodes = _used_since(self._nodes, when)
        self._services = _used_since(self._services, when)


class HostCache:
    def __init__(self) -> None:
        self._cells: dict[str, CellCache] = {}
        self._reads = threads.SingleFlight[list]()
        self._last_eviction = time.monotonic()
        self._began: dict[object, float] = {}
        self._last_took = 0.0

    def is_prompt(self) -> bool:
        """False while a cell is slow or hung."""
        now = time.monotonic()
        oldest = min(self._began.copy().values(), default=now)
        return max(now - oldest, self._last_took) < _PROMPT

    def host_states(
        self,
        context: RequestContext,
        cells: Collection[objects.CellMapping],
        node_uuids: Collection[str] | None,
        since: float,
    ) -> list[HostState]:
        """As they were after `since`. They are shared, so copy them."""
        wanted = (
            frozenset(cell.uuid for cell in cells),
            None if node_uuids is None else frozenset(node_uuids),
        )
        return self._reads.share(
            lambda: self._read(context, cells, node_uuids), since, wanted
        )

    def _read(
        self,
        context: RequestContext,
        cells: Collection[objects.CellMapping],
        node_uuids: Collection[str] | None,
    ) -> list[HostState]:
        """As in Nova, a cell that does not answer has no hosts."""

        def read(cell_context: RequestContext) -> list[HostState]:
            uuid = cell_context.cell_uuid
            cache = self._cells.setdefault(uuid, CellCache(uuid))
            return cache.current(cell_context, node_uuids)

        self._began[read] = time.monotonic()
        try:
            answers = cell_dbs.scatter(
                context, cells, read, nova_context.CELL_TIMEOUT
            )
        finally:
            self._last_took = time.monotonic() - self._began.pop(read)
        for cell_uuid in {cell.uuid for cell in cells} - answers.keys():
            LOG.warning('Cell %s gave no compute nodes', cell_uuid)
        self._evict()
        return [state for states in answers.values() for state in states]

    def _evict(self) -> None:
        """In every cell, since one that was deleted is never read again."""
        since, now = self._last_eviction, time.monotonic()
        if now - since >= _UNUSED:
            self._last_eviction = now
            for cache in self._cells.copy().values():
                cache.forget_unused_since(since)


def _fresh(
    conn: sa.engine.Connection,
    table: _Table,
    cache: _Cache,
    digests: dict[Hashable, object],
) -> _Cache:
    """The cached values that are still true, and rows for the others."""
    found, can_digest = {}, conn.dialect.name in _CAN_DIGEST
    if can_digest:
        for name, digest in digests.items():
            cached = cache.get(name)
            if cached and cached.version == digest:
                found[name] = cached
    rows = table.digested if can_digest else table.plain
    for row in rows.read(conn, digests.keys() - found.keys()):
        values = dict(zip(row._fields, row))
        version = values['digest'] if can_digest else tuple(row)
        cached = cache.get(values[table.key_name])
        if not cached or cached.version != version:
            cached = _Cached(version, values)
        found[values[table.key_name]] = cached
    return found


def _service_dict(row: dict[str, object]) -> host_manager.ReadOnlyDict:
    """What `dict(objects.Service)` gives, at a tenth of the cost."""
    service = {name: row[name] for name in _SERVICE_FIELDS}
    for name, value in service.items():
        if isinstance(value, datetime.datetime):
            service[name] = value.replace(tzinfo=datetime.timezone.utc)
    service['deleted'] = bool(service['deleted'])
    return host_manager.ReadOnlyDict(service)


def _used_since(cache: _Cache, when: float) -> _Cache:
    return {k: each for k, each in cache.copy().items() if each.used >= when}
