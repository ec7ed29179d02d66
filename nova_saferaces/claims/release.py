"""Frees claims that nobody will use, and only on proof of that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
import uuid

from nova.context import RequestContext
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces.claims import rules
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import providers
from nova_saferaces.cloud import servers
from nova_saferaces.db import claim_journal
from nova_saferaces.db import engine

LOG = logging.getLogger(__name__)

#: The rows of the migrations table that may hold an allocation.
MAY_HOLD = sa.and_(
    servers.MIGRATIONS.c.uuid.is_not(None),
    servers.MIGRATIONS.c.status.not_in(rules.STATUSES_THAT_HOLD_NOTHING),
)


def providers_to_keep(
    context: RequestContext,
    server: servers.Server,
    held: allocations.Allocations,
) -> list[str]:
    """The providers that are a moving server's, whatever the move does."""
    kept, migration = set(held.amounts), server.migration
    if migration and migration.is_open:
        # If the move fails, Nova hands these back to the server.
        kept.update(allocations.read(context, migration.uuid).amounts)
    return sorted(kept)


def abandon(
    facts: Mapping[str, claim_journal.Facts],
) -> list[claim_journal.Entry]:
    """Record that nobody waits for these servers' request any more.

    Schedulers then refuse or undo it, and the sweep watches for its claims.
    """
    write_id = uuid.uuid4().hex
    entries = [
        claim_journal.Entry(
            write_id, instance_uuid, claim_journal.ABANDONED, about
        )
        for instance_uuid, about in facts.items()
    ]
    if entries:
        claim_journal.add(entries)
    return entries


def free_failed_build(context: RequestContext, instance_uuid: str) -> None:
    if allocations.delete(context, instance_uuid):
        LOG.info('Freed the claim of failed build %s', instance_uuid)


def free_deleted(context: RequestContext, instance_uuid: str) -> None:
    """Free a deleted server of the context's cell, and its migrations."""
    table = servers.MIGRATIONS
    query = sa.select(table.c.uuid).where(
        table.c.instance_uuid == instance_uuid, MAY_HOLD
    )
    migrations = [row.uuid for row in cells.rows(context, query)]
    free_consumers(context, instance_uuid, migrations)


def free_consumers(
    context: RequestContext, instance_uuid: str, migration_uuids: Iterable[str]
) -> None:
    # The server last, since a rollback moves allocations to it.
    for consumer in (*migration_uuids, instance_uuid):
        if allocations.delete(context, consumer):
            LOG.info('Freed %s of deleted server %s', consumer, instance_uuid)


def free_destination(
    context: RequestContext,
    instance_uuid: str,
    facts: claim_journal.Facts,
    must_be_idle: bool,
) -> None:
    """Take from a server what a move that came to nothing added to it.

    Call it under the server's claim lease. Only the request that set the
    server's task state may pass `must_be_idle=False`.
    """
    # Read before the server: placement then refuses the write, by its
    # generation, if anything has claimed for the server since.
    held = allocations.read(context, instance_uuid)
    if not held.owner or set(held.amounts) <= set(facts.kept):
        return
    server = servers.look_up_one(context, instance_uuid)
    if server.reachable and server.deleted:
        free_consumers(context, instance_uuid, ())
        return
    if not rules.may_free_destination(server, facts, must_be_idle):
        return
    own_tree = _own_tree(context, server)
    after = rules.after_failed_move(held.amounts, facts.kept, own_tree)
    if after != held.amounts:
        change = allocations.Change(instance_uuid, held, after)
        allocations.write(context, [change], held.owner)
        LOG.info('Freed the destination of the failed move of %s', server.uuid)


def take_back(
    context: RequestContext, instance_uuid: str, facts: claim_journal.Facts
) -> None:
    """Undo a move's claim, of which no caller has been told."""
    held = allocations.read(context, instance_uuid)
    # A resize may claim the very host that its migration holds. Should Nova
    # hand that back to the server meanwhile, the generation voids our write.
    if (
        held.owner
        and held.amounts == facts.claim
        and facts.epoch
        and allocations.read(context, facts.epoch).amounts
        and servers.look_up_one(context, instance_uuid).task_state
        == 'resize_prep'
    ):
        change = allocations.Change(instance_uuid, held, {})
        allocations.write(context, [change], held.owner)
    else:
        free_destination(context, instance_uuid, facts, must_be_idle=False)


def hand_back_source(
    context: RequestContext, instance_uuid: str, facts: claim_journal.Facts
) -> None:
    """Finish Nova's rollback of a move that failed in the conductor.

    Nova skips it when placement is down, or when the reply to moving the
    source onto the migration was lost.
    """
    source = allocations.read(context, str(facts.epoch))
    if not source.owner:
        return
    held = allocations.read(context, instance_uuid)
    if engine.is_configured():
        server = servers.look_up_one(context, instance_uuid)
    else:
        server = servers.look_up_one_in_cell(context, instance_uuid)
    if server.reachable and server.deleted:
        free_consumers(context, instance_uuid, [str(facts.epoch)])
        return
    if not rules.may_hand_back_source(server, facts):
        return
    changes = [
        allocations.Change(str(facts.epoch), source, {}),
        allocations.Change(server.uuid, held, source.amounts),
    ]
    allocations.write(context, changes, source.owner)
    LOG.info('Finished undoing the failed move of %s', instance_uuid)


def _own_tree(context: RequestContext, server: servers.Server) -> set[str]:
    if not server.host or not server.cell_uuid:
        return set()
    is_its_node = cells.NODES.c.hypervisor_hostname == server.nodename
    answers = cells.find_nodes(context, is_its_node, [server.cell_uuid])
    if not answers:
        raise errors.PlacementUnavailable(
            f'cell {server.cell_uuid} did not answer'
        )
    return {
        provider
        for node in answers[server.cell_uuid]
        for provider in providers.find(context, f'?in_tree={node.uuid}')
    }
