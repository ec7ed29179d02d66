"""Frees claims that nobody will use, and only on proof of that."""

from __future__ import annotations

import collections
from collections.abc import (
    Collection,
    Iterable,
    Mapping,
    MutableMapping,
    Sequence,
)
import contextlib
import datetime
import itertools
from typing import Any
import uuid

import cachetools
from oslo_log import log as logging
from oslo_utils import timeutils
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import placement
from nova_saferaces.cloud import servers
from nova_saferaces.db import claim_journal
from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db import outages

LOG = logging.getLogger(__name__)

_BUSY = (errors.LeaseTimeout, errors.ConcurrentChange, errors.WriteRefused)
_A_DAY = 86400
# Not `reverted`, which is set before the allocation is handed back.
_MAY_HOLD = sa.and_(
    servers.MIGRATIONS.c.uuid.is_not(None),
    servers.MIGRATIONS.c.status.not_in(('completed', 'confirmed', 'done')),
)

# The deleted servers that this process need not sweep again.
_freed: MutableMapping[str, bool] = cachetools.TTLCache(100000, _A_DAY)


def look_up_in_cell(context: Any, instance_uuid: str) -> servers.Server:
    """In the database that `context` points at, which any conductor has."""
    table = servers.INSTANCES
    deleted = sa.select(table.c.id).where(
        table.c.uuid == instance_uuid, table.c.deleted != 0
    )

    def read(conn: sa.engine.Connection) -> servers.Server:
        if rows := servers.instance_rows(conn, [instance_uuid]):
            return servers.from_row(rows[-1], context.cell_uuid)
        if conn.execute(deleted).first():
            return servers.Server(instance_uuid, deleted=True)
        # Perhaps in another cell, so it proves nothing.
        return servers.Server(instance_uuid, vm_state='unknown')

    return outages.ride_out(lambda: servers.in_cell(context, read))


def providers_to_keep(
    context: Any, server: servers.Server, held: allocations.Allocations
) -> list[str]:
    """The providers that are a moving server's, whatever the move does."""
    providers = set(held.amounts)
    if server.move and server.move.is_open:
        # If the move fails, Nova hands these back to the server.
        providers.update(allocations.read(context, server.move.uuid).amounts)
    return sorted(providers)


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


def free_buried(context: Any, instance_uuids: Collection[str]) -> None:
    """Free those of the servers that are in cell0, which none leaves."""
    for server in servers.look_up_mappings(instance_uuids).values():
        if server.is_buried and allocations.delete(context, server.uuid):
            LOG.info('Freed the claim of failed build %s', server.uuid)


def free_deleted(context: Any, instance_uuid: str) -> None:
    """Free a deleted server of the context's cell, and its migrations."""
    table = servers.MIGRATIONS
    query = sa.select(table.c.uuid).where(
        table.c.instance_uuid == instance_uuid, _MAY_HOLD
    )
    migrations = servers.in_cell(
        context, lambda conn: conn.execute(query).scalars().all()
    )
    _free_consumers(context, instance_uuid, migrations)


def _free_consumers(
    context: Any, instance_uuid: str, migration_uuids: Iterable[str]
) -> None:
    # The server last, since a rollback moves allocations to it.
    for consumer in (*migration_uuids, instance_uuid):
        if allocations.delete(context, consumer):
            LOG.info('Freed %s of deleted server %s', consumer, instance_uuid)


def free_destination(
    context: Any,
    instance_uuid: str,
    facts: claim_journal.Facts,
    must_be_idle: bool,
) -> None:
    """Take from a server what a move that came to nothing added to it.

    Call it under the server's claim lease. Only the request that set the
    server's task state may pass `must_be_idle=False`.
    """
    # Read first: the generation then voids the write if anything has claimed
    # for the server since the proof below was taken.
    held = allocations.read(context, instance_uuid)
    if not held.owner or set(held.amounts) <= set(facts.kept):
        return
    server = servers.look_up_one(context, instance_uuid)
    if server.reachable and server.deleted:
        _free_consumers(context, instance_uuid, ())
        return
    if (
        not server.reachable
        or (server.epoch, server.host) != (facts.epoch, facts.source)
        or (must_be_idle and (server.task_state or server.is_moving))
    ):
        return
    # A port attached since then holds a provider in the server's own tree.
    keep = set(facts.kept) | _own_tree(context, server)
    after = {p: amounts for p, amounts in held.amounts.items() if p in keep}
    if after != held.amounts:
        change = allocations.Change(instance_uuid, held, after)
        allocations.write(context, [change], held.owner)
        LOG.info('Freed the destination of the failed move of %s', server.uuid)


