"""Turns choices into claims: journal, then placement, then the checks."""

from __future__ import annotations

from collections.abc import Sequence
import itertools
import json
from typing import Any, Mapping
import uuid

from nova import objects

from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.claims import groups
from nova_saferaces.claims import release
from nova_saferaces.claims import rules
from nova_saferaces.cloud import allocations
from nova_saferaces.db import claim_journal
from nova_saferaces.scheduler import alternates
from nova_saferaces.scheduler import attempt as attempts
from nova_saferaces.scheduler.phases import existing_claims

Standings = Mapping[str, existing_claims.Standing]

# A write fails if any of its providers changes meanwhile, and placement's own
# retry gets through only for a single provider.
_BATCH = 5


def reserve(
    attempt: attempts.Attempt,
    standings: Standings,
    choices: Sequence[alternates.Choice],
    version: str | None,
) -> list[claim_journal.Entry]:
    """Show the choices to other requests, and to this one's duplicates."""
    group = groups.group_of(attempt.request.spec)
    write_id = uuid.uuid4().hex
    primitives: dict[int, Any] = {}

    def primitive(host: Any, candidate: Any) -> Any:
        if id(candidate) not in primitives:
            primitives[id(candidate)] = objects.Selection.from_host_state(
                host, candidate, version
            ).obj_to_primitive()
        return primitives[id(candidate)]

    entries = []
    for choice in choices:
        standing = standings[choice.instance_uuid]
        facts = attempt.request.facts(
            standing.server,
            kept=standing.kept,
            host=choice.host.host,
            nodename=choice.host.nodename,
            node_uuid=choice.host.uuid,
            claim=allocations.amounts_of(choice.candidate),
            group=group.uuid if group else None,
            demand=choice.demand,
        )
        answer = json.dumps([primitive(*option) for option in choice.options])
        entries.append(
            claim_journal.Entry(
                write_id,
                choice.instance_uuid,
                claim_journal.PENDING,
                facts,
                answer,
            )
        )
    claim_journal.add(entries, attempt.held)
    return entries


def claim(
    attempt: attempts.Attempt,
    standings: Standings,
    entries: Sequence[claim_journal.Entry],
) -> None:
    """Write the claims in batches, and add them to `attempt.unconfirmed`.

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
            _write(attempt, standings, batch)
        except errors.WriteRefused as refusal:
            metrics.count(metrics.CONFLICT)
            if len(batch) > 1:
                batches[:0] = [[entry] for entry in batch]
                continue
            refused += batch
            cause = f'placement refused: {refusal}'
            attempt.note_refusal(str(refusal), batch[0].facts.claim)
        except errors.ConcurrentChange:
            metrics.count(metrics.CONFLICT)
            claim_journal.remove(itertools.chain(refused, batch, *batches))
            attempt.thorough = True
            raise errors.StartOver('a server holds allocations') from None
        except errors.PlacementUnavailable:
            claim_journal.remove(itertools.chain(refused, *batches))
            raise
        else:
            attempt.unconfirmed += batch
    if refused:
        claim_journal.remove(refused)
        raise errors.StartOver(cause)


def _write(
    attempt: attempts.Attempt,
    standings: Standings,
    entries: Sequence[claim_journal.Entry],
) -> None:
    request = attempt.request
    changes = [
        rules.addition(
            entry.instance_uuid,
            standings[entry.instance_uuid].held,
            entry.facts.claim,
        )
        for entry in entries
    ]
    allocations.write(
        request.context, changes, request.owner, attempt.check_leases
    )


def check_group(attempt: attempts.Attempt, members: groups.Members) -> None:
    """Undo the claims if a member that we could not see got there first."""
    rivals = set()
    nodes = {(e.facts.host, e.facts.node_uuid) for e in attempt.unconfirmed}
    for host, node in nodes:
        rivals |= members.rivals_on(str(host), str(node))
    if rivals:
        metrics.count(metrics.CONFLICT)
        undo(attempt)
        attempt.suspects |= rivals
        raise errors.StartOver(f'group members {sorted(rivals)} came first')


def confirm(attempt: attempts.Attempt) -> None:
    """Make the claims final, unless the conductor stopped waiting.

    The conductor records that before it reads placement, and we wrote to
    placement before reading this: one of us sees the other.
    """
    if attempt.unconfirmed:
        existing_claims.check_still_wanted(attempt.request)
        claim_journal.set_state(
            attempt.unconfirmed, claim_journal.CLAIMED, attempt.held
        )


def undo(attempt: attempts.Attempt) -> None:
    """Take back the unconfirmed claims, of which no caller has been told."""
    context = attempt.request.context
    entries, attempt.unconfirmed = attempt.unconfirmed, []
    for entry in entries:
        # Without the lease, a duplicate may have confirmed this very claim.
        attempt.held[0].check()
        if entry.facts.is_move:
            release.take_back(context, entry.instance_uuid, entry.facts)
        else:
            allocations.delete(context, entry.instance_uuid)
    claim_journal.remove(entries)
