"""Host states, rebuilt only when their rows in the cell database change."""

from __future__ import annotations

from collections.abc import Collection
import datetime
import sys
import time
from typing import Any, NamedTuple

from nova import context as nova_context
from nova import objects
from nova.context import RequestContext
from nova.db.main import models
from nova.scheduler import host_manager
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import threads
from nova_saferaces.cloud import cells as cell_dbs
from nova_saferaces.compat import fingerprints
from nova_saferaces.compat import table
from nova_saferaces.db import engine
from nova_saferaces.scheduler.fastpath.host_state import HostState

LOG = logging.getLogger(__name__)

_NODES = cell_dbs.NODES
_SERVICES = models.Service.__table__
_SERVICE = [c for c in _SERVICES.c if c.name in objects.service.Service.fields]
_JOINED = _NODES.outerjoin(
    _SERVICES,
    sa.and_(
        _SERVICES.c.host == _NODES.c.host,
        _SERVICES.c.binary == 'nova-compute',
        _SERVICES.c.deleted == 0,
    ),
)
# An idle host changes these every minute, so they are put into its old state.
_TICKING = (
    _NODES.c.disk_available_least,
    _NODES.c.updated_at,
    _SERVICES.c.report_count,
    _SERVICES.c.last_seen_up,
    _SERVICES.c.updated_at,
)
_BUILDER = 'nova.scheduler.host_manager:HostState._update_from_compute_node'
# Seconds after which the cache starts empty, to be rid of deleted nodes.
_LIFETIME = 24 * 3600
# A shared reading is at most so many seconds old, or hosts would seem down.
_FRESH_FOR = 2


def _text(*columns: sa.ColumnElement) -> sa.ColumnElement:
    null, glue = sa.literal_column("'~'"), sa.literal_column("'|'")
    return sa.func.concat_ws(
        glue, *(sa.func.coalesce(c, null) for c in columns)
    )


class _Rows:
    """Statements are built once: that costs more than running them."""

    def __init__(self, *columns: sa.ColumnElement) -> None:
        query = sa.select(*columns).select_from(_JOINED)
        self._all = query.where(_NODES.c.deleted == 0)
        self._some = self._all.where(_NODES.c.uuid.in_(engine.many('uuids')))

    def read(
        self, conn: sa.engine.Connection, uuids: Collection[str] | None
    ) -> list[sa.Row]:
        if uuids is None:
            return conn.execute(self._all).all()
        return [
            row
            for chunk in engine.chunks(uuids)
            for row in conn.execute(self._some, {'uuids': chunk}).all()
        ]


# A checksum of the other columns, then the ticking ones. `updated_at` alone
# would not do: it has whole seconds, from many clocks.
_STEADY = [c for c in (*_NODES.c, *_SERVICE) if c not in set(_TICKING)]
_MARK = _text(sa.func.crc32(_text(*_STEADY)), *_TICKING)
_MARKS = _Rows(_NODES.c.uuid, _MARK)
_MARKED_ROWS = _Rows(*_NODES.c, *_SERVICE, _MARK)
_ROWS = _Rows(*_NODES.c, *_SERVICE)


class _Cached(NamedTuple):
    #: Its mark where the database can make one, else the row itself.
    version: Any
    state: HostState


