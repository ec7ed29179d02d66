"""Chooses hosts, and writes the choice to the claim journal as pending.

A request writes its choice and then reads the journal again, so of two that
chose at once at least one sees the other. It gives way and chooses again,
which costs little because placement has not been told yet.
"""

from __future__ import annotations

from collections.abc import Sequence
import json
import random
import time
from typing import NamedTuple
import uuid

from nova import objects

from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.claims import groups
from nova_saferaces.cloud import allocations
from nova_saferaces.db import claim_journal
from nova_saferaces.db.claim_journal import Entry
from nova_saferaces.scheduler import choose
from nova_saferaces.scheduler import interfaces
from nova_saferaces.scheduler import turns
from nova_saferaces.scheduler.candidates import offers
from nova_saferaces.scheduler.host_manager import HostManager
from nova_saferaces.scheduler.phases import refuse
from nova_saferaces.scheduler.rankings import Ranking
from nova_saferaces.scheduler.scheduling import Scheduling
from nova_saferaces.scheduler.scheduling import Servers
from nova_saferaces.scheduler.snapshot import News
from nova_saferaces.scheduler.snapshot import Snapshot

# After both this many rounds and seconds, a request stops giving way.
_GIVE_WAY_ROUNDS = 3
_GIVE_WAY_SECONDS = 5


class _Decision(NamedTuple):
    entries: list[Entry]
    #: Of the chosen hosts and of their alternates.
    candidates: list[offers.AllocationRequest]


class Decider:
    def __init__(
        self, host_manager: HostManager, ranker: interfaces.Ranker
    ) -> None:
        self._ranker = ranker
        self._turns = turns.Turns(host_manager.runs_site_code)
        self._skips_unmapped = host_manager.switches.exhaustive_search
        self._spreads_alternates = host_manager.switches.spread_alternates

    def decide(
        self, scheduling: Scheduling, unplaced: Servers, snapshot: Snapshot
    ) -> list[Entry]:
        try:
            if snapshot.in_flight:
                decision = self._choose_in_turn(scheduling, unplaced, snapshot)
            else:
                decision = self._choose(scheduling, unplaced, snapshot)
                claim_journal.add(decision.entries, scheduling.held_leases)
        except choose.NoHostFits as cause:
            _note(scheduling, snapshot, dict.fromkeys(unplaced, cause.ranking))
            raise refuse.verdict(
                scheduling, snapshot, self._ranker, cause
            ) from None
        if not snapshot.search.still_offers(decision.candidates):
            claim_journal.remove(decision.entries)
            metrics.count(metrics.STALE_VIEW_CORRECTED)
            raise errors.StartOver('predicted candidates are out of date')
        return decision.entries

    def _choose_in_turn(
        self, scheduling: Scheduling, unplaced: Servers, snapshot: Snapshot
    ) -> _Decision:
        """Choose until no other request has made a clashing choice."""
        is_hard = groups.is_hard(scheduling.group)
        is_alone, arrived = self._turns.is_free, time.monotonic()
        with self._turns.turn(len(unplaced)):
            deadline = time.monotonic() + _GIVE_WAY_SECONDS
            rounds_left, in_flight = _GIVE_WAY_ROUNDS, snapshot.in_flight
            while True:
                # Only saves a round; safety rests on the read after the write.
                if not (is_alone and in_flight and in_flight.is_quiet()):
                    snapshot.catch_up()
                decision = self._choose(scheduling, unplaced, snapshot)
                ours, began = decision.entries, time.monotonic()
                claim_journal.add(ours, scheduling.held_leases)
                now = time.monotonic()
                is_last = rounds_left <= 0 and now > deadline
                news = snapshot.catch_up()
                # Both give way, since a hard policy cannot rest on timing.
                if is_hard and _clashing_members(snapshot, ours, news):
                    if is_last:
                        claim_journal.remove(ours)
                        raise errors.StartOver('members keep coming first')
                elif (
                    is_last
                    or not self._turns.may_repeat(len(ours), now - arrived)
                    or not _has_rival(snapshot, ours, news, now - began)
                ):
                    return decision
                claim_journal.remove(ours)
                metrics.count(metrics.CONFLICT)
                scheduling.setbacks.append(
                    f'Gave {ours[0].facts.host} up to another request'
                )
                is_alone, rounds_left = False, rounds_left - 1
                time.sleep(random.uniform(0, min(now - began, 0.1)))

    def _choose(
        self, scheduling: Scheduling, unplaced: Servers, snapshot: Snapshot
    ) -> _Decision:
        request, members = scheduling.request, snapshot.members
        if members and members.is_in_dispute and not request.is_forced:
            raise errors.StartOver('members have chosen different hosts')
        # Only a first build needs its host to be mapped to a cell.
        needs_mapping = self._skips_unmapped and not request.is_move
        while True:
            draft = snapshot.draft(scheduling.counts_other_claims)
            with self._ranker.working_copies(draft) as hosts:
                choices = choose.choose(
                    self._ranker,
                    draft,
                    hosts,
                    list(unplaced),
                    scheduling.alternate_count,
                    self._spreads_alternates,
                )
                entries = _as_entries(
                    scheduling, unplaced, choices, snapshot.candidates.version
                )
            scheduling.notified_spec = draft.spec
            made = {each.instance_uuid: each.ranking for each in choices}
            _note(scheduling, snapshot, made)
            options = [each for choice in choices for each in choice.options]
            names = [option.host.host for option in options]
            if not (needs_mapping and snapshot.drop_unmapped(names)):
                return _Decision(entries, [o.candidate for o in options])


