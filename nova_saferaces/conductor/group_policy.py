"""Keeps a hard group policy when a server moves on to an alternate host.

Nova stores a group's members only in the API database, which a cell's
conductor may not have. So a first build also writes the group into each
member's system metadata, where the cell's conductor can find it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
import json
import time
from typing import Protocol
import uuid

from nova import objects
from nova.context import RequestContext
from nova.db.main import models
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces.claims import demand
from nova_saferaces.claims import groups
from nova_saferaces.claims import inflight
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers
from nova_saferaces.db import claim_journal
from nova_saferaces.db import outages
from nova_saferaces.db import schema

LOG = logging.getLogger(__name__)

_GROUP_KEY = 'saferaces_server_group'

_METADATA = models.InstanceSystemMetadata.__table__
# Seconds between a scheduler's claim and its server's record, at most.
_RECORD_WAIT = 2
_POLL = 0.1


class Claim(Protocol):
    """One server's claim on one alternate. See `alternates`."""

    context: RequestContext
    instance_uuid: str
    amounts: allocations.Amounts
    is_ours: bool

    def is_held(self) -> bool: ...
    def write(self) -> bool: ...
    def undo(self) -> None: ...


def record_membership(
    build_requests: Iterable[objects.BuildRequest],
    group: objects.InstanceGroup,
) -> None:
    for request in build_requests:
        request.instance.system_metadata[_GROUP_KEY] = group.uuid


def claim_if_allowed(
    claim: Claim, spec: objects.RequestSpec, selection: objects.Selection
) -> bool:
    if claim.is_held():
        return True  # A duplicate of a reschedule that passed this check.
    allowed = None
    try:
        if schema.is_available():
            allowed = _with_the_journal(claim, spec, selection)
    except outages.ERRORS as error:
        LOG.warning('Checking the group from this cell alone: %r', error)
    if allowed is None:
        allowed = _from_the_cell(claim, spec, selection)
    if not allowed:
        LOG.info(
            'Server %s passes over alternate %s: no room, or its %s policy',
            claim.instance_uuid,
            selection.service_host,
            spec.instance_group.policy,
        )
    return allowed


def _with_the_journal(
    claim: Claim, spec: objects.RequestSpec, selection: objects.Selection
) -> bool:
    """Decide as a scheduler would."""
    context, instance_uuid = claim.context, claim.instance_uuid
    group = spec.instance_group
    with groups.lease(group):
        in_flight = inflight.InFlight(context)
        members = groups.Members(
            context, group, [instance_uuid], in_flight.sort_out()
        )
        if not members.allows(selection.service_host, instance_uuid):
            return False
        if not claim.write():
            return False
        try:
            entry = _entry(claim, spec, selection)
            claim_journal.add([entry])
            in_flight.refresh()
            members.count_claims(in_flight.entries)
            if _may_keep(claim, members, selection):
                return True
            claim_journal.remove([entry])
        except Exception:
            claim.undo()
            raise
        claim.undo()
        return False


def _from_the_cell(
    claim: Claim, spec: objects.RequestSpec, selection: objects.Selection
) -> bool:
    # Claim first. Of us and a scheduler claiming now, one then sees the other.
    if not claim.write():
        return False
    _await_records(claim.context, selection.compute_node_uuid)
    members = _MembersInCell(claim.context, spec, claim.instance_uuid)
    if _may_keep(claim, members, selection):
        return True
    claim.undo()
    return False


def _may_keep(
    claim: Claim, members: groups.Members, selection: objects.Selection
) -> bool:
    host = selection.service_host
    return not claim.is_ours or (
        members.allows(host, claim.instance_uuid)
        and not members.rivals_on(host, selection.compute_node_uuid)
    )


def _entry(
    claim: Claim, spec: objects.RequestSpec, selection: objects.Selection
) -> claim_journal.Entry:
    server = servers.look_up_one(claim.context, claim.instance_uuid)
    limits = requests.field(selection, 'limits')
    facts = requests.facts_of(
        server,
        is_move=server.host is not None,
        host=selection.service_host,
        nodename=selection.nodename,
        node_uuid=selection.compute_node_uuid,
        claim=claim.amounts,
        group=spec.instance_group.uuid,
        demand=demand.of(
            spec,
            json.loads(selection.allocation_request),
            requests.field(limits, 'numa_topology'),
        ),
    )
    return claim_journal.Entry(
        uuid.uuid4().hex, claim.instance_uuid, claim_journal.CLAIMED, facts
    )


def _await_records(context: RequestContext, node_uuid: str) -> None:
    """Give the servers just claimed on a node time to reach the cell."""
    consumers = allocations.consumers_on(context, node_uuid)
    deadline = time.monotonic() + _RECORD_WAIT

    def recorded(conn: sa.engine.Connection) -> set[str]:
        return {
            uuid
            for table in (servers.INSTANCES, servers.MIGRATIONS)
            for uuid in conn.execute(
                sa.select(table.c.uuid).where(table.c.uuid.in_(consumers))
            ).scalars()
        }

    while time.monotonic() < deadline:
        consumers -= cells.in_cell(context, recorded)
        if not consumers:
            return
        time.sleep(_POLL)


class _MembersInCell(groups.Members):
    """The members in the cell that the context points at."""

    def __init__(
        self,
        context: RequestContext,
        spec: objects.RequestSpec,
        instance_uuid: str,
    ) -> None:
        self._project_id = spec.project_id
        super().__init__(context, spec.instance_group, [instance_uuid])

    def _read_group(
        self, group: objects.InstanceGroup
    ) -> objects.InstanceGroup:
        instances = servers.INSTANCES
        query = sa.select(instances.c.uuid).where(
            # The project has an index, and the metadata's keys have none.
            instances.c.project_id == self._project_id,
            instances.c.deleted == 0,
            _METADATA.c.instance_uuid == instances.c.uuid,
            _METADATA.c.key == _GROUP_KEY,
            _METADATA.c.value == group.uuid,
        )
        noted = cells.in_cell(
            self._context, lambda conn: conn.execute(query).scalars().all()
        )
        return groups.with_members(group, noted)

    def _look_up(self, uuids: Collection[str]) -> dict[str, servers.Server]:
        return servers.look_up_in_cell(self._context, uuids)

    def _hosts_of(self, providers: Collection[str]) -> list[str]:
        is_held = cells.NODES.c.uuid.in_(list(providers))
        return [node.host for node in cells.nodes(self._context, is_held)]
