"""Lets requests of one shape share placement's recent answer.

Only hosts that gained something can be overlooked. Room that was lost is in
the journal or is refused by placement; traits and aggregates are checked
again for the hosts that are chosen.
"""

from __future__ import annotations

from collections.abc import Sequence
import math
import threading
import time
from typing import Any, Callable

from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces.scheduler import background
from nova_saferaces.scheduler.candidates import offers as candidates_module

CONF = cfg.CONF

#: With fewer providers a query costs no more than checking its answer.
MIN_PROVIDERS = 50
# Each server's hosts cost calls to check; a larger request asks anew.
_MAX_SERVERS = 3
# In all the answers that a worker keeps. Each takes a few kilobytes.
_MAX_PROVIDERS = 30000

#: Told whether other requests may wait for the answer.
Ask = Callable[[bool], candidates_module.Candidates]


def window(server_count: int) -> float:
    """How old an answer this request may use, in seconds."""
    allowed = (
        server_count <= _MAX_SERVERS
        and conf.is_on('verify_aggregates')
        and conf.is_on('count_claims_in_flight')
    )
    return float(CONF.saferaces.candidate_reuse) if allowed else 0


class _Slot:
    """One query to placement, which is under way once this is made."""

    def __init__(
        self, context: Any, aggregates: Any, ask: Ask, may_be_shared: bool
    ) -> None:
        self.aggregates = aggregates
        self._may_be_shared = may_be_shared
        self.asked_at = time.monotonic()
        # Age counts from here, or the answers that take placement longest,
        # and are most worth keeping, would be too old on arrival.
        self._answered_at = math.inf
        self.size = 1
        #: The answer, if it has come and can serve others.
        self.candidates: candidates_module.Candidates | None = None
        self.answer = background.start(context, lambda: self._keep(ask))

    def _keep(self, ask: Ask) -> candidates_module.Candidates:
        try:
            answer = ask(self._may_be_shared)
            self.size = max(1, len(answer.summaries))
            if _is_reusable(answer):
                self.candidates = answer
            return answer
        finally:
            self._answered_at = time.monotonic()

    def is_young(self, max_age: float) -> bool:
        return max_age > 0 and time.monotonic() - self._answered_at < max_age

    def is_of_use(self) -> bool:
        return not self.answer.done() or self.candidates is not None


class Search:
    """One request's wait for candidates."""

    def __init__(self, slot: _Slot, is_anothers: bool, ask: Ask) -> None:
        self._slot = slot
        self._is_anothers = is_anothers
        self._ask = ask

    def is_under_way(self) -> bool:
        return not self._slot.answer.done()

    def result(self) -> tuple[candidates_module.Candidates, bool]:
        """The candidates, and whether another request asked for them."""
        if not self._is_anothers:
            return self._slot.answer.result(), False
        self._slot.answer.exception()  # Waits, and raises nothing.
        if self._slot.candidates:
            return self._slot.candidates, True
        return self._ask(False), False


class Recent:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: Oldest first.
        self._slots: dict[tuple[str, ...], _Slot] = {}

    def look_back(self) -> float:
        """How long ago the oldest answer that is of use was asked for."""
        now, max_age = time.monotonic(), window(1)
        with self._lock:
            kept = [
                slot.asked_at
                for slot in self._slots.values()
                if slot.is_young(max_age) and slot.is_of_use()
            ]
        return now - min(kept, default=now)

    def search(
        self,
        context: Any,
        queries: Sequence[Any],
        aggregates: Any,
        max_age: float,
        ask: Ask,
        last_size: int,
    ) -> Search:
        """Begin to `ask`, unless another request has. Does not wait.

        `last_size` is how many providers the last such query found.
        """
        shape = tuple(query.to_querystring() for query in queries)
        with self._lock:
            self._drop_old(aggregates)
            slot = self._slots.get(shape)
            if slot and slot.is_young(max_age):
                is_worth_a_wait = last_size >= MIN_PROVIDERS
                if slot.candidates or (slot.is_of_use() and is_worth_a_wait):
                    return Search(slot, True, ask)
                # The next answer would serve nobody else either.
                slot = _Slot(context, aggregates, ask, may_be_shared=False)
                return Search(slot, False, ask)
            self._slots.pop(shape, None)
            slot = _Slot(context, aggregates, ask, may_be_shared=max_age > 0)
            self._slots[shape] = slot
            return Search(slot, False, ask)

    def _drop_old(self, aggregates: Any) -> None:
        max_age, space = window(1), _MAX_PROVIDERS
        for shape, slot in reversed(list(self._slots.items())):
            space -= slot.size
            if (
                space < 0
                or not _are_alike(slot.aggregates, aggregates)
                or not slot.is_young(max_age)
            ):
                del self._slots[shape]


def _are_alike(one: Any, other: Any) -> bool:
    # Requests that meet a change at once each make their own view of it.
    return one is other or (one and other and one.rows == other.rows)


def _is_reusable(candidates: candidates_module.Candidates) -> bool:
    """Whether `recheck` can judge these candidates."""
    summaries = candidates.summaries
    if len(summaries) < MIN_PROVIDERS:
        return False
    for query in candidates.queries:
        for suffix, group in query._rg_by_id.items():
            if suffix and (group.aggregates or group.forbidden_aggregates):
                return False
    # A sharing provider depends on aggregates that we cannot see.
    return not any(
        'MISC_SHARES_VIA_AGGREGATE' in summary['traits']
        for summary in summaries.values()
    )
