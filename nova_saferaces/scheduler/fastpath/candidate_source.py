"""Asks placement in the background, or shares another request's answer."""

from __future__ import annotations

from collections.abc import Collection, Iterable
import math
import time

from nova import objects
from nova.context import RequestContext
from nova.scheduler.host_manager import HostManager
from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import threads
from nova_saferaces.claims.inflight import InFlight
from nova_saferaces.scheduler.aggregates import View
from nova_saferaces.scheduler.candidates import offers
from nova_saferaces.scheduler.candidates import source
from nova_saferaces.scheduler.fastpath import arrivals
from nova_saferaces.scheduler.fastpath import owner_trait
from nova_saferaces.scheduler.fastpath import past_offers
from nova_saferaces.scheduler.fastpath import recheck
from nova_saferaces.scheduler.fastpath import reuse
from nova_saferaces.scheduler.hosts import source as host_source
from nova_saferaces.scheduler.scheduling import Scheduling

CONF = cfg.CONF

# Each server's hosts cost calls to check, so a larger request asks anew.
_MOST_SERVERS_REUSING = 3


class CandidateSource(source.CandidateSource):
    def __init__(self, manager: HostManager, switches: conf.Switches) -> None:
        super().__init__(manager, switches)
        # Without these two, an old answer could not be put right.
        may_reuse = switches.verify_aggregates and self._counts_claims
        self._recent = reuse.RecentAnswers(
            CONF.saferaces.candidate_reuse if may_reuse else 0
        )
        self._owner_trait = owner_trait.OwnerTrait()
        self._past = past_offers.PastOffers()
        self._arrivals = arrivals.Arrivals()
        self._journal_reads = threads.SingleFlight[_JournalRead]()

    def expect(self, scheduling: Scheduling) -> None:
        self._arrivals.note(scheduling.began)

    def search(
        self,
        scheduling: Scheduling,
        spec: objects.RequestSpec,
        server_count: int,
        aggregates: View | None,
    ) -> source.Search:
        context = scheduling.request.context
        may_reuse = (
            server_count <= _MOST_SERVERS_REUSING and not scheduling.restarts
        )
        max_age = self._recent.lifetime if may_reuse else 0
        journal = self._read_journal(scheduling)
        with self._owner_trait.presumed(spec, max_age) as is_presumed:
            queries = offers.queries_for(
                context, spec, self._manager, scheduling.limit
            )
        likely = self._past.like(queries)

        def ask(may_be_shared: bool) -> offers.Candidates:
            accounted = {entry.id for entry in scheduling.unconfirmed}
            if (
                journal
                and may_be_shared
                and self._is_burst(scheduling, likely)
            ):
                self._arrivals.await_lull()
                accounted |= journal.as_read.accounted_by_now()
            elif journal:
                accounted |= journal.as_read.accounted
            candidates = offers.Candidates(context, queries, accounted)
            self._past.note(queries, candidates.summaries)
            return candidates

        size = self._past.expected_size(queries)
        answer = self._recent.answer(
            context, queries, aggregates, max_age, ask, size
        )
        search = _Search(scheduling, answer, likely, journal)
        search.may_overlook = is_presumed
        return search

    def _is_burst(
        self, scheduling: Scheduling, likely: Collection[str]
    ) -> bool:
        """Whether requests are coming in that could use the same answer."""
        return (
            len(likely) >= reuse.MIN_PROVIDERS
            and self._arrivals.has_any_since(scheduling.began)
            # Other members of its group are waiting, if it holds that lease.
            and len(scheduling.held_leases) <= 1
        )

    def _read_journal(self, scheduling: Scheduling) -> _JournalRead | None:
        if not (scheduling.group or self._counts_claims):
            return None
        context = scheduling.request.context
        cells = self._cells_to_ask(scheduling)

        def read() -> _JournalRead:
            look_back = self._recent.age_of_oldest()
            return _JournalRead(InFlight(context, look_back, cells))

        if cells is None or scheduling.restarts or scheduling.is_dry_run:
            return read()
        return self._journal_reads.share(
            read,
            host_source.fresh_since(scheduling.began),
            frozenset(cell.uuid for cell in cells),
        )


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


class _Search(source.Search):
    def __init__(
        self,
        scheduling: Scheduling,
        answer: reuse.Answer,
        likely: Collection[str],
        journal: _JournalRead | None,
    ) -> None:
        self._scheduling = scheduling
        self._answer, self._likely = answer, likely
        super().__init__(None, time.monotonic(), answer.result)
        if journal:  # While placement works.
            self.in_flight, self.checked_at = journal.without_finished(
                scheduling.request.context, tidy=not scheduling.is_dry_run
            )

    def likely_providers(self) -> Collection[str]:
        return self._likely if self._answer.is_under_way() else ()

    def candidates(self) -> offers.Candidates:
        candidates = self._answer.result()
        self.may_overlook |= self._answer.is_reused
        if self.in_flight:
            self.in_flight.narrow_to(candidates.asked_at)
        return candidates

    def still_offers(self, chosen: Iterable[offers.AllocationRequest]) -> bool:
        request, began = self._scheduling.request, self._scheduling.began
        return not self._answer.is_reused or recheck.still_match(
            request.context, self._answer.result(), chosen, began
        )
