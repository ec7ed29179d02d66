"""All that Nova's databases know of a server, alive or dead.

`claims.servers` trusts a server's mapping and sees its newest move. An audit
meets broken mappings and old moves, so it asks every cell for everything.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
import dataclasses
import datetime
from typing import Any, NamedTuple

from nova.db.api import models as api_models
import sqlalchemy as sa

from nova_saferaces.cloud import cells as cell_dbs
from nova_saferaces.cloud import servers
from nova_saferaces.cloud.cells import NODES
from nova_saferaces.cloud.servers import INSTANCES
from nova_saferaces.cloud.servers import MIGRATIONS
from nova_saferaces.db import engine
from nova_saferaces.tools.audit.cells import Cells

BUILD_REQUESTS = api_models.BuildRequest.__table__
MAPPINGS = api_models.InstanceMapping.__table__
_CELLS = api_models.CellMapping.__table__
_ARCHIVES = [
    sa.table(f'shadow_{name}', sa.column('uuid'))
    for name in ('instances', 'migrations')
]

_PAGE = 5000

#: The values of vm_state that an operation passes through.
UNSETTLED = ('building', 'deleted', 'resized')


@dataclasses.dataclass(frozen=True)
class Move(servers.Migration):
    id: int = 0
    source_node: str | None = None
    is_deleted: bool = False


class Row(NamedTuple):
    """A server in one cell."""

    cell: str
    is_deleted: bool
    host: str | None
    node: str | None
    node_uuid: str | None
    vm_state: str | None
    task_state: str | None
    power_state: int | None
    vcpus: int
    memory_mb: int
    owner: tuple[str, str]
    #: Oldest first.
    moves: tuple[Move, ...]

    @property
    def is_buried(self) -> bool:
        return self.cell == cell_dbs.CELL0

    @property
    def open_moves(self) -> list[Move]:
        """Not counting one that was left open before a later one worked."""
        found = []
        for move in reversed(self.moves):
            if move.is_open and not move.is_deleted:
                found.append(move)
            elif not move.is_open and not move.has_failed:
                break
        return found


@dataclasses.dataclass
class Record:
    uuid: str
    has_mapping: bool = False
    cell: str | None = None
    delete_was_asked: bool = False
    has_build_request: bool = False
    #: Its row in its own cell, or failing that in any.
    row: Row | None = None
    #: Whether it lives outside its own cell, as in a cross-cell resize.
    has_twin: bool = False
    is_archived: bool = False
    #: False if a cell that might have it did not answer.
    is_complete: bool = True
    changed_at: datetime.datetime | None = None

    @property
    def live(self) -> Row | None:
        return self.row if self.row and not self.row.is_deleted else None

    @property
    def is_busy(self) -> bool:
        """Whether Nova may be working on it, or waits for a confirmation."""
        row = self.live
        return self.has_build_request or bool(
            row
            and (
                self.has_twin
                or row.task_state
                or row.vm_state in UNSETTLED
                or row.open_moves
            )
        )

    @property
    def situation(self) -> list[Any]:
        """Changes when the server is built, moved, shelved or deleted."""
        row = self.live
        if not row:
            return [None, None, None]
        return [row.host, row.node, row.moves[-1].id if row.moves else 0]

    def touch(self, *times: datetime.datetime | None) -> None:
        self.changed_at = max(
            filter(None, (self.changed_at, *times)), default=None
        )


class Records:
    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        # Each is looked for once, since the archives have no index.
        self._is_archived: dict[str, bool] = {}

    def skip_archives_for(self, uuids: Iterable[str]) -> None:
        self._is_archived.update(dict.fromkeys(uuids, False))

    def live_servers(self) -> Iterator[list[str]]:
        """The UUIDs of all servers that are not deleted, a page at a time."""
        waiting = sa.select(BUILD_REQUESTS.c.instance_uuid)
        yield [uuid for (uuid,) in engine.rows(waiting)]
        query = (
            sa.select(INSTANCES.c.id, INSTANCES.c.uuid)
            .where(INSTANCES.c.deleted == 0)
            .order_by(INSTANCES.c.id)
            .limit(_PAGE)
        )
        for cell in self._cells.mappings:
            last = -1
            while page := self._cells.rows(
                query.where(INSTANCES.c.id > last), [cell]
            ):
                yield [row.uuid for _, row in page]
                last = page[-1][1].id

    def servers_of_moves(self, uuids: Sequence[str]) -> dict[str, str]:
        """For those of one chunk of UUIDs that are migrations."""
        query = sa.select(MIGRATIONS.c.uuid, MIGRATIONS.c.instance_uuid)
        rows = self._cells.rows(query.where(MIGRATIONS.c.uuid.in_(uuids)))
        return {row.uuid: row.instance_uuid for _, row in rows}

    def read(
        self, uuids: Collection[str], with_archives: bool = True
    ) -> dict[str, Record]:
        found = {uuid: Record(uuid) for uuid in uuids}
        for chunk in engine.chunks(found):
            # In the order in which a build is handed on, so none is missed.
            self._add_build_requests(found, chunk)
            self._add_mappings(found, chunk)
            self._add_rows(found, chunk)
            if with_archives:
                self._add_archives(found, chunk)
        down = self._cells.down
        for record in found.values():
            record.is_complete = not down or bool(
                record.row and record.cell and record.cell not in down
            )
        return found

    def read_one(self, uuid: str) -> Record:
        return self.read([uuid])[uuid]

    def _add_build_requests(
        self, found: dict[str, Record], chunk: list[str]
    ) -> None:
        columns = BUILD_REQUESTS.c
        query = sa.select(columns.instance_uuid, _last_change(BUILD_REQUESTS))
        for uuid, changed_at in engine.rows(
            query.where(columns.instance_uuid.in_(chunk))
        ):
            found[uuid].has_build_request = True
            found[uuid].touch(changed_at)

    def _add_mappings(
        self, found: dict[str, Record], chunk: list[str]
    ) -> None:
        query = sa.select(
            MAPPINGS.c.instance_uuid,
            MAPPINGS.c.queued_for_delete,
            _CELLS.c.uuid,
            _last_change(MAPPINGS),
        ).select_from(MAPPINGS.outerjoin(_CELLS))
        for uuid, is_queued, cell, changed_at in engine.rows(
            query.where(MAPPINGS.c.instance_uuid.in_(chunk))
        ):
            record = found[uuid]
            record.has_mapping = True
            record.cell = cell
            record.delete_was_asked = bool(is_queued)
            record.touch(changed_at)

    def _add_rows(self, found: dict[str, Record], chunk: list[str]) -> None:
        rows: dict[str, dict[str, Row]] = {}
        query = _ROWS.where(INSTANCES.c.uuid.in_(chunk))
        for cell, joined in self._cells.rows(query):
            copies = rows.setdefault(joined.uuid, {})
            row = copies.get(cell) or _row(cell, joined)
            if joined.move_id is not None:
                row = row._replace(moves=(*row.moves, _move(joined)))
            copies[cell] = row
            found[joined.uuid].touch(
                joined.changed_at, joined.deleted_at, joined.move_changed_at
            )
        for uuid, copies in rows.items():
            record = found[uuid]
            ranked = sorted(
                copies.values(),
                key=lambda r: (r.is_deleted, r.cell != record.cell, r.cell),
            )
            record.row = ranked[0]
            home = record.cell or record.row.cell
            record.has_twin = any(
                row.cell != home and not (row.is_deleted or row.is_buried)
                for row in ranked
            )

    def _add_archives(
        self, found: dict[str, Record], chunk: list[str]
    ) -> None:
        absent = {
            uuid
            for uuid in chunk
            if not (found[uuid].row or found[uuid].has_build_request)
        }
        if new := sorted(u for u in absent if u not in self._is_archived):
            self.skip_archives_for(new)
            for table in _ARCHIVES:
                query = sa.select(table).where(table.c.uuid.in_(new))
                for _, row in self._cells.archived_rows(query):
                    self._is_archived[row.uuid] = True
        for uuid in absent:
            found[uuid].is_archived = self._is_archived[uuid]


def _last_change(table: sa.Table) -> Any:
    return sa.func.coalesce(table.c.updated_at, table.c.created_at)


# One statement, so that a server and its moves are of one moment.
_ROWS = (
    sa.select(
        INSTANCES.c.uuid,
        INSTANCES.c.deleted,
        INSTANCES.c.deleted_at,
        INSTANCES.c.host,
        INSTANCES.c.node,
        INSTANCES.c.vm_state,
        INSTANCES.c.task_state,
        INSTANCES.c.power_state,
        INSTANCES.c.vcpus,
        INSTANCES.c.memory_mb,
        INSTANCES.c.project_id,
        INSTANCES.c.user_id,
        _last_change(INSTANCES).label('changed_at'),
        NODES.c.uuid.label('node_uuid'),
        MIGRATIONS.c.id.label('move_id'),
        MIGRATIONS.c.uuid.label('move_uuid'),
        MIGRATIONS.c.deleted.label('move_deleted'),
        MIGRATIONS.c.migration_type,
        MIGRATIONS.c.status,
        MIGRATIONS.c.source_compute,
        MIGRATIONS.c.source_node,
        MIGRATIONS.c.dest_compute,
        MIGRATIONS.c.dest_node,
        _last_change(MIGRATIONS).label('move_changed_at'),
    )
    .select_from(
        INSTANCES.outerjoin(
            NODES,
            sa.and_(
                NODES.c.host == INSTANCES.c.host,
                NODES.c.hypervisor_hostname == INSTANCES.c.node,
                NODES.c.deleted == 0,
            ),
        ).outerjoin(MIGRATIONS, MIGRATIONS.c.instance_uuid == INSTANCES.c.uuid)
    )
    .order_by(MIGRATIONS.c.id)
)


def _row(cell: str, joined: Any) -> Row:
    return Row(
        cell,
        bool(joined.deleted),
        joined.host,
        joined.node,
        joined.node_uuid,
        joined.vm_state,
        joined.task_state,
        joined.power_state,
        joined.vcpus,
        joined.memory_mb,
        (joined.project_id, joined.user_id),
        moves=(),
    )


def _move(joined: Any) -> Move:
    return Move(
        uuid=joined.move_uuid,
        kind=joined.migration_type or 'migration',
        status=joined.status,
        source=joined.source_compute,
        destination=joined.dest_compute,
        destination_node=joined.dest_node,
        id=joined.move_id,
        source_node=joined.source_node,
        is_deleted=bool(joined.move_deleted),
    )
