"""Chooses hosts and journals them, so that a burst does not herd."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
import contextlib
import random
import time
from typing import Any

from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.claims import groups
from nova_saferaces.db import claim_journal
from nova_saferaces.scheduler import alternates
from nova_saferaces.scheduler import attempt as attempts
from nova_saferaces.scheduler import choose
from nova_saferaces.scheduler import snapshot as snapshots
from nova_saferaces.scheduler import turns
from nova_saferaces.scheduler.fastpath import leftovers
from nova_saferaces.scheduler.phases import commit

CONF = cfg.CONF

# A request for more servers would keep the turn too long.
_MOST_SERVERS_IN_TURN = 10
# After this many rounds and seconds, placement arbitrates.
_GIVE_WAY_ROUNDS = 3
_GIVE_WAY_SECONDS = 5
# A site's own filter may wait for I/O, which Nova does for many requests at
# once. With one, this is all the time spent on turns and on giving way.
_SITE_PLUGIN_PATIENCE = 1


class Reserver:
    """One per scheduler worker."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._threads = turns.AmongThreads()
        self._workers = turns.AmongWorkers()
        self._shelf = leftovers.Shelf()

    def reserve(
        self,
        attempt: attempts.Attempt,
        unplaced: commit.Standings,
        snapshot: snapshots.Snapshot,
    ) -> tuple[list[alternates.Choice], list[claim_journal.Entry]]:
        """Choose, and choose again if another request took the same host."""
        in_flight = snapshot.in_flight
        version = snapshot.candidates.version
        if not in_flight:
            choices = self._choose(attempt, snapshot)
            return choices, commit.reserve(attempt, unplaced, choices, version)
        is_alone = not self._threads.is_taken
        arrived = time.monotonic()
        with self._turn(snapshot), self._shelf.lent_to(snapshot):
            deadline = time.monotonic() + _GIVE_WAY_SECONDS
            rounds_left = _GIVE_WAY_ROUNDS
            while True:
                # Looking first only saves a round; the look after decides.
                if not (is_alone and in_flight.is_quiet()):
                    snapshot.catch_up()
                choices = self._choose(attempt, snapshot)
                began = time.monotonic()
                entries = commit.reserve(attempt, unplaced, choices, version)
                now = time.monotonic()
                is_last = rounds_left <= 0 and now > deadline
                is_too_slow = not snapshot.is_pure and (
                    now - arrived > _SITE_PLUGIN_PATIENCE
                )
                news = snapshot.catch_up()
                if _may_break_policy(snapshot, entries, news):
                    if is_last:
                        claim_journal.remove(entries)
                        raise errors.StartOver('members keep coming first')
                # A large request would lose nearly every round, at great cost.
                elif (
                    is_last
                    or is_too_slow
                    or not _is_small(snapshot)
                    or not _has_rival(snapshot, entries, news, now - began)
                ):
                    return choices, entries
                claim_journal.remove(entries)
                metrics.count(metrics.CONFLICT)
                is_alone, rounds_left = False, rounds_left - 1
                time.sleep(random.uniform(0, min(now - began, 0.1)))

    def _choose(
        self, attempt: attempts.Attempt, snapshot: snapshots.Snapshot
    ) -> list[alternates.Choice]:
        members = snapshot.members
        if members and members.is_in_dispute and not attempt.request.is_forced:
            raise errors.StartOver('members have chosen different hosts')
        while True:
            draft = snapshot.draft(attempt.counts_others)
            choices = choose.choose(
                self._manager,
                draft,
                list(snapshot.placing),
                attempt.alternates,
            )
            attempt.spec = draft.spec
            names = [h.host for choice in choices for h, _ in choice.options]
            if not (
                conf.is_on('exhaustive_search')
                # Only a first build needs its host to be mapped to a cell.
                and not attempt.request.is_move
                and snapshot.drop_unmapped(names)
            ):
                return choices

    @contextlib.contextmanager
    def _turn(self, snapshot: snapshots.Snapshot) -> Iterator[None]:
        # Choosing is CPU-bound, so taking turns costs a worker nothing and
        # saves its requests from all picking the same host.
        with contextlib.ExitStack() as stack:
            if _is_small(snapshot):
                # Any longer, and the heartbeats read would look like deaths.
                margin = CONF.service_down_time - CONF.report_interval
                wait = max(1, margin / 2)
                if not snapshot.is_pure:
                    wait = _SITE_PLUGIN_PATIENCE
                stack.enter_context(self._threads.turn(wait))
            # Other workers could use other cores, so theirs must be brief.
            if snapshot.is_pure and len(snapshot.placing) == 1:
                stack.enter_context(self._workers.turn())
            yield


def _is_small(snapshot: snapshots.Snapshot) -> bool:
    return len(snapshot.placing) <= _MOST_SERVERS_IN_TURN


def _may_break_policy(
    snapshot: snapshots.Snapshot,
    ours: Sequence[claim_journal.Entry],
    news: snapshots.News,
) -> bool:
    """Then both give way, since a hard policy cannot rest on timing."""
    members = snapshot.members
    return bool(members and groups.is_hard(members.group)) and any(
        _clashes(snapshot, ours, other) for other in news.of_members
    )


def _has_rival(
    snapshot: snapshots.Snapshot,
    ours: Sequence[claim_journal.Entry],
    news: snapshots.News,
    write_time: float,
) -> bool:
    """Whether a choice that did not see ours is a reason to choose again.

    One that was made after our write will see it, and give way itself.
    """
    nodes = {entry.facts.node_uuid for entry in ours}
    rivals = [e for e in news.of_members if _clashes(snapshot, ours, e)]
    if conf.is_on('count_claims_in_flight'):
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


def _clashes(
    snapshot: snapshots.Snapshot,
    ours: Sequence[claim_journal.Entry],
    other: claim_journal.Entry,
) -> bool:
    members = snapshot.members
    return members is not None and any(
        members.clash(entry.facts.host, other.facts.host) for entry in ours
    )
