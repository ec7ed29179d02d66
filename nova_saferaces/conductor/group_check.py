"""Keeps a hard group policy when a server moves on to an alternate host."""

from __future__ import annotations

import datetime
from typing import Any
import uuid

from oslo_db import exception as db_exc
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces.claims import allocations
from nova_saferaces.claims import demand
from nova_saferaces.claims import groups
from nova_saferaces.claims import inflight
from nova_saferaces.claims import request as requests
from nova_saferaces.claims import servers
from nova_saferaces.db import journal
from nova_saferaces.db import leases
from nova_saferaces.db import schema

LOG = logging.getLogger(__name__)

# A server older than the request by this much was in the group by then, if it
# ever joined.
_JOINING = datetime.timedelta(minutes=2)


def claim_if_allowed(claim: Any, spec: Any, offer: Any) -> bool:
    if claim.is_held():
        return True  # A duplicate of a reschedule that passed this check.
    group = groups.group_of(spec)
    allowed = None
    try:
        if schema.is_available():
            allowed = _in_turn(claim, spec, group, offer)
    except (db_exc.DBConnectionError, leases.Timeout, leases.Lost) as error:
        LOG.warning('Checking the group from this cell alone: %r', error)
    if allowed is None:
        allowed = _from_the_cell(claim, spec, group, offer)
    if not allowed:
        LOG.info(
            'Server %s passes over alternate %s: no room, or its %s policy',
            claim.instance_uuid,
            offer.service_host,
            group.policy,
        )
    return allowed


def _in_turn(claim: Any, spec: Any, group: Any, offer: Any) -> bool:
    """Decide as a scheduler would."""
    context, instance_uuid = claim.context, claim.instance_uuid
    host = offer.service_host
    with groups.turn(group) as turn:
        members = groups.Members(
            context,
            group,
            [instance_uuid],
            inflight.InFlight(context).sort_out(),
        )
        if not members.allows(host, instance_uuid) or not claim.write():
            return False
        try:
            if claim.is_ours and members.rivals_on(
                host, offer.compute_node_uuid
            ):
                claim.undo()
                return False
            journal.add([_entry(claim, spec, group, offer)], turn)
        except Exception:
            claim.undo()
            raise
    return True


def _entry(claim: Any, spec: Any, group: Any, offer: Any) -> journal.Entry:
    server = servers.look_up_one(claim.context, claim.instance_uuid)
    facts = requests.facts_of(
        server,
        is_move=server.host is not None,
        host=offer.service_host,
        nodename=offer.nodename,
        node_uuid=offer.compute_node_uuid,
        claim=claim.amounts,
        group=group.uuid,
        demand=demand.of(spec, {'mappings': {}}),
    )
    return journal.Entry(
        uuid.uuid4().hex, claim.instance_uuid, journal.CLAIMED, facts
    )


def _from_the_cell(claim: Any, spec: Any, group: Any, offer: Any) -> bool:
    """Without the API database, later members are unknown; assume the worst.

    Any of them may be anywhere, so affinity allows no new host. Anti-affinity
    allows one on which too few consumers could be members.
    """
    if group.policy == groups.AFFINITY:
        hosts = requests.field(group, 'hosts') or ()
        return offer.service_host in hosts and bool(claim.write())
    if not claim.write():
        return False
    if not claim.is_ours:
        return True
    # After the claim, so that a scheduler claiming now sees us or we see it.
    context = claim.context
    others = allocations.consumers_on(context, offer.compute_node_uuid)
    suspects = servers.in_cell(
        context,
        lambda conn: _possible_members(conn, context, spec, group, others),
    )
    if len(suspects - {claim.instance_uuid}) < groups.limit_per_host(group):
        return True
    claim.undo()
    return False


def _possible_members(
    conn: sa.engine.Connection,
    context: Any,
    spec: Any,
    group: Any,
    consumers: set[str],
) -> set[str]:
    migrations, instances = servers.MIGRATIONS, servers.INSTANCES
    suspects = set(consumers)
    for move, instance_uuid in conn.execute(
        sa.select(migrations.c.uuid, migrations.c.instance_uuid).where(
            migrations.c.uuid.in_(list(consumers))
        )
    ):
        suspects ^= {move}
        suspects.add(instance_uuid)
    known = set(requests.field(group, 'members') or ())
    strangers = sa.select(instances.c.uuid).where(
        instances.c.uuid.in_(list(suspects - known)),
        sa.or_(
            instances.c.deleted != 0,
            instances.c.project_id != spec.project_id,
            instances.c.created_at < context.timestamp - _JOINING,
        ),
    )
    return suspects - set(conn.execute(strangers).scalars())
