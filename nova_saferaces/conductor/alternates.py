"""The conductor's claim on an alternate host."""

from __future__ import annotations

from collections.abc import Sequence
import json
from typing import Any

from nova import exception
from nova.scheduler.client import report
from oslo_log import log as logging

from nova_saferaces import errors
from nova_saferaces.claims import groups
from nova_saferaces.cloud import allocations
from nova_saferaces.conductor import group_check

LOG = logging.getLogger(__name__)

_ATTEMPTS = 5


class ClaimingClient:
    """Nova's placement client, with a claim that is safe to repeat."""

    def __init__(
        self, spec: Any, offers: Sequence[Any], has_no_host: bool = False
    ) -> None:
        """`offers` are the Selections of the reschedule under way."""
        self._spec = spec
        self._offers = list(offers)
        self._has_no_host = has_no_host

    def __getattr__(self, name: str) -> Any:
        return getattr(report.report_client_singleton(), name)

    def claim_resources(
        self,
        context: Any,
        consumer_uuid: str,
        alloc_request: Any,
        project_id: str,
        user_id: str,
        allocation_request_version: str,
        consumer_generation: int | None = None,
    ) -> bool:
        offer = next(o for o in self._offers if request_of(o) == alloc_request)
        claim = _Claim(
            context,
            consumer_uuid,
            allocations.amounts_of(alloc_request),
            (project_id, user_id),
            self._has_no_host,
        )
        try:
            if groups.is_hard(groups.group_of(self._spec)):
                return group_check.claim_if_allowed(claim, self._spec, offer)
            return claim.write()
        except errors.PlacementUnavailable as error:
            # Not False: a second alternate on top of this one would double.
            LOG.warning('Placement is unavailable: %s', error)
            raise exception.NoValidHost(
                reason='The placement service is unavailable.'
            ) from None


class _Claim:
    def __init__(
        self,
        context: Any,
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
        #: If not, what the server holds is a duplicate's, and may be in use.
        self.is_ours = False

    def is_held(self) -> bool:
        return self._is_in(self._read())

    def write(self) -> bool:
        """Whether the server now holds it; False if the host has no room."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            held = self._read()
            if self._is_in(held):
                return True
            # What a server with no host holds is the claim of the host that
            # failed, which could not reach placement to give it back.
            self._kept = {} if self._has_no_host else held.amounts
            change = allocations.Change(
                self.instance_uuid, held, {**self.amounts, **self._kept}
            )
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
        if self._has_no_host:
            return held.amounts == self.amounts
        return held.includes(self.amounts)

    def _read(self) -> allocations.Allocations:
        return allocations.read(self.context, self.instance_uuid)


def request_of(selection: Any) -> Any:
    return json.loads(selection.allocation_request or 'null')
