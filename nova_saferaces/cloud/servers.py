"""What Nova's databases say about servers, read in bulk."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
import contextlib
import dataclasses
import threading
import time
from typing import Any

from nova import context as nova_context
from nova import objects
from nova.compute import task_states
from nova.compute import vm_states
from nova.db.api import models as api_models
from nova.db.main import api as cell_db
from nova.db.main import models as cell_models
from nova.objects import cell_mapping
import sqlalchemy as sa

from nova_saferaces.db import engine

CELL0 = cell_mapping.CellMapping.CELL0_UUID

_CELLS = api_models.CellMapping.__table__
_MAPPINGS = api_models.InstanceMapping.__table__
INSTANCES = cell_models.Instance.__table__
MIGRATIONS = cell_models.Migration.__table__
NODES = cell_models.ComputeNode.__table__

_MAPPED = (
    sa.select(
        _MAPPINGS.c.instance_uuid, _MAPPINGS.c.queued_for_delete, _CELLS.c.uuid
    )
    .select_from(_MAPPINGS.outerjoin(_CELLS))
    .where(_MAPPINGS.c.instance_uuid.in_(engine.many('uuids')))
)
# One statement, or a move that ends meanwhile would show on no host.
_MOVES = sa.and_(
    MIGRATIONS.c.instance_uuid == INSTANCES.c.uuid,
    MIGRATIONS.c.deleted == 0,
)
_WITH_MOVES = (
    sa.select(
        INSTANCES.c.uuid,
        INSTANCES.c.host,
        INSTANCES.c.node,
        INSTANCES.c.vm_state,
        INSTANCES.c.task_state,
        MIGRATIONS.c.uuid.label('move_uuid'),
        MIGRATIONS.c.migration_type,
        MIGRATIONS.c.status,
        MIGRATIONS.c.source_compute,
        MIGRATIONS.c.dest_compute,
        MIGRATIONS.c.dest_node,
        (INSTANCES.c.launched_at >= MIGRATIONS.c.created_at).label('spawned'),
    )
    .select_from(INSTANCES.outerjoin(MIGRATIONS, _MOVES))
    .where(INSTANCES.c.deleted == 0)
    .where(INSTANCES.c.uuid.in_(engine.many('uuids')))
    .order_by(MIGRATIONS.c.id)
)

# Shorter than Nova's minute, which a request spends on a hung cell anyway.
_CELL_TIMEOUT = 15

# Background reads under way: their cell and start.
_background_reads: dict[object, tuple[str, float]] = {}
_this_thread = threading.local()

_FAILED = ('cancelled', 'error', 'failed')
# Not `finished`: an unconfirmed resize can still go back.
_OVER = (*_FAILED, 'completed', 'confirmed', 'done', 'reverted')


@dataclasses.dataclass(frozen=True)
class Move:
    uuid: str
    kind: str
    status: str
    source: str | None
    destination: str | None
    destination_node: str | None
    #: Whether the server has been launched since the move began.
    has_spawned: bool = False

    @property
    def is_open(self) -> bool:
        return self.status not in _OVER

    @property
    def has_failed(self) -> bool:
        return self.status in _FAILED


@dataclasses.dataclass(frozen=True)
class Server:
    uuid: str
    #: Whether the API database has a mapping for it.
    tracked: bool = False
    cell_uuid: str | None = None
    deleted: bool = False
    #: False if its cell did not answer; the fields below are then unknown.
    reachable: bool = True
    host: str | None = None
    nodename: str | None = None
    vm_state: str | None = None
    task_state: str | None = None
    #: Its newest migration.
    move: Move | None = None

    @property
    def is_buried(self) -> bool:
        return self.cell_uuid == CELL0

    @property
    def epoch(self) -> str | None:
        """Changes whenever a move begins."""
        return self.move.uuid if self.move else None

    @property
    def is_moving(self) -> bool:
        """Unlike `move.is_open`, not for a migration that was cut short."""
        if not self.move or not self.move.is_open:
            return False
        task = self.task_state or ''
        if self.move.kind == 'live-migration':
            return bool(task == task_states.MIGRATING)
        if self.move.kind == 'evacuation':
            # Its task state ends a moment before its host changes.
            return task.startswith('rebuild') or self.move.has_spawned
        return task.startswith('resize') or self.vm_state == vm_states.RESIZED

    @property
    def awaits_first_host(self) -> bool:
        """Whether it is being built and no compute host has taken it."""
        if self.deleted or self.is_buried or self.host:
            return False
        return self.vm_state in (None, 'building')


def look_up(
    context: Any,
    instance_uuids: Collection[str],
    cells: Collection[Any] | None = None,
) -> dict[str, Server]:
    """Given `cells`, other cells are taken to be unreachable."""
    found = look_up_mappings(instance_uuids)
    by_cell: dict[str, list[str]] = {}
    for server in found.values():
        if server.cell_uuid and not server.is_buried:
            by_cell.setdefault(server.cell_uuid, []).append(server.uuid)
    if not by_cell:
        return found

    def read(cell_uuid: str, conn: sa.engine.Connection) -> list[Any]:
        return instance_rows(conn, by_cell[cell_uuid])

    answers = ask_cells(context, read, by_cell, among=cells)
    for cell_uuid, uuids in by_cell.items():
        rows = answers.get(cell_uuid)
        for uuid in uuids:
            # Gone from its cell, unless a row says otherwise below.
            found[uuid] = dataclasses.replace(
                found[uuid],
                reachable=rows is not None,
                deleted=found[uuid].deleted or rows is not None,
            )
        for row in rows or ():
            found[row.uuid] = from_row(row, cell_uuid)
    return found


def look_up_one(context: Any, instance_uuid: str) -> Server:
    return look_up(context, [instance_uuid])[instance_uuid]


def look_up_in_cell(
    context: Any, instance_uuids: Collection[str]
) -> dict[str, Server]:
    """Those of the servers that are in the cell that `context` points at."""
    rows = in_cell(context, lambda conn: instance_rows(conn, instance_uuids))
    return {row.uuid: from_row(row, context.cell_uuid) for row in rows}


def look_up_mappings(instance_uuids: Collection[str]) -> dict[str, Server]:
    """As `look_up`, but only what the API database knows."""
    found = {uuid: Server(uuid) for uuid in instance_uuids}
    for chunk in engine.chunks(found):
        for uuid, deleted, cell_uuid in engine.rows(_MAPPED, uuids=chunk):
            found[uuid] = Server(uuid, True, cell_uuid, bool(deleted))
    return found


def instance_rows(
    conn: sa.engine.Connection, instance_uuids: Iterable[str]
) -> list[Any]:
    """Live instances joined to their migrations, each one's newest last."""
    return [
        row
        for chunk in engine.chunks(instance_uuids)
        for row in conn.execute(_WITH_MOVES, {'uuids': chunk})
    ]


