"""What to do about an operation, should it be dead. Reads nothing."""

from __future__ import annotations

import enum
from typing import NamedTuple

from nova_saferaces.cloud.records import UNSETTLED
from nova_saferaces.cloud.servers import Server
from nova_saferaces.recovery import fence
from nova_saferaces.recovery.operations import Operation

# A message that is lost this often in a row is not sent again.
_MOST_RESENDS = 3


class Step(enum.Enum):
    """The values are for the log."""

    BURY = 'Buried'
    FAIL = 'Failed'
    ROLL_BACK = 'Rolled back'
    RESEND = 'Resent'
    #: Only Nova's records of it were left to write.
    FINISH = 'Finished'


class Plan(NamedTuple):
    #: None if no step is safe.
    step: Step | None
    #: If set, only a person may take the step, and this tells them how.
    advice: str = ''
    #: Whether a host may be at work on it with nothing to show for hours.
    may_be_slow: bool = False


def of(op: Operation, are_handlers_dead: bool = False) -> Plan:
    record, server = op.record, op.record.live
    if op.kind == 'boot' and not server:
        return Plan(Step.BURY)
    if op.kind == 'boot' and server:
        is_built = server.host and server.vm_state != 'building'
        if record.has_mapping and server.host and not record.cell:
            advice = (
                f'Its row in instance_mappings has no cell; set cell_id to '
                f'that of cell {server.cell_uuid}'
            )
            return Plan(None, advice)
        if not record.has_mapping:
            advice = (
                f'It has no cell; run "nova-manage cell_v2 map_instances '
                f'--cell_uuid {server.cell_uuid}"'
            )
            return Plan(None, advice)
        if is_built or server.vm_state not in ('building', 'error'):
            return Plan(Step.FINISH)  # Its build request was left behind.
        if server.is_buried or not record.cell:
            return Plan(Step.BURY)
    if not server or record.has_twin:
        advice = (
            'It has a record in two cells. Unless a cross-cell resize is '
            'under way, remove the one that it left behind'
        )
        return Plan(None, advice, may_be_slow=True)
    if _was_put_back(op, server):
        return Plan(Step.ROLL_BACK)
    if op.kind == 'offload' and server.vm_state == 'shelved_offloaded':
        return Plan(Step.FINISH)  # A live handler would write the same.
    plan = _BY_KIND[op.kind](op, server)
    if not op.open_handlers or are_handlers_dead:
        return plan
    name, host, _ = op.open_handlers[-1]
    if not server.task_state and server.vm_state not in UNSETTLED:
        # A restart of the host, or an operator, has cleared the task state.
        advice = f'Make sure that {host} is no longer at work on {name}. '
        return Plan(plan.step, advice + (plan.advice or _then(op)), True)
    advice = (
        f'{host} has begun {name}. If its log shows no work on it, stop '
        f'nova-compute there, and until you start it again mark it with '
        f'"openstack compute service set --down {host} nova-compute". '
    )
    return Plan(None, advice + _then(op), may_be_slow=True)


def give_up_command(op: Operation) -> str:
    """With its kind, so that other findings keep their grace period."""
    return (
        f'nova-saferaces repair --apply --grace 0 --kind {op.finding_kind} '
        f'--give-up {op.uuid}'
    )


def _then(op: Operation) -> str:
    return f'Then run "{give_up_command(op)}"'


def _for_a_person(op: Operation, step: Step, first: str) -> Plan:
    return Plan(step, f'{first}. {_then(op)}')


def _was_put_back(op: Operation, server: Server) -> bool:
    """Whether a resize lost its task state before the server left its source.

    A source host that restarts does that. A handler that is still running
    fails at its next step, which expects the task state.
    """
    move = op.move
    return bool(
        op.kind == 'resize'
        and move
        and move.status in ('pre-migrating', 'migrating', 'post-migrating')
        and move.source == server.host
        and not server.task_state
        # Until then, a resize on one host has not changed the flavor.
        and (
            move.status != 'post-migrating' or move.destination != move.source
        )
    )


def _boot(op: Operation, server: Server) -> Plan:
    is_deleted = op.record.delete_was_asked and not server.host
    return Plan(Step.BURY if is_deleted else Step.FAIL)