def take_back(
    context: Any, instance_uuid: str, facts: claim_journal.Facts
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
    context: Any, instance_uuid: str, facts: claim_journal.Facts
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
        server = look_up_in_cell(context, instance_uuid)
    if not server.reachable:
        return
    if server.deleted:
        _free_consumers(context, instance_uuid, [str(facts.epoch)])
        return
    is_unchanged = (server.epoch, server.host) == (facts.epoch, facts.source)
    if server.task_state or not is_unchanged:
        return
    changes = [
        allocations.Change(str(facts.epoch), source, {}),
        allocations.Change(server.uuid, held, source.amounts),
    ]
    allocations.write(context, changes, source.owner)
    LOG.info('Finished undoing the failed move of %s', instance_uuid)


def sweep(context: Any) -> None:
    """Free what landed after its request was given up or cut short."""
    due = [e for e in claim_journal.due_for_sweep() if not e.writer_is_alive]
    _sweep_builds(context, [entry for entry in due if not entry.facts.is_move])
    _sweep_moves(context, (entry for entry in due if entry.facts.is_move))
    claim_journal.mark_swept(due)
    _sweep_deleted(context)


def _sweep_deleted(context: Any) -> None:
    """Free the servers that were deleted while a host was moving them."""
    table = servers.MIGRATIONS
    since = timeutils.utcnow() - datetime.timedelta(seconds=_A_DAY)
    query = sa.select(table.c.instance_uuid, table.c.uuid).where(
        table.c.deleted != 0, table.c.deleted_at > since, _MAY_HOLD
    )
    answers = servers.ask_cells(
        context, lambda _, conn: conn.execute(query).all()
    )
    moves = collections.defaultdict(list)
    for instance_uuid, migration_uuid in itertools.chain(*answers.values()):
        if instance_uuid not in _freed:
            moves[instance_uuid].append(migration_uuid)
    # After a cross-cell resize, the server may live on in another cell.
    for server in servers.look_up(context, moves).values():
        if server.reachable and (server.deleted or not server.tracked):
            _free_consumers(context, server.uuid, moves[server.uuid])
            _freed[server.uuid] = True


def _sweep_builds(
    context: Any, entries: Sequence[claim_journal.Entry]
) -> None:
    found = servers.look_up(context, {e.instance_uuid for e in entries})
    dead = {
        entry.instance_uuid
        for entry in entries
        if _is_dead_build(entry, found[entry.instance_uuid])
    }
    for instance_uuid in dead:
        if allocations.delete(context, instance_uuid):
            LOG.info('Freed the claim of failed build %s', instance_uuid)


def _is_dead_build(entry: claim_journal.Entry, server: servers.Server) -> bool:
    if not server.tracked:
        return entry.facts.tracked  # Only deletion takes its mapping away.
    if not server.reachable:
        return False
    # ERROR alone is no proof: an operator may set it during a build.
    was_failed_by_conductor = (
        entry.state == claim_journal.ABANDONED
        and server.vm_state == 'error'
        and not (server.host or server.task_state or server.move)
    )
    return server.is_buried or server.deleted or was_failed_by_conductor


def _sweep_moves(context: Any, entries: Iterable[claim_journal.Entry]) -> None:
    for entry in entries:
        if not entry.facts.tracked:
            continue
        name = requests.lease_name(entry.instance_uuid)
        with contextlib.suppress(*_BUSY), leases.hold(name, wait=0):
            # A copy of the request may have confirmed it since it was read.
            if not any(
                (now.id, now.state) == (entry.id, entry.state)
                for now in claim_journal.of_servers([entry.instance_uuid])
            ):
                continue
            if entry.facts.hand_back:
                hand_back_source(context, entry.instance_uuid, entry.facts)
            else:
                free_destination(
                    context,
                    entry.instance_uuid,
                    entry.facts,
                    must_be_idle=True,
                )


def _own_tree(context: Any, server: servers.Server) -> set[str]:
    if not server.host or not server.cell_uuid:
        return set()
    nodes = servers.NODES
    query = sa.select(nodes.c.uuid).where(
        nodes.c.deleted == 0, nodes.c.hypervisor_hostname == server.nodename
    )
    answers = servers.ask_cells(
        context, lambda _, conn: conn.execute(query).all(), [server.cell_uuid]
    )
    if not answers:
        raise errors.PlacementUnavailable(
            f'cell {server.cell_uuid} did not answer'
        )
    client = placement.Client()
    return {
        provider['uuid']
        for node in answers[server.cell_uuid]
        for provider in client.read(
            context, f'/resource_providers?in_tree={node.uuid}'
        )['resource_providers']
    }
