"""The claim on an alternate host, for a rescheduled build or resize."""

from __future__ import annotations

from collections.abc import Sequence
import dataclasses
import json
from typing import Any
import uuid

from nova import objects
from nova.context import RequestContext
from nova.scheduler.client import report
from oslo_log import log as logging

from nova_saferaces import errors
from nova_saferaces.claims import demand
from nova_saferaces.claims import groups
from nova_saferaces.claims import inflight
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.conductor import cell_members
from nova_saferaces.db import claim_journal
from nova_saferaces.db import outages
from nova_saferaces.db import schema

LOG = logging.getLogger(__name__)

_ATTEMPTS = 5


@dataclasses.dataclass
class ClaimingClient:
    """Nova's placement client, with a claim that is safe to repeat."""

    spec: objects.RequestSpec
    #: The server group whose policy is to be kept, if any.
    group: objects.InstanceGroup | None
    selections: Sequence[objects.Selection]

    def __post_init__(self) -> None:
        self.selections = list(self.selections)  # Nova pops from its list.

    def __getattr__(self, name: str) -> object:
        return getattr(report.report_client_singleton(), name)

    def claim_resources(
        self,
        context: RequestContext,
        consumer_uuid: str,
        alloc_request: dict[str, Any],
        project_id: str,
        user_id: str,
        **versions: object,
    ) -> bool:
        claim = _Claim(
            context,
            self.spec,
            next(s for s in self.selections if request_of(s) == alloc_request),
            consumer_uuid,
            allocations.amounts_of(alloc_request),
            (project_id, user_id),
        )
        try:
            if groups.is_hard(self.group):
                return claim.write_if_allowed()
            return claim.write()
        except errors.PlacementUnavailable as error:
            # The claim may have landed, so Nova must not try the next host.
            LOG.warning('Placement is unavailable: %s', error)
            raise requests.failure(errors.NO_PLACEMENT) from None


@dataclasses.dataclass
class _Claim:
    context: RequestContext
    spec: objects.RequestSpec
    selection: objects.Selection
    instance_uuid: str
    amounts: allocations.Amounts
    owner: tuple[str, str]
    #: False if a repeat of the message wrote it. It may then be in use.
    _is_ours: bool = False

    def write(self) -> bool:
        """Whether the server now holds it; False if the host has no room."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            held = self._read()
            if self._is_in(held):
                return True
            # A resize's source is its migration's. So whatever the server
            # holds is the claim of a host that failed to give it back.
            change = allocations.Change(self.instance_uuid, held, self.amounts)
            try:
                self._is_ours = True
                allocations.write(self.context, [change], self.owner)
                return True
            except errors.WriteRefused as refusal:
                self._is_ours = False
                if 'placement.concurrent_update' not in str(refusal):
                    return False
            except errors.ConcurrentChange:
                self._is_ours = False
            except errors.PlacementUnavailable:
                if not attempts_left:
                    raise
        return self._is_in(self._read())

    def write_if_allowed(self) -> bool:
        """As `write`, but also False if it would break the group's policy."""
        if self._is_in(self._read()):
            return True  # A duplicate of a reschedule that passed this check.
        allowed = None
        try:
            if schema.is_available():
                allowed = self._write_with_journal()
        except outages.ERRORS as error:
            LOG.warning('Checking the group from this cell alone: %r', error)
        if allowed is None:
            allowed = self._write_from_cell()
        if not allowed:
            LOG.info(
                'Server %s passes over alternate %s: no room, or its %s '
                'policy',
                self.instance_uuid,
                self.selection.service_host,
                self.spec.instance_group.policy,
            )
        return allowed

    def _write_with_journal(self) -> bool:
        """Decide as a scheduler would."""
        context, instance_uuid = self.context, self.instance_uuid
        group = self.spec.instance_group
        with groups.lease(group):
            in_flight = inflight.InFlight(context)
            members = groups.Members(
                context, group, [instance_uuid], in_flight.drop_finished()
            )
            host = self.selection.service_host
            if not (members.allows(host, instance_uuid) and self.write()):
                return False
            try:
                entry = self._entry()
                claim_journal.add([entry])
                in_flight.refresh()
                members.count_claims(in_flight.entries)
                if self._may_keep(members):
                    return True
                claim_journal.remove([entry])
            except Exception:
                self._undo()
                raise
            self._undo()
            return False

    def _write_from_cell(self) -> bool:
        # Claim first, so that we see a scheduler's claim or it sees ours.
        if not self.write():
            return False
        cell_members.await_records(
            self.context, self.selection.compute_node_uuid
        )
        members = cell_members.Members(
            self.context, self.spec, self.instance_uuid
        )
        if self._may_keep(members):
            return True
        self._undo()
        return False

    def _may_keep(self, members: groups.Members) -> bool:
        host = self.selection.service_host
        return not self._is_ours or (
            members.allows(host, self.instance_uuid)
            and not members.rivals_on(host, self.selection.compute_node_uuid)
        )

    def _entry(self) -> claim_journal.Entry:
        server = servers.look_up_one(self.context, self.instance_uuid)
        limits = requests.field(self.selection, 'limits')
        facts = requests.facts_of(
            server,
            is_move=server.host is not None,
            host=self.selection.service_host,
            nodename=self.selection.nodename,
            node_uuid=self.selection.compute_node_uuid,
            claim=self.amounts,
            group=self.spec.instance_group.uuid,
            demand=demand.of(
                self.spec,
                json.loads(self.selection.allocation_request),
                requests.field(limits, 'numa_topology'),
            ),
        )
        return claim_journal.Entry(
            uuid.uuid4().hex, self.instance_uuid, claim_journal.CLAIMED, facts
        )

    def _undo(self) -> None:
        held = self._read()
        if self._is_ours and held.amounts:
            change = allocations.Change(self.instance_uuid, held, {})
            allocations.write(self.context, [change], self.owner)

    def _is_in(self, held: allocations.Allocations) -> bool:
        return held.amounts == self.amounts

    def _read(self) -> allocations.Allocations:
        return allocations.read(self.context, self.instance_uuid)


def request_of(selection: objects.Selection) -> dict[str, Any] | None:
    return json.loads(selection.allocation_request or 'null')
