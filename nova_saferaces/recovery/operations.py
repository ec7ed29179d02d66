"""The operations that are under way or were cut short, as the cells show."""

from __future__ import annotations

from collections.abc import Collection, Sequence
import dataclasses
import datetime
import itertools
import json

from nova.context import RequestContext
from nova.db.main import models
from oslo_utils import timeutils
import sqlalchemy as sa

from nova_saferaces.cloud import actions
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers
from nova_saferaces.cloud.actions import ACTIONS
from nova_saferaces.cloud.actions import Action
from nova_saferaces.cloud.actions import Event
from nova_saferaces.cloud.records import Record
from nova_saferaces.cloud.records import Records
from nova_saferaces.cloud.servers import BUILD_REQUESTS
from nova_saferaces.cloud.servers import INSTANCES
from nova_saferaces.cloud.servers import MIGRATIONS
from nova_saferaces.db import engine
from nova_saferaces.recovery import fence

#: Each kind of operation, and the names of its action in Nova's log.
ACTION_NAMES = {
    'boot': ('create',),
    'delete': ('delete',),
    'soft delete': ('delete',),
    'resize': ('resize', 'migrate'),
    'confirm': ('confirmResize',),
    'revert': ('revertResize',),
    'live migration': ('live-migration',),
    'evacuation': ('evacuate',),
    'rebuild': ('rebuild',),
    'shelve': ('shelve',),
    'offload': ('shelveOffload',),
    'unshelve': ('unshelve',),
}
_ALL_NAMES = {'restore', *itertools.chain(*ACTION_NAMES.values())}
# By the start of the task state. The first that matches counts.
_KIND_OF_TASK = {
    'deleting': 'delete',
    'soft-deleting': 'soft delete',
    'resize_reverting': 'revert',
    'resize': 'resize',
    'migrating': 'live migration',
    'rebuild': 'rebuild',
    'shelving_offloading': 'offload',
    'shelving': 'shelve',
    'unshelving': 'unshelve',
}
_KIND_OF_MIGRATION = {
    'confirming': 'confirm',
    'reverting': 'revert',
    'evacuation': 'evacuation',
    'live-migration': 'live migration',
}
MOVES = ('resize', 'live migration', 'evacuation')
#: These ask a scheduler for a host.
CLAIMING = (*MOVES, 'boot', 'unshelve')
FINDING_KINDS = ('stuck-in-scheduling', 'stuck-operation')
#: How far back `lately_failed` looks.
LATELY = datetime.timedelta(hours=1)
_HAS_FAULT = sa.exists().where(
    models.InstanceFault.__table__.c.instance_uuid == INSTANCES.c.uuid
)


@dataclasses.dataclass(frozen=True)
class Operation:
    kind: str
    record: Record
    #: The server's whole action log.
    log: tuple[Action, ...] = ()

    @property
    def uuid(self) -> str:
        return self.record.uuid

    @property
    def cell(self) -> str:
        return self.record.cell or cells.CELL0

    @property
    def idle_for(self) -> float:
        """Seconds since Nova last wrote anything about it."""
        at = self.record.changed_at
        return (timeutils.utcnow() - at).total_seconds() if at else 0

    @property
    def progress(self) -> object:
        """Changes when it takes a step. A repeated delete is none."""
        server = self.record.live
        if not server:
            return self.record
        return dataclasses.replace(server, changed_at=None), self.log

    @property
    def finding_kind(self) -> str:
        server = self.record.live
        return FINDING_KINDS[
            self.kind != 'boot' or bool(server and server.host)
        ]

    @property
    def move(self) -> servers.Migration | None:
        server = self.record.live
        return next(iter(server.open_migrations if server else ()), None)

    @property
    def actions(self) -> Sequence[Action]:
        """Its requests. None, if the API died before it recorded one."""
        server, names = self.record.live, ACTION_NAMES[self.kind]
        named = [each for each in self.log if each.name in names]
        if self.kind == 'boot':
            return named
        if server and self.move and self.kind in MOVES:
            return named[-len(server.open_migrations) :]
        if not named or named[-1] != _newest(self.log):
            return []
        move = server and server.migration
        has_succeeded = move and move.status in servers.SUCCEEDED
        if self.kind in MOVES and has_succeeded and _handlers(named[-1:]):
            return []  # That is the action of the move before.
        return named[-1:]

    @property
    def handlers(self) -> list[Event]:
        """What compute hosts have begun of it."""
        if self.kind != 'offload':
            return _handlers(self.actions)
        # A shelve may offload, and so may a host, under any later action.
        newest = _newest(self.log)
        since = self.log[self.log.index(newest) :] if newest else self.log
        return [h for h in _handlers(since) if 'shelve' in h.name]

    @property
    def open_handlers(self) -> list[Event]:
        return [each for each in self.handlers if not each.result]

    @property
    def times_ended(self) -> int:
        """How many of the newest requests, all of this kind, were fenced."""
        names = ACTION_NAMES[self.kind]
        tries = itertools.takewhile(lambda a: a.name in names, self.log[::-1])
        return sum(map(fence.is_on, tries))


