"""Ends an operation that the operator names, as recovery would.

The operator's word replaces recovery's wait. It does not replace the fence.
"""

from __future__ import annotations

import functools

from nova import rpc
from oslo_config import cfg

from nova_saferaces import errors
from nova_saferaces.recovery import conductors
from nova_saferaces.recovery import endings
from nova_saferaces.recovery import operations
from nova_saferaces.recovery import overdue
from nova_saferaces.recovery import plans
from nova_saferaces.recovery.hosts import Hosts
from nova_saferaces.recovery.plans import Step
from nova_saferaces.tools.audit import repair_journal
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.findings import Finding

_CAUSE = 'An operator gave up on the {}, which was stuck.'


class Stuck:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self._hosts = Hosts(cloud.context, cloud.cells)
        self._roll_call = conductors.RollCall(cloud.cells)

    def overdue(self) -> set[str]:
        """The servers that are stuck, however long the grace period."""
        found = operations.find(self._cloud.cells)
        return {op.uuid for op in found if overdue.is_overdue(op, self._hosts)}

    def with_next_step(self, finding: Finding) -> Finding:
        """Has a stuck operation's finding say what a person can do."""
        if finding.kind not in operations.FINDING_KINDS:
            return finding
        for op in operations.read(self._cloud.cells, [finding.subject]):
            remedy = plans.of(op).advice or (
                f'Recovery ends it unless a service may still have it, and '
                f"a scheduler's log then says which. To end it now, run "
                f'"{plans.give_up_command(op)}"'
            )
            return finding._replace(remedy=remedy)
        return finding

    def give_up(
        self, finding: Finding, log: repair_journal.Writer | None
    ) -> bool:
        """Raises WriteRefused with the reason. With no `log`, only checks.

        Returns whether its guest is known to have stayed on its host.
        """
        cloud = self._cloud
        found = operations.read(cloud.cells, [finding.subject])
        if not found or found[0].record != finding.basis.record:
            raise errors.ConcurrentChange()
        op = found[0]
        plan = plans.of(op, self._hosts.are_handlers_dead(op))
        if not plan.step:
            raise errors.WriteRefused(plan.advice)
        self._check_services(op)
        # To give up is not to try again.
        step = Step.ROLL_BACK if plan.step is Step.RESEND else plan.step
        if log:
            journal = functools.partial(log.before, finding)
            endings.Ending(cloud.cells, op, _CAUSE, journal).take(step)
        return step is Step.ROLL_BACK and op.kind == 'live migration'

    def _check_services(self, op: operations.Operation) -> None:
        if rpc.TRANSPORT is None:
            rpc.init(cfg.CONF)
        answer = self._roll_call.about(op.cell)
        if answer.doubt:
            raise errors.WriteRefused(
                f'A late message could not be kept out: {answer.doubt}'
            )
        if op.kind == 'boot':
            return
        # What these two do next is not behind the fence.
        if conductor := answer.working_on.get(op.uuid):
            raise errors.WriteRefused(
                f'Wait for {conductor}, which is at work on it, or restart it'
            )
        if host := self._hosts.that_has_it_queued(op):
            raise errors.WriteRefused(
                f'It waits for other migrations from {host}; run "openstack '
                f'server migration abort {op.uuid} {op.move and op.move.id}"'
            )
