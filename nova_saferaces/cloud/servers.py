"""What Nova's databases say about servers and their migrations."""

from __future__ import annotations

from collections.abc import Collection, Iterable
import dataclasses
import datetime

from nova import objects
from nova.compute import task_states
from nova.compute import vm_states
from nova.context import RequestContext
from nova.db.api import models as api_models
from nova.db.main import models as cell_models
import sqlalchemy as sa

from nova_saferaces.cloud import cells
from nova_saferaces.cloud.cells import NODES
from nova_saferaces.db import engine
from nova_saferaces.db import outages

BUILD_REQUESTS = api_models.BuildRequest.__table__
MAPPINGS = api_models.InstanceMapping.__table__
INSTANCES = cell_models.Instance.__table__
MIGRATIONS = cell_models.Migration.__table__
_CELLS = api_models.CellMapping.__table__

#: Statuses of a migration. Not `finished`: that resize can still be reverted.
SUCCEEDED = ('completed', 'confirmed', 'done')
_FAILED = ('cancelled', 'error', 'failed')
OVER = (*SUCCEEDED, *_FAILED, 'reverted')


@dataclasses.dataclass(frozen=True)
class Migration:
    uuid: str
    kind: str
    status: str
    source: str | None
    destination: str | None
    destination_node: str | None
    #: Whether the server has been launched since the migration began.
    has_spawned: bool | None = None
    created_at: datetime.datetime | None = None
    is_cross_cell: bool | None = None

    # Only `read_in_detail` fills these.
    id: int = 0
    source_node: str | None = None
    deleted: bool = False
    changed_at: datetime.datetime | None = None

    @property
    def is_open(self) -> bool:
        return self.status not in OVER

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
    #: Oldest first.
    migrations: tuple[Migration, ...] = ()

    # Only `read_in_detail` fills these.
    node_uuid: str | None = None
    power_state: int | None = None
    vcpus: int = 0
    memory_mb: int = 0
    project_id: str = ''
    user_id: str = ''
    changed_at: datetime.datetime | None = None
    deleted_at: datetime.datetime | None = None

    @property
    def is_buried(self) -> bool:
        return self.cell_uuid == cells.CELL0

    @property
    def migration(self) -> Migration | None:
        """The newest."""
        return self.migrations[-1] if self.migrations else None

    @property
    def open_migrations(self) -> list[Migration]:
        """Newest first. One left open before a later one worked is over."""
        found = []
        for migration in reversed(self.migrations):
            if migration.is_open and not migration.deleted:
                found.append(migration)
            elif not migration.is_open and not migration.has_failed:
                break
        return found

    @property
    def epoch(self) -> str | None:
        """The UUID of its newest migration, so it changes as a move begins."""
        return self.migration.uuid if self.migration else None

    @property
    def is_moving(self) -> bool:
        """Unlike `migration.is_open`, false if the move was cut short."""
        migration = self.migration
        if not migration or not migration.is_open:
            return False
        task = self.task_state or ''
        if migration.kind == 'live-migration':
            return bool(task == task_states.MIGRATING)
        if migration.kind == 'evacuation':
            # Its task state ends a moment before its host changes.
            return task.startswith('rebuild') or bool(migration.has_spawned)
        return task.startswith('resize') or self.vm_state == vm_states.RESIZED

    @property
    def awaits_first_host(self) -> bool:
        """Whether it is being built and no compute host has taken it."""
        if self.deleted or self.is_buried or self.host:
            return False
        return self.vm_state in (None, 'building')


def last_change(table: sa.Table) -> sa.ColumnElement[datetime.datetime]:
    return sa.func.coalesce(table.c.updated_at, table.c.created_at)


#: The instance mappings of the servers in the parameter `uuids`.
MAPPED = (
    sa.select(
        MAPPINGS.c.instance_uuid, MAPPINGS.c.queued_for_delete, _CELLS.c.uuid
    )
    .select_from(MAPPINGS.outerjoin(_CELLS))
    .where(MAPPINGS.c.instance_uuid.in_(engine.many('uuids')))
)

# A column is named for its field of Server or, after `m_`, of Migration. It
# is one statement, or a move that ends meanwhile would show on no host.
_SERVERS = (
    sa.select(
        INSTANCES.c.uuid,
        INSTANCES.c.host,
        INSTANCES.c.node.label('nodename'),
        INSTANCES.c.vm_state,
        INSTANCES.c.task_state,
        MIGRATIONS.c.uuid.label('m_uuid'),
        MIGRATIONS.c.migration_type.label('m_kind'),
        MIGRATIONS.c.status.label('m_status'),
        MIGRATIONS.c.source_compute.label('m_source'),
        MIGRATIONS.c.dest_compute.label('m_destination'),
        MIGRATIONS.c.dest_node.label('m_destination_node'),
        MIGRATIONS.c.created_at.label('m_created_at'),
        MIGRATIONS.c.cross_cell_move.label('m_is_cross_cell'),
        (INSTANCES.c.launched_at >= MIGRATIONS.c.created_at).label(
            'm_has_spawned'
        ),
    )
    .where(INSTANCES.c.uuid.in_(engine.many('uuids')))
    .order_by(MIGRATIONS.c.id)
)
_ITS_MIGRATIONS = MIGRATIONS.c.instance_uuid == INSTANCES.c.uuid
_ITS_NODE = sa.and_(
    NODES.c.host == INSTANCES.c.host,
    NODES.c.hypervisor_hostname == INSTANCES.c.node,
    NODES.c.deleted == 0,
)
_LIVE = _SERVERS.select_from(
    INSTANCES.outerjoin(
        MIGRATIONS, sa.and_(_ITS_MIGRATIONS, MIGRATIONS.c.deleted == 0)
    )
).where(INSTANCES.c.deleted == 0)
_IN_DETAIL = _SERVERS.select_from(
    INSTANCES.outerjoin(NODES, _ITS_NODE).outerjoin(
        MIGRATIONS, _ITS_MIGRATIONS
    )
).add_columns(
    (INSTANCES.c.deleted != 0).label('deleted'),
    NODES.c.uuid.label('node_uuid'),
    INSTANCES.c.power_state,
    INSTANCES.c.vcpus,
    INSTANCES.c.memory_mb,
    INSTANCES.c.project_id,
    INSTANCES.c.user_id,
    last_change(INSTANCES).label('changed_at'),
    INSTANCES.c.deleted_at,
    MIGRATIONS.c.id.label('m_id'),
    MIGRATIONS.c.source_node.label('m_source_node'),
    (MIGRATIONS.c.deleted != 0).label('m_deleted'),
    last_change(MIGRATIONS).label('m_changed_at'),
)


