"""Predicts candidates from the provider index, or else asks placement."""

from __future__ import annotations

import collections
import functools
import math
import random
import time
from typing import Any

from nova.scheduler.host_manager import HostManager
from nova.scheduler.utils import ResourceRequest
from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces import threads
from nova_saferaces.scheduler.aggregates import View
from nova_saferaces.scheduler.candidates import offers
from nova_saferaces.scheduler.candidates import source
from nova_saferaces.scheduler.fastpath import index
from nova_saferaces.scheduler.fastpath import prediction
from nova_saferaces.scheduler.fastpath import providers
from nova_saferaces.scheduler.fastpath import recheck
from nova_saferaces.scheduler.scheduling import Scheduling

CONF = cfg.CONF

#: With fewer hosts, a query costs no more than confirming a prediction.
MIN_HOSTS = 50
# Each host and alternate costs calls to confirm, so a request for more asks.
_MOST_SELECTIONS = 9
# Where max_placement_results cuts a prediction short, it starts so many hosts
# further on for each request. Most of its hosts are then cached, and in time
# every host has its turn.
_STRIDE = 5


class CandidateSource(source.CandidateSource):
    def __init__(self, manager: HostManager, switches: conf.Switches) -> None:
        super().__init__(manager, switches)
        max_age = CONF.saferaces.candidate_reuse
        # Without these two, an old index could not be put right.
        has_index = switches.verify_aggregates and self._counts_claims
        self.keeper = index.Keeper(manager, max_age) if has_index else None
        self._predictor: _Predictor | None = None

    def _search(
        self,
        scheduling: Scheduling,
        queries: list[ResourceRequest],
        server_count: int,
        aggregates: View | None,
    ) -> source.Search:
        selections = server_count * (1 + scheduling.alternate_count)
        is_first = not (scheduling.restarts or scheduling.is_dry_run)
        if selections <= _MOST_SELECTIONS and is_first:
            predictor = self._current_predictor(aggregates)
            if predictor and (search := predictor.search(scheduling, queries)):
                age = time.monotonic() - predictor.index.read_at
                search.in_flight = self._in_flight(scheduling, age)
                return search
        asked = super()._search(scheduling, queries, server_count, aggregates)

        @functools.lru_cache(None)
        def candidates() -> offers.Candidates:
            found = asked.candidates()
            hosts = aggregates.by_host if aggregates else ()
            is_large = max(len(found.summaries), len(hosts)) >= MIN_HOSTS
            if is_large and self.keeper and not scheduling.is_dry_run:
                self.keeper.start()
            return found

        return source.Search(candidates, asked.in_flight)

    def _current_predictor(self, aggregates: View | None) -> _Predictor | None:
        now = self.keeper and aggregates and self.keeper.current(aggregates)
        if not (self.keeper and now):
            return None
        predictor = self._predictor
        if not predictor or predictor.index is not now:
            self.keeper.start()
            start = predictor.next if predictor else random.getrandbits(32)
            predictor = self._predictor = _Predictor(now, start)
        return predictor


class _Predictor:
    def __init__(self, now: providers.Index, start: int) -> None:
        self.index = now
        #: Where the predictions from the next index will start.
        self.next = start
        start %= len(now.trees) or 1
        self._trees = now.trees[start:] + now.trees[:start]
        # Requests that arrive together share these two kinds of work.
        self._rechecks: dict[tuple[str, bool], threads.SingleFlight] = (
            collections.defaultdict(threads.SingleFlight)
        )
        self._predictions = threads.SingleFlight[offers.Candidates]()

    def search(
        self, scheduling: Scheduling, queries: list[ResourceRequest]
    ) -> source.Search | None:
        """None if placement must be asked."""
        texts = tuple(each.to_querystring() for each in queries)
        models = list(map(prediction.Query, texts))
        if not all(each.is_modelled(self.index) for each in models):
            return None
        self.next += _STRIDE
        context = scheduling.request.context
        has_aggregates = 'member_of' in texts[0]

        def predict() -> offers.Candidates:
            answers = [each.answer(self._trees) for each in models]
            return offers.Candidates(queries, answers, self.index.accounted)

        def current(uuid: str) -> providers.Provider:
            context.update_store()  # For the request ID in log lines.
            recent = search.in_flight.recent if search.in_flight else ()
            journal = (e for e in recent if e.id not in found.accounted)
            is_claimed = any(uuid in entry.facts.claim for entry in journal)
            return self._rechecks[uuid, has_aggregates].share(
                lambda: recheck.current(
                    context, uuid, known[uuid], has_aggregates, is_claimed
                ),
                scheduling.began,
            )

        def still_offers(chosen: list[offers.AllocationRequest]) -> bool:
            used = {uuid for each in chosen for uuid in each['allocations']}
            used.update([known[uuid]['root_provider_uuid'] for uuid in used])
            calls = {
                uuid: threads.beside(functools.partial(current, uuid))
                for uuid in used
            }
            try:
                now = {uuid: call.result() for uuid, call in calls.items()}
            except errors.ConcurrentChange:
                return False
            # A second query offers pinned CPUs as VCPU, but only where there
            # is no PCPU. It takes placement's own answers to show that.
            return all(models[0].has(each, now) for each in chosen)

        found = self._predictions.share(predict, -math.inf, texts)
        known: Any = found.summaries
        search = source.Search(lambda: found, None, True, still_offers)
        return search if found.summaries else None
