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

    def touch(self, *times: datetime.datetime | None) -> None:
        self.changed_at = max(
            filter(None, (self.changed_at, *times)), default=None
        )


class Records:
    def __init__(self, cells: AllCells) -> None:
        self._cells = cells
        #: Cells whose archives are too large to scan. They are not down.
        self.unsearchable: dict[str, str] = {}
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
        found = {uuid: Record(uuid) for uuid in uuids}
        for chunk in engine.chunks(found):
            # In the order in which a build makes them, so none is missed.
            self._add_api_rows(found, chunk)
            self._add_servers(found, chunk)
            if with_archives:
                self._add_archives(found, chunk)
        down = self._cells.down
        for record in found.values():
            record.is_complete = not down or bool(
                record.server and record.cell and record.cell not in down
            )
        return found

    def read_one(self, uuid: str) -> Record:
        return self.read([uuid])[uuid]

    def _add_api_rows(
        self, found: dict[str, Record], chunk: list[str]
    ) -> None:
        for uuid, changed_at in engine.rows(_BUILD_REQUESTS, uuids=chunk):
            found[uuid].has_build_request = True
            found[uuid].touch(changed_at)
        for uuid, is_queued, cell, at in engine.rows(_MAPPINGS, uuids=chunk):
            record = found[uuid]
            record.has_mapping = True
            record.cell = cell
            record.delete_was_asked = bool(is_queued)
            record.touch(at)

    def _add_servers(self, found: dict[str, Record], chunk: list[str]) -> None:
        answers = self._cells.ask(lambda c: servers.read_in_detail(c, chunk))
        for uuid in chunk:
            record = found[uuid]
            copies = [each[uuid] for each in answers.values() if uuid in each]
            if not copies:
                continue
            for server in copies:
                times = (each.changed_at for each in server.migrations)
                record.touch(server.changed_at, server.deleted_at, *times)
            mapped = record.cell
            record.server = min(
                copies,
                key=lambda s: (s.deleted, s.cell_uuid != mapped, s.cell_uuid),
            )
            homes = (mapped or record.server.cell_uuid, CELL0)
            record.has_twin = any(
                not (s.deleted or s.cell_uuid in homes) for s in copies
            )

    def _add_archives(
        self, found: dict[str, Record], chunk: list[str]
    ) -> None:
        absent = {
            uuid
            for uuid in chunk
            if not (found[uuid].server or found[uuid].has_build_request)
        }
        if new := sorted(u for u in absent if u not in self._is_archived):
            self.skip_archives_for(new)
            for table in _ARCHIVES:
                query = sa.select(table).where(table.c.uuid.in_(new))
                for (uuid,) in self._cells.rows(
                    query, None, self.unsearchable
                ):
                    self._is_archived[uuid] = True
        for uuid in absent:
            found[uuid].is_archived = self._is_archived[uuid]
