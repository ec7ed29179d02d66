"""All that Nova's databases know of a server, alive or dead.

`servers.look_up` trusts a server's mapping. An audit meets broken mappings,
so it asks every cell about every server.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
import dataclasses
import datetime

import sqlalchemy as sa

from nova_saferaces.cloud import servers
from nova_saferaces.cloud.cells import CELL0
from nova_saferaces.cloud.cells import AllCells
from nova_saferaces.cloud.servers import BUILD_REQUESTS
from nova_saferaces.cloud.servers import INSTANCES
from nova_saferaces.cloud.servers import MIGRATIONS
from nova_saferaces.cloud.servers import Server
from nova_saferaces.db import engine

_BUILD_REQUESTS = sa.select(
    BUILD_REQUESTS.c.instance_uuid, servers.last_change(BUILD_REQUESTS)
).where(BUILD_REQUESTS.c.instance_uuid.in_(engine.many('uuids')))
_MAPPINGS = servers.MAPPED.add_columns(servers.last_change(servers.MAPPINGS))
_ARCHIVES = [
    sa.table(f'shadow_{name}', sa.column('uuid'))
    for name in ('instances', 'migrations')
]

_PAGE = 5000

#: The values of vm_state that an operation passes through.
UNSETTLED = ('building', 'deleted', 'resized')


@dataclasses.dataclass
class Record:
    uuid: str
    has_mapping: bool = False
    cell: str | None = None
    delete_was_asked: bool = False
    has_build_request: bool = False
    #: As its own cell has it, or failing that any other.
    server: Server | None = None
    #: Whether it lives outside its own cell, as in a cross-cell resize.
    has_twin: bool = False
    #: The cells in which it has a record that is not deleted.
    live_in: tuple[str, ...] = ()
    is_archived: bool = False
    #: False if a cell that might have it did not answer.
    is_complete: bool = True
    changed_at: datetime.datetime | None = None

    @property
    def live(self) -> Server | None:
        return self.server if self.server and not self.server.deleted else None

    @property
    def is_busy(self) -> bool:
        """Whether Nova may be working on it, or waits for a confirmation."""
        server = self.live
        return self.has_build_request or bool(
            server
            and (
                self.has_twin
                or server.task_state
                or server.vm_state in UNSETTLED
                or server.open_migrations
            )
        )

    @property
    def situation(self) -> list[str | int | None]:
        """Changes when the server is built, moved, shelved or deleted."""
        server = self.live
        if not server:
            return [None, None, None]
        newest = server.migration.id if server.migration else 0
        return [server.host, server.nodename, newest]

    def take(self, copies: Sequence[Server]) -> None:
        """`copies` are the server as each cell has it."""
        for server in copies:
            times = (each.changed_at for each in server.migrations)
            self.touch(server.changed_at, server.deleted_at, *times)
        self.server = min(
            copies,
            key=lambda s: (s.deleted, s.cell_uuid != self.cell, s.cell_uuid),
        )
        homes = (self.cell or self.server.cell_uuid, CELL0)
        live = sorted(str(s.cell_uuid) for s in copies if not s.deleted)
        self.live_in = tuple(live)
        self.has_twin = any(cell not in homes for cell in live)

    def touch(self, *times: datetime.datetime | None) -> None:
        self.changed_at = max(
            filter(None, (self.changed_at, *times)), default=None
        )


class Records:
    def __init__(self, cells: AllCells) -> None:
        self._cells = cells
        #: Cells whose archives are too large to scan. They are not down.
        self.unsearchable: dict[str, str] = {}
        #: Not to be looked for again, since the archives have no index.
        self.searched: set[str] = set()
        self._archived: set[str] = set()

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
                yield [each.uuid for each in page]
                last = page[-1].id

    def servers_of_migrations(self, uuids: Sequence[str]) -> dict[str, str]:
        """For those of one chunk of UUIDs that are migrations."""
        query = sa.select(MIGRATIONS.c.uuid, MIGRATIONS.c.instance_uuid)
        rows = self._cells.rows(query.where(MIGRATIONS.c.uuid.in_(uuids)))
        return {each.uuid: each.instance_uuid for each in rows}

    def read(
        self, uuids: Collection[str], with_archives: bool = True
    ) -> dict[str, Record]:
        found: dict[str, Record] = {}
        for chunk in engine.chunks(uuids):
            records = self._read_chunk(chunk)
            if with_archives:
                self._search_archives(records.values())
            found.update(records)
        down = self._cells.down
        for record in found.values():
            record.is_complete = not down or bool(
                record.server and record.cell and record.cell not in down
            )
        return found

    def read_one(self, uuid: str) -> Record:
        return self.read([uuid])[uuid]

    def _read_chunk(self, chunk: list[str]) -> dict[str, Record]:
        """In the order in which a build makes the rows, so none is missed."""
        found = {uuid: Record(uuid) for uuid in chunk}
        for uuid, changed_at in engine.rows(_BUILD_REQUESTS, uuids=chunk):
            found[uuid].has_build_request = True
            found[uuid].touch(changed_at)
        for uuid, is_queued, cell, at in engine.rows(_MAPPINGS, uuids=chunk):
            record = found[uuid]
            record.has_mapping = True
            record.cell = cell
            record.delete_was_asked = bool(is_queued)
            record.touch(at)
        answers = self._cells.ask(lambda c: servers.read_in_detail(c, chunk))
        for uuid, record in found.items():
            if copies := [a[uuid] for a in answers.values() if uuid in a]:
                record.take(copies)
        return found

    def _search_archives(self, records: Iterable[Record]) -> None:
        absent = [r for r in records if not (r.server or r.has_build_request)]
        if new := sorted({r.uuid for r in absent} - self.searched):
            self.searched.update(new)
            for table in _ARCHIVES:
                query = sa.select(table).where(table.c.uuid.in_(new))
                rows = self._cells.rows(query, failures=self.unsearchable)
                self._archived.update(row.uuid for row in rows)
        for record in absent:
            record.is_archived = record.uuid in self._archived