def find(every: cells.AllCells) -> list[Operation]:
    """All there are, in the cells that answer."""
    task, state = INSTANCES.c.task_state, INSTANCES.c.vm_state
    waits_for_user = sa.exists().where(
        MIGRATIONS.c.instance_uuid == INSTANCES.c.uuid,
        MIGRATIONS.c.status == 'finished',
    )
    busy = sa.select(INSTANCES.c.uuid).where(
        INSTANCES.c.deleted == 0,
        sa.or_(
            task.is_not(None),
            state.in_(('building', 'deleted')),
            sa.and_(state == 'resized', ~waits_for_user),
            sa.and_(
                state == 'shelved_offloaded', INSTANCES.c.host.is_not(None)
            ),
        ),
    )
    moving = sa.select(MIGRATIONS.c.instance_uuid).where(
        MIGRATIONS.c.deleted == 0,
        MIGRATIONS.c.status.not_in(('finished', *servers.OVER)),
    )
    rows = engine.rows(sa.select(BUILD_REQUESTS.c.instance_uuid))
    rows += every.rows(busy) + every.rows(moving)
    return read(every, {uuid for (uuid,) in rows}) + _dropped_builds(every)


def read(every: cells.AllCells, uuids: Collection[str]) -> list[Operation]:
    """Those of these servers' operations that are not over."""
    records = Records(every).read(uuids, with_archives=False).values()
    busy = [r for r in records if r.is_complete and _is_unfinished(r)]
    _date_by_batch([r for r in busy if r.has_build_request and not r.cell])
    logs = logs_of(every, busy)
    return [
        Operation(kind, record, logs.get(record.uuid, ()))
        for record in busy
        if record.cell not in every.down
        and (kind := _kind(record, logs.get(record.uuid, ())))
    ]


def lately_failed(every: cells.AllCells) -> dict[str, datetime.datetime]:
    """Servers that may hold the wrong allocations, and when they changed.

    A host does not report that it failed to free an allocation, so this also
    has those that moved, were offloaded, or failed to build on a host.
    """
    since = timeutils.utcnow() - LATELY
    has_failed = sa.exists().where(
        ACTIONS.c.instance_uuid == INSTANCES.c.uuid,
        ACTIONS.c.updated_at > since,
        ACTIONS.c.message == 'Error',
        ACTIONS.c.action.in_(sorted(_ALL_NAMES)),
    )
    state = INSTANCES.c.vm_state
    has_left_its_host = sa.and_(
        INSTANCES.c.deleted == 0,
        INSTANCES.c.host.is_(None),
        # A build with no fault was dropped, and must be fenced first.
        (state == 'shelved_offloaded') | ((state == 'error') & _HAS_FAULT),
    )
    failed = sa.select(INSTANCES.c.uuid, INSTANCES.c.updated_at).where(
        INSTANCES.c.updated_at > since, has_left_its_host | has_failed
    )
    moved = sa.select(MIGRATIONS.c.instance_uuid, MIGRATIONS.c.updated_at)
    moved = moved.where(MIGRATIONS.c.updated_at > since)
    rows = every.rows(failed) + every.rows(moved)
    return dict(sorted(map(tuple, rows), key=lambda row: row[1]))


def logs_of(
    every: cells.AllCells, records: Collection[Record]
) -> dict[str, tuple[Action, ...]]:
    def work(context: RequestContext) -> dict[str, tuple[Action, ...]]:
        uuids = [r.uuid for r in records if r.cell == context.cell_uuid]
        return cells.in_cell(context, lambda conn: actions.read(conn, uuids))

    answers = every.ask(work, {r.cell for r in records if r.cell})
    return {u: log for found in answers.values() for u, log in found.items()}


