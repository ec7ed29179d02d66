"""Takes a plan's step. Each is safe to repeat, and to die in.

The fence and the change to Nova's records are one transaction. The server's
allocations are mended afterwards, by the caller.
"""

from __future__ import annotations

from collections.abc import Callable
import contextlib
import dataclasses
from typing import Any

from nova import context as nova_context
from nova.db.main import models
from oslo_config import cfg
from oslo_log import log as logging
from oslo_utils import timeutils
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import rows
from nova_saferaces.cloud.actions import ACTIONS
from nova_saferaces.cloud.servers import BUILD_REQUESTS
from nova_saferaces.cloud.servers import INSTANCES
from nova_saferaces.cloud.servers import MAPPINGS
from nova_saferaces.cloud.servers import MIGRATIONS
from nova_saferaces.cloud.servers import Migration
from nova_saferaces.cloud.servers import Server
from nova_saferaces.db import decisions
from nova_saferaces.db import engine
from nova_saferaces.recovery import aftercare
from nova_saferaces.recovery import burial
from nova_saferaces.recovery import fence
from nova_saferaces.recovery import operations
from nova_saferaces.recovery.operations import Operation
from nova_saferaces.recovery.plans import Step

LOG = logging.getLogger(__name__)

_FAULTS = models.InstanceFault.__table__
_UNTOUCHED = {'evacuation': 'accepted', 'live-migration': 'accepted'}
_WHAT_NEXT = {
    Step.FAIL: 'It could not be completed.',
    Step.ROLL_BACK: 'It was undone, and can be tried again.',
    Step.RESEND: 'It was started again, under a new request ID.',
    Step.FINISH: 'It was completed afterwards.',
}