def _note(
    scheduling: Scheduling, snapshot: Snapshot, made: dict[str, Ranking]
) -> None:
    offered = {
        'placement': len(snapshot.hosts.states),
        'claims in flight': snapshot.hosts_with_room,
    }
    for ranking in made.values():
        ranking.offered = offered
    scheduling.rankings.update(made)
    scheduling.is_predicted = snapshot.search.may_overlook


def _as_entries(
    scheduling: Scheduling,
    unplaced: Servers,
    choices: Sequence[choose.Choice],
    version: str | None,
) -> list[Entry]:
    """Each carries its Selections, so that a duplicate gets the same ones."""
    write_id, entries = uuid.uuid4().hex, []
    primitives: dict[int, object] = {}

    def primitive(option: choose.Option) -> object:
        if id(option.candidate) not in primitives:
            selection = objects.Selection.from_host_state(*option, version)
            primitives[id(option.candidate)] = selection.obj_to_primitive()
        return primitives[id(option.candidate)]

    for choice in choices:
        server = unplaced[choice.instance_uuid]
        host, candidate = choice.options[0]
        facts = scheduling.request.facts(
            server.record,
            kept=server.kept,
            host=host.host,
            nodename=host.nodename,
            node_uuid=host.uuid,
            claim=allocations.amounts_of(candidate),
            group=scheduling.group.uuid if scheduling.group else None,
            demand=choice.demand,
        )
        answer = json.dumps(list(map(primitive, choice.options)))
        state = claim_journal.PENDING
        entries.append(
            Entry(write_id, choice.instance_uuid, state, facts, answer)
        )
    return entries


def _has_rival(
    snapshot: Snapshot, ours: Sequence[Entry], news: News, write_time: float
) -> bool:
    """Whether a choice that did not see ours is a reason to choose again.

    One that was made after our write will see it, and give way itself.
    """
    rivals = _clashing_members(snapshot, ours, news)
    if snapshot.counts_claims:
        nodes = {entry.facts.node_uuid for entry in ours}
        rivals += [
            other
            for other in news.entries
            if other.facts.node_uuid in nodes
            and other.instance_uuid not in snapshot.placing
        ]
    write_id = ours[0].write_id
    our_age = next((e.age for e in news.entries if e.write_id == write_id), 0)
    return any(
        other.state != claim_journal.PENDING
        or other.age >= our_age - write_time
        for other in rivals
    )


def _clashing_members(
    snapshot: Snapshot, ours: Sequence[Entry], news: News
) -> list[Entry]:
    members = snapshot.members
    return [
        other
        for other in news.of_members
        if members
        and any(members.clash(e.facts.host, other.facts.host) for e in ours)
    ]
