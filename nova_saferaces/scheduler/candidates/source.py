"""The plain source of candidates: every attempt asks placement itself."""

from __future__ import annotations

from collections.abc import Collection, Iterable
import dataclasses
import time

from nova import objects
from nova.scheduler.host_manager import HostManager

from nova_saferaces import conf
from nova_saferaces.claims.inflight import InFlight
from nova_saferaces.scheduler import interfaces
from nova_saferaces.scheduler.candidates import offers
from nova_saferaces.scheduler.hosts import source as host_source
from nova_saferaces.scheduler.hosts.aggregates import View
from nova_saferaces.scheduler.scheduling import Scheduling


class CandidateSource:
    def __init__(self, manager: HostManager, switches: conf.Switches) -> None:
        self._manager = manager
        self._counts_claims = switches.count_claims_in_flight

    def expect(self, scheduling: Scheduling) -> None:
        pass

    def search(
        self,
        scheduling: Scheduling,
        spec: objects.RequestSpec,
        server_count: int,
        aggregates: View | None,
    ) -> interfaces.Search:
        context, in_flight = scheduling.request.context, None
        accounted = {entry.id for entry in scheduling.unconfirmed}
        if scheduling.group or self._counts_claims:
            in_flight = InFlight(context, cells=self._cells_to_ask(scheduling))
            accounted |= in_flight.accounted
        queries = offers.queries_for(
            context, spec, self._manager, scheduling.limit
        )
        candidates = offers.Candidates(context, queries, accounted)
        if in_flight:
            in_flight.sort_out(tidy=not scheduling.is_dry_run)
        return _Search(in_flight, candidates)

    def _cells_to_ask(
        self, scheduling: Scheduling
    ) -> list[objects.CellMapping] | None:
        """None for all: a group's members count in every cell."""
        if scheduling.group:
            return None
        return host_source.cells_for(self._manager, scheduling.request.spec)


@dataclasses.dataclass
class _Search:
    _in_flight: InFlight | None
    _candidates: offers.Candidates
    may_overlook: bool = False

    def claims_in_flight(self) -> tuple[InFlight | None, float]:
        return self._in_flight, time.monotonic()

    def likely_providers(self) -> Collection[str]:
        return ()

    def candidates(self) -> offers.Candidates:
        return self._candidates

    def still_offers(self, chosen: Iterable[offers.AllocationRequest]) -> bool:
        return True
