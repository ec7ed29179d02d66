"""The claim on an alternate host, for a rescheduled build or resize."""

from __future__ import annotations

from collections.abc import Sequence
import json
from typing import Any

from nova import exception
from nova import objects
from nova.context import RequestContext
from nova.scheduler.client import report
from oslo_log import log as logging

from nova_saferaces import errors
from nova_saferaces.claims import groups
from nova_saferaces.claims import rules
from nova_saferaces.cloud import allocations
from nova_saferaces.conductor import group_policy

LOG = logging.getLogger(__name__)

_ATTEMPTS = 5


class ClaimingClient:
    """Nova's placement client, with a claim that is safe to repeat."""

    def __init__(
        self,
        spec: objects.RequestSpec,
        group: objects.InstanceGroup | None,
        selections: Sequence[objects.Selection],
        has_no_host: bool = False,
    ) -> None:
        self._spec = spec
        self._group = group
        self._selections = list(selections)
        self._has_no_host = has_no_host

    def __getattr__(self, name: str) -> object:
        return getattr(report.report_client_singleton(), name)

    def claim_resources(
        self,
        context: RequestContext,
        consumer_uuid: str,
        alloc_request: dict[str, Any],
        project_id: str,
        user_id: str,
        allocation_request_version: str,
        consumer_generation: int | None = None,
    ) -> bool:
        selection = next(
            o for o in self._selections if request_of(o) == alloc_request
        )
        claim = _Claim(
            context,
            consumer_uuid,
            allocations.amounts_of(alloc_request),
            (project_id, user_id),
            self._has_no_host,
        )
        try:
            if groups.is_hard(self._group):
                return group_policy.claim_if_allowed(
                    claim, self._spec, selection
                )
            return claim.write()
        except errors.PlacementUnavailable as error:
            # The claim may have landed, so Nova must not try the next host.
            LOG.warning('Placement is unavailable: %s', error)
            raise exception.NoValidHost(
                reason='The placement service is unavailable.'
            ) from None


class _Claim:
    def __init__(
        self,
        context: RequestContext,
        instance_uuid: str,
        amounts: allocations.Amounts,
        owner: tuple[str, str],
        has_no_host: bool,
    ) -> None:
        self.context = context
        self.instance_uuid = instance_uuid
        self.amounts = amounts
        self._owner = owner
        self._has_no_host = has_no_host
        self._kept: allocations.Amounts = {}
        #: False if a repeat of the message wrote it. It may then be in use.
        self.is_ours = False

    def is_held(self) -> bool:
        return self._is_in(self._read())

    def write(self) -> bool:
        """Whether the server now holds it; False if the host has no room."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            held = self._read()
            if self._is_in(held):
                return True
            self._kept = rules.kept_on_reschedule(
                held.amounts, self._has_no_host
            )
            after = rules.with_claim(self._kept, self.amounts)
            change = allocations.Change(self.instance_uuid, held, after)
            try:
                self.is_ours = True
                allocations.write(self.context, [change], self._owner)
                return True
            except errors.WriteRefused as refusal:
                self.is_ours = False
                if 'placement.concurrent_update' not in str(refusal):
                    return False
            except errors.ConcurrentChange:
                self.is_ours = False
            except errors.PlacementUnavailable:
                if not attempts_left:
                    raise
        return self.is_held()

    def undo(self) -> None:
        held = self._read()
        if self.is_ours and held.amounts != self._kept:
            change = allocations.Change(self.instance_uuid, held, self._kept)
            allocations.write(self.context, [change], self._owner)

    def _is_in(self, held: allocations.Allocations) -> bool:
        return rules.holds_alternate(
            held.amounts, self.amounts, self._has_no_host
        )

    def _read(self) -> allocations.Allocations:
        return allocations.read(self.context, self.instance_uuid)


def request_of(selection: objects.Selection) -> dict[str, Any] | None:
    return json.loads(selection.allocation_request or 'null')