def is_unsettled(server: servers.Server, log: Sequence[Action]) -> bool:
    """Whether a server that looks idle may use more than Nova has recorded.

    An operator may have reset its state while a host works on it, or its guest
    may have left in a live migration that then failed.
    """
    newest = _newest(log)
    if newest and not fence.is_on(newest):
        if any(not each.result for each in _handlers([newest])):
            return True
    failed = itertools.takewhile(
        lambda m: m.has_failed, server.migrations[::-1]
    )
    count = sum(each.kind == 'live-migration' for each in failed)
    tries = [each for each in log if each.name == 'live-migration'][::-1]
    begun = (each.name for each in _handlers(tries[:count]))
    return 'compute_pre_live_migration' in begun


def _dropped_builds(every: cells.AllCells) -> list[Operation]:
    """A host that restarts sets the builds that have claimed it to ERROR.

    It records no fault and frees nothing, and their messages may yet come.
    """
    query = sa.select(INSTANCES.c.uuid).where(
        INSTANCES.c.updated_at > timeutils.utcnow() - LATELY,
        INSTANCES.c.deleted == 0,
        INSTANCES.c.vm_state == 'error',
        INSTANCES.c.host.is_(None),
        INSTANCES.c.launched_at.is_(None),
        ~_HAS_FAULT,
    )
    uuids = [uuid for (uuid,) in every.rows(query)]
    records = [
        record
        for record in Records(every).read(uuids, with_archives=False).values()
        if record.live and record.live.vm_state == 'error'
        if not (record.is_busy or record.live.host or record.live.is_buried)
    ]
    logs = logs_of(every, records)
    found = [
        Operation('boot', r, logs[r.uuid]) for r in records if r.uuid in logs
    ]
    return [op for op in found if not op.open_handlers]


def _is_unfinished(record: Record) -> bool:
    server = record.live
    # An offload ends by clearing the host, after the task state.
    is_offloading = server and server.vm_state == 'shelved_offloaded'
    return record.is_busy or bool(server and is_offloading and server.host)


def _kind(record: Record, log: Sequence[Action]) -> str | None:
    server = record.live
    if not server or record.has_build_request:
        return 'boot'
    task, state = server.task_state or '', server.vm_state
    if state == 'deleted':
        return 'delete'
    if state == 'building' and 'deleting' not in task:
        return 'boot'
    move = next(iter(server.open_migrations), None)
    action = _newest(log)
    newest = action and action.name
    if task.startswith('rebuild') and (
        newest == 'evacuate' or (move and move.kind == 'evacuation')
    ):
        return 'evacuation'
    if task in ('spawning', 'powering-on') and 'shelved' in str(state):
        return 'unshelve'
    if task:
        kinds = (k for t, k in _KIND_OF_TASK.items() if task.startswith(t))
        return next(kinds, None)
    if state == 'resized' and move and move.status == 'finished':
        return None
    if move:
        by_type = _KIND_OF_MIGRATION.get(move.kind, 'resize')
        return _KIND_OF_MIGRATION.get(move.status, by_type)
    if state == 'shelved_offloaded':
        has_begun = action and _handlers([action])
        return 'unshelve' if newest == 'unshelve' and has_begun else 'offload'
    return 'confirm' if state == 'resized' else 'resize'


def _newest(log: Sequence[Action]) -> Action | None:
    return next((a for a in reversed(log) if a.name in _ALL_NAMES), None)


def _handlers(some: Sequence[Action]) -> list[Event]:
    """The checks before a live migration change nothing, so do not count."""
    return [
        event
        for action in some
        for event in action.events
        if event.name.startswith('compute_') and 'check_can' not in event.name
    ]


def _date_by_batch(waiting: Sequence[Record]) -> None:
    """The API sends a multi-create only once it has written all of it."""
    query = sa.select(
        BUILD_REQUESTS.c.instance_uuid, BUILD_REQUESTS.c.instance
    )
    query = query.where(BUILD_REQUESTS.c.instance_uuid.in_(engine.many('ids')))
    batches: dict[str, list[Record]] = {}
    for chunk in engine.chunks(waiting):
        by_uuid = {record.uuid: record for record in chunk}
        for uuid, text in engine.rows(query, ids=list(by_uuid)):
            fields = json.loads(text or '{}').get('nova_object.data', {})
            batch = fields.get('reservation_id') or uuid
            batches.setdefault(batch, []).append(by_uuid[uuid])
    for records in batches.values():
        newest = max(filter(None, (r.changed_at for r in records)))
        for record in records:
            record.touch(newest)
