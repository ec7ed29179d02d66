"""Writes the journalled choices to placement, checks and confirms them."""

from __future__ import annotations

from collections.abc import Sequence
import functools
import itertools
from typing import List

from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces import threads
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
# Placement spends about 10 ms on each server, in one of its workers.
_WRITES_AT_ONCE = 3

_Batch = List[claim_journal.Entry]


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
    unwritten: list[claim_journal.Entry] = []
    refusal: BaseException | None = None
    failure: BaseException | None = None
    while batches and not failure:
        for batch, error in _write_next(scheduling, servers, batches):
            if not error:
                scheduling.unconfirmed += batch
                for entry in batch:
                    servers[entry.instance_uuid].entry = entry
            elif isinstance(error, errors.ConcurrentChange):
                metrics.count(metrics.CONFLICT)
                unwritten += batch
                scheduling.reads_all_allocations = True
                failure = failure or errors.StartOver(
                    'a server holds allocations'
                )
            elif not isinstance(error, errors.WriteRefused):
                failure = error
            elif len(batch) > 1:
                metrics.count(metrics.CONFLICT)
                batches[:0] = [[entry] for entry in batch]
            else:
                metrics.count(metrics.CONFLICT)
                unwritten += batch
                scheduling.note_refusal(str(error), batch[0].facts.claim)
                refusal = errors.StartOver(f'placement refused: {error}')
    if error := failure or refusal:
        claim_journal.remove(itertools.chain(unwritten, *batches))
        raise error


def _write_next(
    scheduling: Scheduling, servers: Servers, batches: list[_Batch]
) -> list[tuple[_Batch, BaseException | None]]:
    """Take batches off the list and write them at once. Waits for them all."""
    taken = [batches.pop(0)]
    # The first goes alone: it shows whether a duplicate has claimed already.
    for share in range(_WRITES_AT_ONCE - 1, 0, -1):
        # Far apart in the list, since writes that share a provider conflict.
        index = len(batches) * share // _WRITES_AT_ONCE
        if scheduling.unconfirmed and batches:
            if _providers(batches[index]).isdisjoint(_providers(*taken)):
                taken.append(batches.pop(index))
    write = functools.partial(_write, scheduling, servers)
    others = [threads.start(functools.partial(write, b)) for b in taken[1:]]
    ours = threads.run_here(functools.partial(write, taken[0]))
    return [(b, f.exception()) for b, f in zip(taken, [ours, *others])]


def _providers(*batches: _Batch) -> set[str]:
    return {p for b in batches for entry in b for p in entry.facts.claim}


def _write(scheduling: Scheduling, servers: Servers, entries: _Batch) -> None:
    request = scheduling.request
    request.context.update_store()  # For the request ID in log lines.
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
