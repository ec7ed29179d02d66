"""Keeps a hard group policy when a server moves on to an alternate host."""

from __future__ import annotations

import json
from typing import Any
import uuid

from oslo_log import log as logging

from nova_saferaces.claims import demand
from nova_saferaces.claims import groups
from nova_saferaces.claims import inflight
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import servers
from nova_saferaces.conductor import cell_groups
from nova_saferaces.db import claim_journal
from nova_saferaces.db import outages
from nova_saferaces.db import schema

LOG = logging.getLogger(__name__)


def claim_if_allowed(claim: Any, spec: Any, offer: Any) -> bool:
    if claim.is_held():
        return True  # A duplicate of a reschedule that passed this check.
    allowed = None
    try:
        if schema.is_available():
            allowed = _with_the_journal(claim, spec, offer)
    except outages.ERRORS as error:
        LOG.warning('Checking the group from this cell alone: %r', error)
    if allowed is None:
        allowed = _from_the_cell(claim, spec, offer)
    if not allowed:
        LOG.info(
            'Server %s passes over alternate %s: no room, or its %s policy',
            claim.instance_uuid,
            offer.service_host,
            spec.instance_group.policy,
        )
    return allowed


def _with_the_journal(claim: Any, spec: Any, offer: Any) -> bool:
    """Decide as a scheduler would."""
    context, instance_uuid = claim.context, claim.instance_uuid
    group = spec.instance_group
    with groups.lease(group):
        in_flight = inflight.InFlight(context)
        members = groups.Members(
            context, group, [instance_uuid], in_flight.sort_out()
        )
        if not members.allows(offer.service_host, instance_uuid):
            return False
        if not claim.write():
            return False
        try:
            entry = _entry(claim, spec, offer)
            claim_journal.add([entry])
            in_flight.refresh()
            members.count_claims(in_flight.entries)
            if _may_keep(claim, members, offer):
                return True
            claim_journal.remove([entry])
        except Exception:
            claim.undo()
            raise
        claim.undo()
        return False


def _from_the_cell(claim: Any, spec: Any, offer: Any) -> bool:
    # The claim first, so that a scheduler claiming now sees us or we see it.
    if not claim.write():
        return False
    cell_groups.await_records(claim.context, offer.compute_node_uuid)
    members = cell_groups.Members(claim.context, spec, claim.instance_uuid)
    if _may_keep(claim, members, offer):
        return True
    claim.undo()
    return False


def _may_keep(claim: Any, members: groups.Members, offer: Any) -> bool:
    host = offer.service_host
    return not claim.is_ours or (
        members.allows(host, claim.instance_uuid)
        and not members.rivals_on(host, offer.compute_node_uuid)
    )


def _entry(claim: Any, spec: Any, offer: Any) -> claim_journal.Entry:
    server = servers.look_up_one(claim.context, claim.instance_uuid)
    limits = requests.field(offer, 'limits')
    facts = requests.facts_of(
        server,
        is_move=server.host is not None,
        host=offer.service_host,
        nodename=offer.nodename,
        node_uuid=offer.compute_node_uuid,
        claim=claim.amounts,
        group=spec.instance_group.uuid,
        demand=demand.of(
            spec,
            json.loads(offer.allocation_request),
            requests.field(limits, 'numa_topology'),
        ),
    )
    return claim_journal.Entry(
        uuid.uuid4().hex, claim.instance_uuid, claim_journal.CLAIMED, facts
    )
