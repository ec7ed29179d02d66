"""Writes the journalled choices to placement, checks and confirms them."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from concurrent import futures
import functools
import itertools
import math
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
    batches = _in_batches(entries)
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


def _in_batches(entries: Sequence[claim_journal.Entry]) -> list[_Batch]:
    """The UUIDs of the first batch separate ranges that can go at once."""
    ordered = sorted(entries, key=lambda entry: entry.instance_uuid)
    others = max(0, len(ordered) - _BATCH)
    size = _BATCH * math.ceil(others / _BATCH / _WRITES_AT_ONCE) or 1
    start = _BATCH - math.ceil(others / size)
    batches = [ordered[:start]]
    for index in range(start, len(ordered), size + 1):
        separator, *part = ordered[index : index + size + 1]
        batches[0].append(separator)
        part.sort(key=lambda entry: str(entry.facts.node_uuid))
        batches += [part[n : n + _BATCH] for n in range(0, len(part), _BATCH)]
    return batches


def _write_next(
    scheduling: Scheduling, servers: Servers, batches: list[_Batch]
) -> list[tuple[_Batch, BaseException | None]]:
    """Take batches off the list and write them at once. Waits for them all."""
    write = functools.partial(_write, scheduling, servers)
    landed = sorted(entry.instance_uuid for entry in scheduling.unconfirmed)
    writes: list[tuple[_Batch, futures.Future[None]]] = []
    ours = batches.pop(0)
    locked = _locks(ours, landed)
    for batch in batches[:]:
        if len(writes) + 1 == _WRITES_AT_ONCE:
            break
        if locked.isdisjoint(locks := _locks(batch, landed)):
            try:
                future = threads.start(functools.partial(write, batch))
            except RuntimeError:  # The process has no thread to spare.
                break
            writes.append((batch, future))
            batches.remove(batch)
            locked |= locks
    writes.append((ours, threads.run_here(functools.partial(write, ours))))
    return [(batch, future.exception()) for batch, future in writes]


def _locks(batch: _Batch, landed: Sequence[str]) -> set[object]:
    """Its providers, and the gaps among `landed` that its servers fall into.

    In MySQL, a write locks the gap around each new consumer in an index. Two
    that lock the same gap deadlock, and placement then sleeps for a second.
    """
    gaps = (bisect.bisect(landed, entry.instance_uuid) for entry in batch)
    return {*gaps, *(p for entry in batch for p in entry.facts.claim)}


def _write(scheduling: Scheduling, servers: Servers, entries: _Batch) -> None:
    request = scheduling.request
    request.context.update_store()  # For the request ID in log lines.
    changes = [
        rules.addition(
            e.instance_uuid, servers[e.instance_uuid].held, e.facts.claim
        )
        for e in entries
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
