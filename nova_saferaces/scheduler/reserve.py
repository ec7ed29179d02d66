"""Chooses hosts and journals them, so that a burst does not herd."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
import contextlib
import random
import threading
import time
from typing import Any

from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import metrics
from nova_saferaces.claims import inflight
from nova_saferaces.db import journal
from nova_saferaces.scheduler import alternates
from nova_saferaces.scheduler import attempt as attempts
from nova_saferaces.scheduler import choose
from nova_saferaces.scheduler import commit
from nova_saferaces.scheduler import leftovers
from nova_saferaces.scheduler import outcomes
from nova_saferaces.scheduler import snapshot as snapshots
from nova_saferaces.scheduler import turns

CONF = cfg.CONF

# A site's own filter may be slow without using the CPU, and must not hold up
# the rest of its worker's requests for longer than this.
_TURN_WAIT_FOR_SITE_PLUGINS = 3
# A request for more servers would keep the turn too long.
_MOST_SERVERS_IN_TURN = 10
# After this many rounds and seconds, placement arbitrates.
_GIVE_WAY_ROUNDS = 3
_GIVE_WAY_SECONDS = 5


class Reserver:
    """One per scheduler worker."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._choosing = threading.Lock()
        self._workers = turns.AmongWorkers()
        self._shelf = leftovers.Shelf()

    def reserve(
        self,
        attempt: attempts.Attempt,
        unplaced: commit.Standings,
        snapshot: snapshots.Snapshot,
    ) -> tuple[list[alternates.Choice], list[journal.Entry]]:
        """Choose, and choose again if another request took the same host."""
        in_flight = snapshot.in_flight
        version = snapshot.candidates.version
        if not in_flight or not conf.is_on('count_claims_in_flight'):
            choices = self._choose(attempt, snapshot)
            return choices, commit.reserve(attempt, unplaced, choices, version)
        is_alone = not self._choosing.locked()
        with self._turn(snapshot), self._shelf.lent_to(snapshot):
            deadline = time.monotonic() + _GIVE_WAY_SECONDS
            rounds_left = _GIVE_WAY_ROUNDS
            while True:
                # Looking first only saves a round; the look after decides.
                if not (is_alone and in_flight.is_quiet()):
                    in_flight.refresh()
                choices = self._choose(attempt, snapshot)
                began = time.monotonic()
                entries = commit.reserve(attempt, unplaced, choices, version)
                now = time.monotonic()
                spent = (rounds_left <= 0, now > deadline)
                # A large request would lose nearly every round, at great cost.
                is_last = all(spent) if _is_small(snapshot) else any(spent)
                if is_last or not _has_rival(in_flight, entries, now - began):
                    return choices, entries
                journal.remove(entries)
                metrics.count(metrics.CONFLICT)
                is_alone, rounds_left = False, rounds_left - 1
                time.sleep(random.uniform(0, min(now - began, 0.1)))

    def _choose(
        self, attempt: attempts.Attempt, snapshot: snapshots.Snapshot
    ) -> list[alternates.Choice]:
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
        has_turn = _is_small(snapshot) and self._take_turn(snapshot.is_pure)
        # Other workers could use other cores, and wait only for a brief one.
        is_brief = has_turn and snapshot.is_pure and len(snapshot.placing) == 1
        try:
            with (
                self._workers.turn() if is_brief else contextlib.nullcontext()
            ):
                yield
        finally:
            if has_turn:
                self._choosing.release()

    def _take_turn(self, is_pure: bool) -> bool:
        if not is_pure:
            return self._choosing.acquire(timeout=_TURN_WAIT_FOR_SITE_PLUGINS)
        # Any longer, and the heartbeats that we read would look like deaths.
        margin = CONF.service_down_time - CONF.report_interval
        if not self._choosing.acquire(timeout=max(1, margin / 2)):
            raise outcomes.StartOver('the hosts were read too long ago')
        return True


def _is_small(snapshot: snapshots.Snapshot) -> bool:
    return len(snapshot.placing) <= _MOST_SERVERS_IN_TURN


def _has_rival(
    in_flight: inflight.InFlight,
    entries: Sequence[journal.Entry],
    write_time: float,
) -> bool:
    """Whether a choice that did not see ours has taken one of our hosts.

    One that was made after our write will see it, and give way itself.
    """
    nodes = {entry.facts.node_uuid for entry in entries}
    servers = {entry.instance_uuid for entry in entries}
    new = in_flight.refresh()
    ours = entries[0].write_id
    our_age = next((e.age for e in new if e.write_id == ours), 0)
    return any(
        other.facts.node_uuid in nodes
        and other.instance_uuid not in servers
        and (
            other.state != journal.PENDING or other.age >= our_age - write_time
        )
        for other in new
    )
