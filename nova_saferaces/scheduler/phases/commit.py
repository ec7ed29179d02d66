"""Writes the journalled choices to placement, checks and confirms them."""

from __future__ import annotations

from collections.abc import Sequence
import itertools

from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.claims import groups
from nova_saferaces.claims import rules
from nova_saferaces.cloud import allocations
from nova_saferaces.db import claim_journal
from nova_saferaces.scheduler.phases import existing_claims
from nova_saferaces.scheduler.scheduling import Scheduling
from nova_saferaces.scheduler.scheduling import Servers

# A write fails if any of its providers changes meanwhile, and placement's own
# retry gets through only for a single provider.
_BATCH = 5


def claim(
    scheduling: Scheduling,
    servers: Servers,
    entries: Sequence[claim_journal.Entry],
) -> None:
    """Write the claims in batches, and add them to `scheduling.unconfirmed`.

    Raises StartOver unless all landed. If a write's outcome is unknown, its
    entries stay pending.
    """
    by_node = sorted(entries, key=lambda entry: str(entry.facts.node_uuid))
    batches = [by_node[n : n + _BATCH] for n in range(0, len(entries), _BATCH)]
    refused: list[claim_journal.Entry] = []
    cause = ''
    while batches:
        batch = batches.pop(0)
        try:
            _write(scheduling, servers, batch)
        except errors.WriteRefused as refusal:
            metrics.count(metrics.CONFLICT)
            if len(batch) > 1:
                batches[:0] = [[entry] for entry in batch]
                continue
            refused += batch
            cause = f'placement refused: {refusal}'
            scheduling.note_refusal(str(refusal), batch[0].facts.claim)
        except errors.ConcurrentChange:
            metrics.count(metrics.CONFLICT)
            claim_journal.remove(itertools.chain(refused, batch, *batches))
            scheduling.reads_all_allocations = True
            raise errors.StartOver('a server holds allocations') from None
        except errors.PlacementUnavailable:
            claim_journal.remove(itertools.chain(refused, *batches))
            raise
        else:
            scheduling.unconfirmed += batch
            for entry in batch:
                servers[entry.instance_uuid].entry = entry
    if refused:
        claim_journal.remove(refused)
        raise errors.StartOver(cause)


def _write(
    scheduling: Scheduling,
    servers: Servers,
    entries: Sequence[claim_journal.Entry],
) -> None:
    request = scheduling.request
    changes = [
        rules.addition(
            entry.instance_uuid,
            servers[entry.instance_uuid].held,
            entry.facts.claim,
        )
        for entry in entries
    ]
    allocations.write(
        request.context, changes, request.owner, scheduling.check_leases
    )


def check_group(
    scheduling: Scheduling, members: groups.Members | None
) -> None:
    """Undo the claims if a member that we could not see got there first."""
    if not members:
        return
    rivals = set()
    nodes = {(e.facts.host, e.facts.node_uuid) for e in scheduling.unconfirmed}
    for host, node in nodes:
        rivals |= members.rivals_on(str(host), str(node))
    if rivals:
        metrics.count(metrics.CONFLICT)
        scheduling.undo_claims()
        scheduling.unjournalled_members |= rivals
        raise errors.StartOver(f'group members {sorted(rivals)} came first')


def confirm(scheduling: Scheduling) -> None:
    """Make the claims final, unless the conductor stopped waiting.

    The conductor records that before it reads placement, and we wrote to
    placement before reading this: one of us sees the other.
    """
    if scheduling.unconfirmed:
        existing_claims.check_still_wanted(scheduling.request)
        claim_journal.set_state(
            scheduling.unconfirmed,
            claim_journal.CLAIMED,
            scheduling.held_leases,
        )
        scheduling.unconfirmed = []
