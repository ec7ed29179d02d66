"""Finishes what Nova's own handling of a failed move leaves undone."""

from __future__ import annotations

import contextlib
from typing import Any

from nova import objects
from nova.conductor import manager

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.claims import release
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.conductor import faults
from nova_saferaces.conductor import give_up
from nova_saferaces.db import claim_journal
from nova_saferaces.db import schema

_ACTIONS = ('evacuate', 'live-migration', 'migrate', 'resize', 'unshelve')


class Move:
    """One move in this conductor. Make it before Nova's first step."""

    def __init__(
        self,
        tasks: manager.ComputeTaskManager,
        context: Any,
        instance: Any,
        method: str,
        task_state: str,
    ) -> None:
        self._tasks = tasks
        self._context = context
        self._instance = instance
        self._method = method
        self._task_state = task_state
        self._is_evacuation = task_state == 'rebuilding'
        self._is_unshelve = task_state == 'unshelving'
        self._source = instance.host
        self._kept: list[str] | None = None
        self._is_noted = False
        #: Those that may have reached a compute host.
        self.messages: list[str] = []
        self.error: Exception | None = None

    def note_holdings(self) -> None:
        """Other moves give them to a migration, which keeps them apart."""
        if not conf.is_on('release_claims'):
            return
        context, uuid = self._context, self._instance.uuid
        with contextlib.suppress(errors.PlacementUnavailable):
            if self._is_evacuation or not self._source:
                held = allocations.read(context, uuid).amounts
                if held and not self._source and _is_still_owed(uuid):
                    allocations.delete(context, uuid)
                    held = {}
                self._kept = sorted(held)

    def undo(self) -> None:
        """Safe to repeat, also after another move has begun."""
        if not self._context.cell_uuid:
            self._target_cell(self._context, self._instance)
        server = release.look_up_in_cell(self._context, self._instance.uuid)
        if server.deleted or server.host != self._source:
            return
        if not self._is_latest():
            return  # What the server holds may be a later move's.
        if self.error and not self.messages and self._fail_migration(server):
            try:
                if self._is_evacuation:
                    self._free()  # Before it can be evacuated again.
            finally:
                self._end_task(server, self.error)
        self._free()

    @manager.targets_cell
    def _target_cell(self, context: Any, instance: Any) -> None:
        """Nova's own try at this may be what failed."""

    def _is_latest(self) -> bool:
        actions = objects.InstanceActionList.get_by_instance_uuid(
            self._context, self._instance.uuid
        )
        ours: str = self._context.request_id
        moves = (
            each.request_id for each in actions if each.action in _ACTIONS
        )
        return next(moves, ours) == ours

    def _fail_migration(self, server: servers.Server) -> bool:
        """False if a host has begun it, on another copy of the message.

        An evacuation left `accepted` has its source destroy the guest.
        """
        move = server.move
        if self._is_unshelve or not move or not move.is_open:
            return True
        is_resize = move.kind in ('migration', 'resize')
        if move.status != ('pre-migrating' if is_resize else 'accepted'):
            return False
        migration = objects.Migration.get_by_uuid(self._context, move.uuid)
        migration.status = 'error'
        migration.save()
        return True

    def _end_task(self, server: servers.Server, error: Exception) -> None:
        if server.task_state != self._task_state:
            return
        updates = {
            # As Nova ends an evacuation that finds no host.
            'vm_state': 'error' if self._is_evacuation else server.vm_state,
            'task_state': None,
        }
        fault = (
            self._context,
            server.uuid,
            self._method,
            updates,
            error,
            None,
        )
        faults.while_handling(
            error, self._tasks._set_vm_state_and_notify, *fault
        )

    def _free(self) -> None:
        if not conf.is_on('release_claims'):
            return
        context, uuid = self._context, self._instance.uuid
        server = release.look_up_in_cell(context, uuid)
        move = server.move
        has_failed = move and move.has_failed and move.source == server.host
        if server.host != self._source or (server.host and not has_failed):
            return
        if not (self._is_evacuation or self._is_unshelve):
            facts = requests.facts_of(server, is_move=True, hand_back=True)
            self._note_for_sweep(facts)
            release.hand_back_source(context, uuid, facts)
        elif self._kept is not None and not self.messages:
            facts = requests.facts_of(server, is_move=True, kept=self._kept)
            self._note_for_sweep(facts)
            # Only its task state tells one unshelve from the next.
            release.free_destination(
                context, uuid, facts, must_be_idle=self._is_unshelve
            )

    def _note_for_sweep(self, facts: claim_journal.Facts) -> None:
        if not self._is_noted:
            self._is_noted = True
            give_up.note_for_sweep({self._instance.uuid: facts})


def _is_still_owed(instance_uuid: str) -> bool:
    """Whether all that a shelved server holds is a failed unshelve's."""
    if not schema.is_available():
        return False
    return any(
        entry.state == claim_journal.ABANDONED
        and not (entry.facts.source or entry.facts.kept)
        for entry in claim_journal.of_servers([instance_uuid])[-1:]
    )
