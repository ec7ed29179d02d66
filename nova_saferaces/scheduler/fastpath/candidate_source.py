"""Predicts candidates from the provider index, or else asks placement."""

from __future__ import annotations

import math
import random
import time
from typing import Any

from nova import objects
from nova.context import RequestContext
from nova.scheduler.host_manager import HostManager
from nova.scheduler.utils import ResourceRequest
from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces import threads
from nova_saferaces.claims.inflight import InFlight
from nova_saferaces.scheduler.aggregates import View
from nova_saferaces.scheduler.candidates import offers
from nova_saferaces.scheduler.candidates import source
from nova_saferaces.scheduler.fastpath import index
from nova_saferaces.scheduler.fastpath import prediction
from nova_saferaces.scheduler.fastpath import providers
from nova_saferaces.scheduler.fastpath import recheck
from nova_saferaces.scheduler.hosts import source as host_source
from nova_saferaces.scheduler.scheduling import Scheduling

CONF = cfg.CONF

#: With fewer hosts, a query costs no more than confirming a prediction.
MIN_HOSTS = 50
# Each server's hosts cost calls to confirm, so a larger request asks.
_MOST_SERVERS = 3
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
        self.keeper = (
            index.Keeper(manager.current_view, max_age)
            if has_index and max_age
            else None
        )
        self._predictor: _Predictor | None = None
        self._journal_reads = threads.SingleFlight[_JournalRead]()

    def search(
        self,
        scheduling: Scheduling,
        spec: objects.RequestSpec,
        server_count: int,
        aggregates: View | None,
    ) -> source.Search:
        context, tidy = scheduling.request.context, not scheduling.is_dry_run
        queries = offers.queries_for(
            context, spec, self._manager, scheduling.limit
        )
        predictor = search = None
        if server_count <= _MOST_SERVERS and not scheduling.restarts:
            predictor = self._current_predictor(aggregates)
            search = predictor and predictor.search(scheduling, queries)
        since = predictor.index.read_at if predictor and search else None
        journal = self._read_journal(scheduling, since)

        def ask() -> offers.Candidates:
            accounted = {entry.id for entry in scheduling.unconfirmed}
            accounted.update(journal.as_read.accounted if journal else ())
            found = offers.ask_placement(context, queries, accounted)
            hosts = aggregates.by_host if aggregates else ()
            is_large = max(len(found.summaries), len(hosts)) >= MIN_HOSTS
            if is_large and self.keeper and tidy:
                self.keeper.start()
            return found

        if not search:
            answer = recheck.in_background(context, ask)
            search = source.Search(None, time.monotonic(), answer.result)
        if journal:  # While placement works.
            search.in_flight, search.checked_at = journal.without_finished(
                context, tidy
            )
        return search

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

    def _read_journal(
        self, scheduling: Scheduling, since: float | None
    ) -> _JournalRead | None:
        """With the claims made after `since`, even if they have settled."""
        if not (scheduling.group or self._counts_claims):
            return None
        context = scheduling.request.context
        cells = self._cells_to_ask(scheduling)

        def read() -> _JournalRead:
            look_back = time.monotonic() - since if since else 0
            return _JournalRead(InFlight(context, look_back, cells))

        if cells is None or scheduling.restarts or scheduling.is_dry_run:
            return read()
        return self._journal_reads.share(
            read,
            host_source.fresh_since(scheduling.began),
            (since, frozenset(cell.uuid for cell in cells)),
        )


class _Predictor:
    def __init__(self, now: providers.Index, start: int) -> None:
        self.index = now
        #: Where the predictions from the next index will start.
        self.next = start
        start %= len(now.trees) or 1
        self._trees = now.trees[start:] + now.trees[:start]
        self._recheck = recheck.Recheck()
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
        # A second query is for hosts that offer their pinned CPUs as VCPU. It
        # must not get those whose PCPU has been freed since the reading.
        without_pcpu = (
            (root, tree)
            for root, tree in self._trees
            if not any('PCPU' in each['resources'] for each in tree.values())
        )

        def predict() -> offers.Candidates:
            trees = self._trees, without_pcpu
            answers = list(map(prediction.Query.answer, models, trees))
            return offers.Candidates(queries, answers, self.index.accounted)

        def still_offers(chosen: list[offers.AllocationRequest]) -> bool:
            known: Any = found.summaries
            used = {uuid for each in chosen for uuid in each['allocations']}
            used.update([known[uuid]['root_provider_uuid'] for uuid in used])
            recent = search.in_flight.recent if search.in_flight else ()
            journal = (e for e in recent if e.id not in found.accounted)
            try:
                now = self._recheck.since(
                    scheduling.began,
                    scheduling.request.context,
                    {uuid: known[uuid] for uuid in used},
                    models[0].has_aggregates,
                    {uuid for e in journal for uuid in e.facts.claim},
                )
            except errors.ConcurrentChange:
                return False
            return all(any(q.has(c, now) for q in models) for c in chosen)

        found = self._predictions.share(predict, -math.inf, texts)
        search = source.Search(None, 0, lambda: found, True, still_offers)
        return search if found.summaries else None


class _JournalRead:
    """One look at the claims in flight, which a burst's requests can share."""

    def __init__(self, as_read: InFlight) -> None:
        self.as_read = as_read
        self._dropping = threads.SingleFlight[tuple]()

    def without_finished(
        self, context: RequestContext, tidy: bool
    ) -> tuple[InFlight, float]:
        """The caller's own copy, and the time at which it was checked."""

        def drop_finished() -> tuple[InFlight, float]:
            in_flight = self.as_read.copy_for(context)
            in_flight.drop_finished(tidy)
            return in_flight, time.monotonic()

        in_flight, checked_at = self._dropping.share(drop_finished, -math.inf)
        return in_flight.copy_for(context), checked_at