class CellCache:
    """Every answer is checked against the database, so it needs no lock."""

    def __init__(self, cell_uuid: str, may_tick: bool) -> None:
        self._cell_uuid, self._may_tick = cell_uuid, may_tick
        self._nodes: dict[str, _Cached] = {}
        # Hosts that share a list are seen to be alike.
        self._platforms: dict[str, list[list[str]]] = {}

    def current(
        self, cell_context: RequestContext, node_uuids: Collection[str] | None
    ) -> list[HostState]:
        """Each node's state, with its service. They are not to be changed."""
        found, rows = cell_dbs.in_cell(
            cell_context, lambda conn: self._read(conn, node_uuids)
        )
        # Outside the transaction, since building a ComputeNode may write.
        for version, row in rows:
            node = dict(zip(_NODES.c.keys(), row))
            service = _service_dict(row[len(node) :])
            cached = self._nodes.get(node['uuid'])
            if not service['id']:
                LOG.warning('Compute node %s has no service', node['uuid'])
            elif cached and cached.version == version:
                found[node['uuid']] = cached
            else:
                state = self._build_state(cell_context, node)
                state.service = service
                found[node['uuid']] = _Cached(version, state)
        nodes = {uuid: cached for uuid, cached in found.items() if cached}
        self._nodes.update(nodes)
        return [cached.state for cached in nodes.values()]

    def _read(
        self, conn: sa.engine.Connection, node_uuids: Collection[str] | None
    ) -> tuple[dict[str, _Cached | None], list[tuple[object, sa.Row]]]:
        """What the cache can answer, and the others' versions and rows."""
        if not engine.can_digest(conn):
            return {}, [(tuple(r), r) for r in _ROWS.read(conn, node_uuids)]
        found = {
            uuid: self._as_marked(self._nodes.get(uuid), mark)
            for uuid, mark in _MARKS.read(conn, node_uuids)
        }
        changed = [uuid for uuid, cached in found.items() if not cached]
        return found, [(r[-1], r) for r in _MARKED_ROWS.read(conn, changed)]

    def _as_marked(self, cached: _Cached | None, mark: str) -> _Cached | None:
        """None if the state must be built anew."""
        if not cached or cached.version == mark:
            return cached
        digest, least, updated, count, seen, reported = mark.split('|')
        is_same = cached.version.partition('|')[0] == digest
        if not (is_same and self._may_tick and cached.state.uuid):
            return None
        state = cached.state._copy()
        free = state._free_disk_gb
        state.free_disk_mb = 1024 * min(
            free, free if least == '~' else int(least)
        )
        state.updated = _time(updated)
        state.service = service = host_manager.ReadOnlyDict(state.service.data)
        service.data.update(
            report_count=int(count),
            last_seen_up=_time(seen),
            updated_at=_time(reported),
        )
        return _Cached(mark, state)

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
        state._free_disk_gb = row['free_disk_gb']
        # Nova's dict would keep the whole ComputeNode alive.
        state.stats = dict(getattr(state, 'stats', None) or {})
        state.cpu_info = state.cpu_info and sys.intern(state.cpu_info)
        platforms = state.supported_instances
        state.supported_instances = self._platforms.setdefault(
            repr(platforms), platforms
        )
        return state


class HostCache:
    def __init__(self) -> None:
        self._cells: dict[str, CellCache] = {}
        self._reads = threads.SingleFlight[list]()
        self._emptied_at = time.monotonic()
        # A site's patch may make something else of the ticking columns.
        self._may_tick = all(
            fingerprints.is_known(r) for r in table.ROWS if r.name == _BUILDER
        )

    def host_states(
        self,
        context: RequestContext,
        cells: Collection[objects.CellMapping],
        node_uuids: Collection[str] | None,
        since: float,
    ) -> list[HostState]:
        """As they were after `since`. They are shared, so copy them.

        As in Nova, a cell that does not answer has no hosts.
        """
        if time.monotonic() - self._emptied_at > _LIFETIME:
            self._cells, self._emptied_at = {}, time.monotonic()

        def read(cell_context: RequestContext) -> list[HostState]:
            uuid = cell_context.cell_uuid
            cache = self._cells.setdefault(
                uuid, CellCache(uuid, self._may_tick)
            )
            return cache.current(cell_context, node_uuids)

        def read_all() -> list[HostState]:
            timeout = nova_context.CELL_TIMEOUT
            answers = cell_dbs.scatter(context, cells, read, timeout)
            for uuid in cell_uuids - answers.keys():
                LOG.warning('Cell %s gave no compute nodes', uuid)
            return [state for states in answers.values() for state in states]

        cell_uuids = frozenset(cell.uuid for cell in cells)
        nodes = None if node_uuids is None else frozenset(node_uuids)
        since = max(since, time.monotonic() - _FRESH_FOR)
        return self._reads.share(read_all, since, (cell_uuids, nodes))


def _time(text: str) -> datetime.datetime | None:
    if text == '~':
        return None
    return datetime.datetime.fromisoformat(f'{text}+00:00')


def _service_dict(values: Collection[object]) -> host_manager.ReadOnlyDict:
    """What `dict(objects.Service)` gives, at a tenth of the cost."""
    service = {column.name: value for column, value in zip(_SERVICE, values)}
    for name, value in service.items():
        if isinstance(value, datetime.datetime):
            service[name] = value.replace(tzinfo=datetime.timezone.utc)
    service['deleted'] = bool(service['deleted'])
    return host_manager.ReadOnlyDict(service)