def _unrecorded(change: str, **fields: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


@dataclasses.dataclass
class Ending:
    every: cells.AllCells
    op: Operation
    #: What the user is told first. It takes the kind of operation.
    cause: str = 'The {} was interrupted by the failure of a service.'
    #: Gives a block in which to make a change that it has noted for an undo.
    journal: Callable[..., contextlib.AbstractContextManager[None]] = (
        _unrecorded
    )

    def take(self, step: Step) -> None:
        """Raises ConcurrentChange if the operation has moved on."""
        op = self.op
        if step is Step.RESEND and not aftercare.can_resend(self.every, op):
            step = Step.ROLL_BACK
        aftercare.watch_for_late_claim(nova_context.get_admin_context(), op)
        if step is Step.BURY:
            self._bury()
        elif step is Step.FINISH and op.kind == 'boot':
            self._drop_build_request()
        else:
            self._end(step)
        request = op.actions[-1].request_id if op.actions else 'unknown'
        LOG.warning(
            'Recovery: %s the %s of server %s (request %s)',
            *(step.value, op.kind, op.uuid, request),
        )
        metrics.count(metrics.RECOVERY)
        text = f'{step.value} the {op.kind}. {self.cause.format(op.kind)}'
        decisions.tell(decisions.RECOVERY, request, [op.uuid], text)

    def _bury(self) -> None:
        record = self.op.record
        if record.has_build_request and record.has_mapping and not record.cell:
            with self.journal('burial'):
                burial.copy_to_cell0(self.every, record.uuid)
            self._read_again()
            cell0 = {'cell_id': self.every.mappings[cells.CELL0].id}
            key = {'instance_uuid': record.uuid}
            changes = [
                # The fence: a conductor maps a server only if it has no cell.
                rows.change(MAPPINGS, key, {'cell_id': None}, cell0),
                # This fails if its user has deleted it.
                rows.change(BUILD_REQUESTS, key, key, key),
            ]
            try:
                self._write(rows.API, changes)
            except errors.ConcurrentChange:
                burial.remove_unmapped_copy(self.every, record.uuid)
                raise
            self._read_again()
        burial.remove_strays(self.every, self.op.record)
        record = self.op.record
        if record.cell and record.live and not record.delete_was_asked:
            self._end(Step.FAIL)
        else:
            self._drop_build_request()

    def _read_again(self) -> None:
        found = operations.read(self.every, [self.op.uuid])
        if not found or found[0].kind != 'boot':
            raise errors.ConcurrentChange()
        self.op = found[0]

    def _end(self, step: Step) -> None:
        op, server = self.op, self.op.record.live
        if not server:
            raise errors.ConcurrentChange()
        if op.record.has_build_request:
            burial.complete_copy(self.every, op.cell, op.uuid)
        why = f'{self.cause.format(op.kind)} {_WHAT_NEXT[step]}'
        # Whatever is sent again needs a request that is not fenced.
        context = nova_context.get_admin_context()
        nova_context.set_target_cell(context, self.every.mappings[op.cell])

        def record(conn: sa.Connection) -> None:
            fence.put(conn, op.uuid, op.log, op.actions, why)
            if not op.actions:
                unknown = nova_context.get_admin_context().request_id
                action = _add_action(conn, op, unknown, message='Error')
                fence.add_event(conn, action, why)
            if step is Step.RESEND:
                _add_action(conn, op, context.request_id)
            if step in (Step.FAIL, Step.ROLL_BACK):
                fault = {'code': 500, 'message': why, 'host': cfg.CONF.host}
                conn.execute(
                    _FAULTS.insert().values(instance_uuid=op.uuid, **fault)
                )

        self._write(op.cell, self._changes(step, server), record)
        self._drop_build_request()
        aftercare.follow_up(context, op, server, step)

    def _changes(self, step: Step, server: Server) -> list[rows.Values]:
        before: dict[str, Any] = {
            'vm_state': server.vm_state,
            'task_state': server.task_state,
            'host': server.host,
        }
        after = dict(before)
        if step is not Step.RESEND or not server.host:
            after['task_state'] = None
        is_half_deleted = server.vm_state == 'deleted'
        if step is Step.FAIL or (step is Step.ROLL_BACK and is_half_deleted):
            after['vm_state'] = 'error'
        if step is Step.FINISH:
            was, now = aftercare.new_home(self.every, self.op, server)
            before, after = {**before, **was}, {**after, **now}
        key = {'uuid': server.uuid, 'deleted': 0}
        changes = [rows.change(INSTANCES, key, before, after)]
        for move in server.open_migrations:
            if status := _next_status(self.op, move, step):
                old, new = {'status': move.status}, {'status': status}
                changes.append(
                    rows.change(MIGRATIONS, {'id': move.id}, old, new)
                )
        return changes

    def _drop_build_request(self) -> None:
        """Last, since it shows that something is left to do."""
        if not self.op.record.has_build_request:
            return
        key = {'instance_uuid': self.op.uuid}
        query = sa.select(BUILD_REQUESTS).filter_by(**key)
        for row in engine.rows(query):
            change = rows.change(
                BUILD_REQUESTS, key, rows.as_values(row), None
            )
            with contextlib.suppress(errors.ConcurrentChange):
                self._write(rows.API, [change])

    def _write(
        self,
        database: str,
        changes: list[rows.Values],
        also: Callable[[sa.Connection], None] | None = None,
    ) -> None:
        about = {'situation': self.op.record.situation, 'database': database}
        with self.journal('rows', **about, rows=changes):
            rows.write(self.every, database, changes, also)


def _next_status(op: Operation, move: Migration, step: Step) -> str | None:
    """None leaves the migration as it is."""
    if op.kind in ('delete', 'soft delete'):
        return None
    if move != op.move:
        # An older evacuation that got further may have left a guest.
        is_untouched = _UNTOUCHED.get(move.kind) == move.status
        is_fenced = move.kind == getattr(op.move, 'kind', None)
        return 'error' if is_untouched and is_fenced else None
    if step is Step.RESEND:
        return 'reverting' if op.kind == 'revert' else None
    if step is Step.ROLL_BACK and op.kind in ('confirm', 'revert'):
        return 'finished'
    if op.kind in ('boot', 'rebuild', 'shelve', 'offload', 'unshelve'):
        return None
    if step is Step.FINISH:
        return 'done' if op.kind == 'evacuation' else 'completed'
    return 'error'


def _add_action(
    conn: sa.Connection, op: Operation, request_id: str, **more: str
) -> int:
    now = timeutils.utcnow()
    insert = ACTIONS.insert().values(
        instance_uuid=op.uuid,
        action=operations.ACTION_NAMES[op.kind][0],
        request_id=request_id,
        start_time=now,
        updated_at=now,
        **more,
    )
    return int(conn.execute(insert).inserted_primary_key[0])