def look_up(
    context: RequestContext,
    instance_uuids: Collection[str],
    among: Collection[objects.CellMapping] | None = None,
) -> dict[str, Server]:
    """A cell that is not `among` those given is taken to be unreachable."""
    found = look_up_mappings(instance_uuids)
    by_cell: dict[str, list[str]] = {}
    for server in found.values():
        if server.cell_uuid and not server.is_buried:
            by_cell.setdefault(server.cell_uuid, []).append(server.uuid)
    if not by_cell:
        return found
    answers = cells.ask_cells(
        context,
        lambda cell, conn: _read(conn, _LIVE, by_cell[cell], cell),
        by_cell,
        among=among,
    )
    for cell, uuids in by_cell.items():
        for uuid in uuids:
            if cell not in answers:
                found[uuid] = dataclasses.replace(found[uuid], reachable=False)
            else:
                gone = Server(uuid, True, cell, deleted=True)
                found[uuid] = answers[cell].get(uuid, gone)
    return found


def look_up_one(context: RequestContext, instance_uuid: str) -> Server:
    return look_up(context, [instance_uuid])[instance_uuid]


def look_up_mappings(instance_uuids: Collection[str]) -> dict[str, Server]:
    """As `look_up`, but only what the API database knows."""
    found = {uuid: Server(uuid) for uuid in instance_uuids}
    for chunk in engine.chunks(found):
        for uuid, deleted, cell_uuid in engine.rows(MAPPED, uuids=chunk):
            found[uuid] = Server(uuid, True, cell_uuid, bool(deleted))
    return found


def look_up_in_cell(
    context: RequestContext, uuids: Collection[str], query: sa.Select = _LIVE
) -> dict[str, Server]:
    """Those of the servers that live in the cell that `context` points at."""
    cell = context.cell_uuid
    return cells.in_cell(context, lambda conn: _read(conn, query, uuids, cell))


def look_up_one_in_cell(context: RequestContext, uuid: str) -> Server:
    """Needs no API database, so any conductor can. Waits out an outage."""
    deleted = sa.select(INSTANCES.c.id).where(
        INSTANCES.c.uuid == uuid, INSTANCES.c.deleted != 0
    )

    def read(conn: sa.Connection) -> Server:
        if found := _read(conn, _LIVE, [uuid], context.cell_uuid):
            return found[uuid]
        if conn.execute(deleted).first():
            return Server(uuid, deleted=True)
        # It may be in another cell, so its absence proves nothing.
        return Server(uuid, vm_state='unknown')

    return outages.ride_out(lambda: cells.in_cell(context, read))


def read_in_detail(
    context: RequestContext, instance_uuids: Collection[str]
) -> dict[str, Server]:
    """As `look_up_in_cell`, with all fields and with what is deleted."""
    return look_up_in_cell(context, instance_uuids, _IN_DETAIL)


def _read(
    conn: sa.Connection,
    query: sa.Select,
    instance_uuids: Iterable[str],
    cell_uuid: str | None,
) -> dict[str, Server]:
    servers = {}
    migrations: dict[str, list[Migration]] = {}
    for chunk in engine.chunks(instance_uuids):
        result = conn.execute(query, {'uuids': chunk})
        names = list(result.keys())
        of_migration = [name for name in names if name.startswith('m_')]
        for row in result:
            fields = dict(zip(names, row))
            its = {name[2:]: fields.pop(name) for name in of_migration}
            servers[fields['uuid']] = fields
            # Very old migrations have neither a UUID nor a type.
            if its['uuid'] or its.get('id'):
                its['kind'] = its['kind'] or 'migration'
                migration = Migration(**its)
                migrations.setdefault(fields['uuid'], []).append(migration)
    for some in migrations.values():
        # Such a move copies them all, in another order. Otherwise IDs are
        # the better guide, since the controllers' clocks may differ.
        if any(each.is_cross_cell for each in some):
            some.sort(key=lambda m: m.created_at or datetime.datetime.min)
    return {
        uuid: Server(
            tracked=True,
            cell_uuid=cell_uuid,
            migrations=tuple(migrations.get(uuid, ())),
            **fields,
        )
        for uuid, fields in servers.items()
    }
