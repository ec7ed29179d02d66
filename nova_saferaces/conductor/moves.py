"""A move that fails in the conductor leaves its server as it was."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
import dataclasses

from nova import objects
from nova.conductor import manager
from nova.context import RequestContext

from nova_saferaces import errors
from nova_saferaces.claims import release
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.conductor import failures
from nova_saferaces.conductor import operation
from nova_saferaces.db import claim_journal
from nova_saferaces.db import cleanups
from nova_saferaces.db import schema
from nova_saferaces.recovery import fence

_ACTIONS = (
    'evacuate',
    'live-migration',
    'migrate',
    'rebuild',
    'resize',
    'unshelve',
)

# Nova's name for a move in notifications, by the task state of the server.
_METHODS = {
    'migrating': 'migrate_server',
    'rebuilding': 'rebuild_server',
    'resize_prep': 'migrate_server',
    'unshelving': 'unshelve',
}


@dataclasses.dataclass
class Move(operation.Operation):
    """One resize, migration, evacuation or unshelve."""

    tasks: operation.TaskManager
    context: RequestContext
    instance: objects.Instance
    #: The one that the API set for this kind of move.
    task_state: str
    #: The providers that the server held before, if they were read.
    _kept: list[str] | None = None
    _is_recorded: bool = False
    _error: Exception | None = None

    def __post_init__(self) -> None:
        self._is_evacuation = self.task_state == 'rebuilding'
        self._is_unshelve = self.task_state == 'unshelving'
        self._source = self.instance.host

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """Nova's own code runs in the block."""
        uuid, releaser = self.instance.uuid, self.tasks.releaser
        try:
            if releaser.is_on:
                self._read_allocations()
            with operation.running.set(self):
                yield
        except Exception as error:
            self._error = error
            raise
        finally:
            # Nova does not raise when it finds no host for an unshelve.
            if self._error or not self.may_have_reached_host:
                cleanups.run(f'undo the move of {uuid}', self._undo)
            releaser.free_if_deleted(self.context, uuid)

    def check_not_ended(self) -> None:
        context, uuid = self.context, self.instance.uuid
        if not context.cell_uuid:
            self._target_cell(context, self.instance)
        # Nova's first step in the other moves is an event, which checks.
        if self._is_unshelve and fence.refuses(context, uuid, 'the unshelve'):
            raise fence.refusal(context)
        # Recovery cannot fence a request that the API has yet to record.
        server = servers.look_up_one_in_cell(context, uuid)
        if server.tracked and not server.task_state:
            raise fence.refusal(context)

    def _read_allocations(self) -> None:
        """An evacuation or unshelve adds its claim to the server's own.

        The other moves keep the two apart, by giving one to the migration.
        """
        context, uuid = self.context, self.instance.uuid
        with contextlib.suppress(errors.PlacementUnavailable):
            if self._is_evacuation or not self._source:
                held = allocations.read(context, uuid).amounts
                if held and not self._source and _holds_abandoned_claim(uuid):
                    allocations.delete(context, uuid)
                    held = {}
                self._kept = sorted(held)

    def _undo(self) -> None:
        """Safe to repeat, also after another move has begun."""
        if not self.context.cell_uuid:
            self._target_cell(self.context, self.instance)
        server = servers.look_up_one_in_cell(self.context, self.instance.uuid)
        if server.deleted or server.host != self._source:
            return
        if not self._is_latest():
            return  # What the server holds may be a later move's.
        error = None if self.may_have_reached_host else self._error
        if error and self._fail_migration(server):
            try:
                if self._is_evacuation:
                    self._free()  # Before it can be evacuated again.
            finally:
                self._end_task(server, error)
        self._free()

    @manager.targets_cell
    def _target_cell(
        self, context: RequestContext, instance: objects.Instance
    ) -> None:
        """The decorator does the work. Nova's own call may have failed."""

    def _is_latest(self) -> bool:
        actions = objects.InstanceActionList.get_by_instance_uuid(
            self.context, self.instance.uuid
        )
        ours: str = self.context.request_id
        moves = (
            each.request_id for each in actions if each.action in _ACTIONS
        )
        return next(moves, ours) == ours

    def _fail_migration(self, server: servers.Server) -> bool:
        """False if a host has begun it, on another copy of the message.

        An evacuation left `accepted` has its source destroy the guest.
        """
        move = server.migration
        if self._is_unshelve or not move or not move.is_open:
            return True
        is_resize = move.kind in ('migration', 'resize')
        if move.status != ('pre-migrating' if is_resize else 'accepted'):
            return False
        migration = objects.Migration.get_by_uuid(self.context, move.uuid)
        migration.status = 'error'
        migration.save()
        return True

    def _end_task(self, server: servers.Server, error: Exception) -> None:
        if server.task_state != self.task_state:
            return
        updates = {
            # As Nova ends an evacuation that finds no host.
            'vm_state': 'error' if self._is_evacuation else server.vm_state,
            'task_state': None,
        }
        method = _METHODS[self.task_state]
        args = (self.context, server.uuid, method, updates, error, None)
        record = self.tasks._set_vm_state_and_notify
        failures.while_handling(error, record, *args)

    def _free(self) -> None:
        if not self.tasks.releaser.is_on:
            return
        context, uuid = self.context, self.instance.uuid
        server = servers.look_up_one_in_cell(context, uuid)
        move = server.migration
        has_failed = move and move.has_failed and move.source == server.host
        if server.host != self._source or (server.host and not has_failed):
            return
        if not (self._is_evacuation or self._is_unshelve):
            facts = requests.facts_of(server, is_move=True, hand_back=True)
            self._record_for_sweep(facts)
            release.hand_back_source(context, uuid, facts)
        elif self._kept is not None and not self.may_have_reached_host:
            facts = requests.facts_of(server, is_move=True, kept=self._kept)
            self._record_for_sweep(facts)
            # Only its task state tells one unshelve from the next.
            release.free_destination(
                context, uuid, facts, must_be_idle=self._is_unshelve
            )

    def _record_for_sweep(self, facts: claim_journal.Facts) -> None:
        if not self._is_recorded:
            self._is_recorded = True
            failures.record_for_sweep({self.instance.uuid: facts})


def _holds_abandoned_claim(instance_uuid: str) -> bool:
    """Whether all that a shelved server holds is a failed unshelve's."""
    if not schema.is_available():
        return False
    return any(
        entry.state == claim_journal.ABANDONED
        and not (entry.facts.source or entry.facts.kept)
        for entry in claim_journal.of_servers([instance_uuid])[-1:]
    )