def _delete(op: Operation, server: Server) -> Plan:
    # The API confirms a resize first, and really deletes what has no host.
    can_resend = server.vm_state != 'resized' and (
        server.host or op.kind == 'delete'
    )
    is_tired = op.times_ended >= _MOST_RESENDS
    return Plan(Step.RESEND if can_resend and not is_tired else Step.ROLL_BACK)


def _resend_once(op: Operation) -> Plan:
    """For a step that must not run twice, so its first message is fenced."""
    can_fence = op.actions and not fence.is_on(op.actions[-1])
    can_resend = can_fence and op.times_ended < _MOST_RESENDS
    return Plan(Step.RESEND if can_resend else Step.ROLL_BACK)


def _resize(op: Operation, server: Server) -> Plan:
    if server.task_state == 'resize_prep':
        return Plan(Step.ROLL_BACK)
    return _half_moved(op)


def _confirm_or_revert(op: Operation, server: Server) -> Plan:
    if op.move and server.vm_state == 'resized' and not op.handlers:
        return _resend_once(op)
    return _half_moved(op)


def _half_moved(op: Operation) -> Plan:
    first = (
        'The guest or its disks may be on either host, so check both. The '
        'server will be in ERROR, to be hard rebooted or deleted'
    )
    return _for_a_person(op, Step.FAIL, first)


def _live_migration(op: Operation, server: Server) -> Plan:
    move = op.move
    has_begun = any(
        each.name != 'compute_live_migration' or each.result != 'Error'
        for each in op.handlers
    )
    if not has_begun and (not move or move.status == 'accepted'):
        return Plan(Step.ROLL_BACK)
    if not move:
        advice = (
            f'Its live migration has failed. If the guest runs on '
            f'{server.host}, run "openstack server set --state active '
            f'{op.uuid}"; otherwise set it to error'
        )
        return Plan(None, advice)
    abort = f'Try "openstack server migration abort {op.uuid} {move.id}"'
    if move.status == 'queued' and len(op.handlers) <= 1:
        return _for_a_person(op, Step.ROLL_BACK, abort)
    if server.task_state:
        advice = (
            f'If it is not copying: {abort}, or else restart nova-compute on '
            f'{move.source}. Then audit again'
        )
        return Plan(None, advice, may_be_slow=True)
    if server.host and server.host == move.destination:
        first = f'Check that the guest runs on {server.host} alone'
        return _for_a_person(op, Step.FINISH, first)
    if server.host != move.source:  # It has been shelved since.
        first = f'Check that {move.destination} has no guest of it'
        return _for_a_person(op, Step.ROLL_BACK, first)
    return _half_moved(op)


def _evacuation(op: Operation, server: Server) -> Plan:
    move = op.move
    is_untouched = server.task_state in (None, 'rebuilding')
    if is_untouched and (not move or move.status == 'accepted'):
        return Plan(Step.ROLL_BACK)
    if not move:
        return _half_moved(op)
    if server.host != move.source or (
        move.has_spawned and not server.task_state
    ):
        first = f'Check that the guest runs on {move.destination}'
        return _for_a_person(op, Step.FINISH, first)
    # Were the migration closed, the source would keep its guest as well.
    advice = (
        f'{move.destination} may have started the guest. Stop any that it '
        f'has, and evacuate the server again before {move.source} comes back'
    )
    return Plan(None, advice)


def _rebuild(op: Operation, server: Server) -> Plan:
    if not op.actions:
        return Plan(Step.FAIL)  # Or an evacuation. Neither was sent.
    first = 'The server will be in ERROR, to be rebuilt or deleted'
    return _for_a_person(op, Step.FAIL, first)


def _shelve(op: Operation, server: Server) -> Plan:
    return Plan(Step.ROLL_BACK)


def _offload(op: Operation, server: Server) -> Plan:
    return Plan(Step.ROLL_BACK) if op.handlers else _resend_once(op)


def _unshelve(op: Operation, server: Server) -> Plan:
    # A host that has taken the server may have started its guest.
    was_taken = op.handlers and server.host and server.vm_state != 'shelved'
    return Plan(Step.FAIL if was_taken else Step.ROLL_BACK)


_BY_KIND = {
    'boot': _boot,
    'delete': _delete,
    'soft delete': _delete,
    'resize': _resize,
    'confirm': _confirm_or_revert,
    'revert': _confirm_or_revert,
    'live migration': _live_migration,
    'evacuation': _evacuation,
    'rebuild': _rebuild,
    'shelve': _shelve,
    'offload': _offload,
    'unshelve': _unshelve,
}
