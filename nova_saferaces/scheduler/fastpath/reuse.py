"""Lets requests of one shape share placement's recent answer.

Only hosts that gained something can be overlooked. Room that was lost is in
the journal or is refused by placement; `recheck` asks again about the traits
and aggregates of the hosts that are chosen.
"""

from __future__ import annotations

from collections.abc import Sequence
import math
import threading
import time
from typing import Callable

from nova.context import RequestContext
from nova.scheduler.utils import ResourceRequest

from nova_saferaces.scheduler.aggregates import View
from nova_saferaces.scheduler.candidates.offers import Candidates
from nova_saferaces.scheduler.fastpath import recheck

#: With fewer providers a query costs no more than checking its answer.
MIN_PROVIDERS = 50
# In all the answers that a worker keeps. Each takes a few kilobytes.
_MAX_PROVIDERS = 30000

#: Asks placement. It is told whether other requests may wait for the answer.
Ask = Callable[[bool], Candidates]


class _Query:
    """One query to placement, which is under way once this is made."""

    def __init__(
        self,
        context: RequestContext,
        aggregates: View | None,
        ask: Ask,
        may_be_shared: bool,
    ) -> None:
        self.aggregates = aggregates
        self.asked_at = time.monotonic()
        # Age counts from here, or the answers that take placement longest,
        # and are most worth keeping, would be too old on arrival.
        self._answered_at = math.inf
        self.size = 1
        #: The answer, if it has come and can serve others.
        self.reusable: Candidates | None = None
        self.future = recheck.in_background(
            context, lambda: self._keep(ask, may_be_shared)
        )

    def _keep(self, ask: Ask, may_be_shared: bool) -> Candidates:
        try:
            answer = ask(may_be_shared)
            self.size = max(1, len(answer.summaries))
            if self.size >= MIN_PROVIDERS and recheck.can_judge(answer):
                self.reusable = answer
            return answer
        finally:
            self._answered_at = time.monotonic()

    def is_young(self, max_age: float) -> bool:
        return max_age > 0 and time.monotonic() - self._answered_at < max_age

    def may_serve_others(self) -> bool:
        return not self.future.done() or self.reusable is not None


class Answer:
    """One request's wait for its own query, or for another request's."""

    def __init__(self, query: _Query, ask: Ask, is_reused: bool) -> None:
        self._query, self._ask = query, ask
        self._candidates: Candidates | None = None
        #: Final once `result` has returned.
        self.is_reused = is_reused

    def is_under_way(self) -> bool:
        return not self._query.future.done()

    def result(self) -> Candidates:
        if not self._candidates and self.is_reused:
            self._query.future.exception()  # Waits, and raises nothing.
            self.is_reused = self._query.reusable is not None
            self._candidates = self._query.reusable or self._ask(False)
        return self._candidates or self._query.future.result()


class RecentAnswers:
    def __init__(self, lifetime: float) -> None:
        self.lifetime = lifetime
        self._lock = threading.Lock()
        #: By query string, oldest first.
        self._queries: dict[tuple[str, ...], _Query] = {}

    def age_of_oldest(self) -> float:
        """How long ago the oldest answer that may be reused was asked for."""
        now = time.monotonic()
        with self._lock:
            asked = [
                query.asked_at
                for query in self._queries.values()
                if query.is_young(self.lifetime) and query.may_serve_others()
            ]
        return now - min(asked, default=now)

    def answer(
        self,
        context: RequestContext,
        queries: Sequence[ResourceRequest],
        aggregates: View | None,
        max_age: float,
        ask: Ask,
        expected_size: int,
    ) -> Answer:
        """Begin to `ask`, unless another request has. Does not wait.

        `expected_size` is how many providers the query is likely to find.
        """
        shape = tuple(query.to_querystring() for query in queries)
        with self._lock:
            self._drop_old(aggregates)
            query = self._queries.get(shape)
            if not (query and query.is_young(max_age)):
                self._queries.pop(shape, None)
                query = _Query(context, aggregates, ask, max_age > 0)
                self._queries[shape] = query
            elif query.reusable or (
                query.may_serve_others() and expected_size >= MIN_PROVIDERS
            ):
                return Answer(query, ask, is_reused=True)
            else:  # A new answer would serve nobody else either.
                query = _Query(context, aggregates, ask, may_be_shared=False)
            return Answer(query, ask, is_reused=False)

    def _drop_old(self, aggregates: View | None) -> None:
        space = _MAX_PROVIDERS
        for shape, query in reversed(list(self._queries.items())):
            space -= query.size
            if (
                space < 0
                or not _are_alike(query.aggregates, aggregates)
                or not query.is_young(self.lifetime)
            ):
                del self._queries[shape]


def _are_alike(one: View | None, other: View | None) -> bool:
    # Requests that meet a change at once each make their own view of it.
    return one is other or bool(one and other and one.rows == other.rows)
