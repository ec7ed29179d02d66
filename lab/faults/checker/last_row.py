"""What no recovery can end safely, since a host may have touched the guest."""

from __future__ import annotations

from lab.faults.checker import finding
from lab.faults.checker.finding import Finding
from lab.faults.snapshot import Server
from lab.faults.snapshot import Snapshot

RESIZE = 'resize from resize_migrating on'
LIVE = 'live migration from queued on'
FAILED_LIVE = 'failed live migration'
EVACUATION = 'evacuation from pre-migrating on'
OPEN_HANDLER = 'open handler'

_COLD = ('resize', 'migration')
_RESIZING = ('resize_migrating', 'resize_migrated', 'resize_finish')
_LATE_RESIZE_HANDLERS = {
    'compute_finish_resize',
    'compute_confirm_resize',
    'compute_revert_resize',
}


def case_of(found: Finding, snapshot: Snapshot) -> str | None:
    """Name the class of case that a finding belongs to, if it has one."""
    server = snapshot.by_uuid.get(found.subject or '')
    if server is None or found.rule not in finding.INTERRUPTED:
        return None
    events = [e for e in snapshot.events if e.server == server.uuid]
    begun = {event.name for event in events}
    if _was_put_back(server, snapshot):
        return None
    if server.uuid in snapshot.busy:
        if case := _open_move(server, snapshot, begun):
            return case
    elif 'compute_live_migration' in begun and any(
        move.status in ('error', 'failed')
        for move in snapshot.moves_of(server.uuid)[-1:]
    ):
        return FAILED_LIVE
    if any(e.name.startswith('compute_') and not e.finished for e in events):
        return OPEN_HANDLER
    return None


def _was_put_back(server: Server, snapshot: Snapshot) -> bool:
    """A source host that restarts undoes a resize, but leaves it open."""
    return (
        server.task_state is None
        and server.vm_state in ('active', 'stopped')
        and any(
            move.kind in _COLD
            and (move.status, move.source) == ('migrating', server.host)
            for move in snapshot.moves_of(server.uuid)
        )
    )


def _open_move(
    server: Server, snapshot: Snapshot, begun: set[str]
) -> str | None:
    if server.task_state in _RESIZING or begun & _LATE_RESIZE_HANDLERS:
        return RESIZE
    for move in snapshot.moves_of(server.uuid):
        if move.kind in _COLD:
            if move.status in ('migrating', 'post-migrating'):
                return RESIZE
        elif move.kind == 'evacuation':
            if move.status == 'pre-migrating':
                return EVACUATION
        elif move.status in ('queued', 'preparing', 'running'):
            return LIVE
    # The migration is closed before the task state is cleared.
    return LIVE if 'compute_live_migration' in begun else None