def from_row(row: Any, cell_uuid: str | None) -> Server:
    move = None
    if row.move_uuid:
        move = Move(
            row.move_uuid,
            row.migration_type,
            row.status,
            row.source_compute,
            row.dest_compute,
            row.dest_node,
            bool(row.spawned),
        )
    return Server(
        row.uuid,
        tracked=True,
        cell_uuid=cell_uuid,
        host=row.host,
        nodename=row.node,
        vm_state=row.vm_state,
        task_state=row.task_state,
        move=move,
    )


def hosts_of(
    conn: sa.engine.Connection, provider_uuids: Collection[str]
) -> list[str]:
    """The hosts of those providers that are this cell's compute nodes."""
    query = sa.select(NODES.c.host).where(
        NODES.c.deleted == 0, NODES.c.uuid.in_(list(provider_uuids))
    )
    return list(conn.execute(query).scalars())


def in_cell(context: Any, read: Callable[[sa.engine.Connection], Any]) -> Any:
    """Run `read` on the cell database that `context` points at."""
    manager = cell_db.get_context_manager(context)
    with manager.reader.connection.using(context) as conn:
        return read(conn)


@contextlib.contextmanager
def in_background() -> Iterator[None]:
    """Within, a cell that has such a read stuck is not asked again.

    Nova has few threads for reading cells, and requests need them.
    """
    _this_thread.reads = _background_reads
    try:
        yield
    finally:
        del _this_thread.reads


def ask_cells(
    context: Any,
    read: Callable[[str, sa.engine.Connection], Any],
    cell_uuids: Collection[str] | None = None,
    cell0: bool = False,
    among: Iterable[Any] | None = None,
) -> dict[str, Any]:
    """Run `read` on cells at once. One that fails is left out.

    A caller that has the cell mappings at hand saves a query with `among`.
    """
    if among is None:
        among = objects.CellMappingList.get_all(context)
    reads = getattr(_this_thread, 'reads', {})
    overdue = time.monotonic() - _CELL_TIMEOUT
    hung = {uuid for uuid, began in reads.copy().values() if began < overdue}
    cells = [
        cell
        for cell in among
        if (cell0 or not cell.is_cell0())
        and cell.uuid not in hung
        and (cell_uuids is None or cell.uuid in cell_uuids)
    ]

    def ask(cell_context: Any) -> Any:
        uuid, token = cell_context.cell_uuid, object()
        reads[token] = (uuid, time.monotonic())
        try:
            return in_cell(cell_context, lambda conn: read(uuid, conn))
        finally:
            del reads[token]

    answers = nova_context.scatter_gather_cells(
        context, cells, _CELL_TIMEOUT, ask
    )
    return {
        cell_uuid: answer
        for cell_uuid, answer in answers.items()
        if not nova_context.is_cell_failure_sentinel(answer)
    }
