"""Chooses hosts and journals them, so that a burst does not herd."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
import contextlib
import itertools
import threading
import time
from typing import Any

from nova_saferaces import conf
from nova_saferaces import metrics
from nova_saferaces.claims import inflight
from nova_saferaces.db import journal
from nova_saferaces.scheduler import alternates
from nova_saferaces.scheduler import attempt as attempts
from nova_saferaces.scheduler import choose
from nova_saferaces.scheduler import commit
from nova_saferaces.scheduler import snapshot as snapshots

# How long a request waits for others in its worker to choose. A site's own
# filter may be slow without using the CPU, and must not hold up the rest.
_TURN_WAIT = 60
_TURN_WAIT_FOR_SITE_PLUGINS = 3
# A request for more servers would keep the turn too long.
_MOST_SERVERS_IN_TURN = 10
# After both this many rounds and seconds, placement arbitrates.
_GIVE_WAY_ROUNDS = 3
_GIVE_WAY_SECONDS = 5


class Reserver:
    """One per scheduler worker."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._choosing = threading.Lock()

    def reserve(
        self,
        attempt: attempts.Attempt,
        unplaced: commit.Standings,
        snapshot: snapshots.Snapshot,
    ) -> tuple[list[alternates.Choice], list[journal.Entry]]:
        """Choose, and choose again if another request took the same host."""

        def choose_and_journal() -> Any:
            choices = self._choose(attempt, snapshot)
            version = snapshot.candidates.version
            return choices, commit.reserve(attempt, unplaced, choices, version)

        in_flight = snapshot.in_flight
        if not in_flight or not conf.is_on('count_claims_in_flight'):
            return choose_and_journal()
        is_alone = not self._choosing.locked()
        with self._turn(snapshot):
            deadline = time.monotonic() + _GIVE_WAY_SECONDS
            rounds = itertools.count(1)
            while True:
                # Looking first only saves a round; the look after decides.
                if not (is_alone and in_flight.is_quiet()):
                    in_flight.refresh()
                is_alone = False
                choices, entries = choose_and_journal()
                is_last = (
                    next(rounds) > _GIVE_WAY_ROUNDS
                    and time.monotonic() > deadline
                )
                if is_last or not _has_earlier_rival(in_flight, entries):
                    return choices, entries
                journal.remove(entries)
                metrics.count(metrics.CONFLICT)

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
                and snapshot.drop_unmapped(names)
            ):
                return choices

    @contextlib.contextmanager
    def _turn(self, snapshot: snapshots.Snapshot) -> Iterator[None]:
        # Choosing is CPU-bound, so taking turns costs a worker nothing and
        # saves its requests from all picking the same host.
        wait = _TURN_WAIT if snapshot.is_pure else _TURN_WAIT_FOR_SITE_PLUGINS
        is_small = len(snapshot.placing) <= _MOST_SERVERS_IN_TURN
        has_turn = is_small and self._choosing.acquire(timeout=wait)
        try:
            yield
        finally:
            if has_turn:
                self._choosing.release()


def _has_earlier_rival(
    in_flight: inflight.InFlight, entries: Sequence[journal.Entry]
) -> bool:
    """Whether a choice that we did not see has taken one of our hosts."""
    nodes = {entry.facts.node_uuid for entry in entries}
    servers = {entry.instance_uuid for entry in entries}
    new = in_flight.refresh()
    ours = entries[0].write_id
    our_age = next((e.age for e in new if e.write_id == ours), 0)
    return any(
        other.facts.node_uuid in nodes
        and other.instance_uuid not in servers
        # A later one will see ours and give way, unless it has looked already.
        and (other.state != journal.PENDING or other.age >= our_age)
        for other in new
    )
