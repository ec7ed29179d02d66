"""The plain source of candidates: every attempt asks placement itself."""

from __future__ import annotations

from collections.abc import Callable
import dataclasses
import time

from nova import objects
from nova.scheduler.host_manager import HostManager
from nova.scheduler.utils import ResourceRequest

from nova_saferaces import conf
from nova_saferaces import threads
from nova_saferaces.claims import request as requests
from nova_saferaces.claims.inflight import InFlight
from nova_saferaces.scheduler.aggregates import View
from nova_saferaces.scheduler.candidates import offers
from nova_saferaces.scheduler.scheduling import Scheduling


class CandidateSource:
    def __init__(self, manager: HostManager, switches: conf.Switches) -> None:
        self._manager = manager
        self._counts_claims = switches.count_claims_in_flight

    def search(
        self,
        scheduling: Scheduling,
        spec: objects.RequestSpec,
        server_count: int,
        aggregates: View | None,
    ) -> Search:
        queries = offers.queries_for(
            scheduling.request.context, spec, self._manager, scheduling.limit
        )
        search = self._search(scheduling, queries, server_count, aggregates)
        if search.in_flight:  # While placement works.
            search.in_flight.drop_finished(tidy=not scheduling.is_dry_run)
        search.checked_at = time.monotonic()
        return search

    def _search(
        self,
        scheduling: Scheduling,
        queries: list[ResourceRequest],
        server_count: int,
        aggregates: View | None,
    ) -> Search:
        context = scheduling.request.context
        in_flight = self._in_flight(scheduling)
        accounted = {entry.id for entry in scheduling.unconfirmed}
        accounted.update(in_flight.accounted if in_flight else ())

        def ask() -> offers.Candidates:
            context.update_store()  # For the request ID in log lines.
            return offers.ask_placement(context, queries, accounted)

        return Search(threads.beside(ask).result, in_flight)

    def _in_flight(
        self, scheduling: Scheduling, look_back: float = 0
    ) -> InFlight | None:
        if not (scheduling.group or self._counts_claims):
            return None
        cells = self._cells_to_ask(scheduling)
        return InFlight(scheduling.request.context, look_back, cells)

    def _cells_to_ask(
        self, scheduling: Scheduling
    ) -> list[objects.CellMapping] | None:
        """None for all: a group's members count in every cell."""
        if scheduling.group:
            return None
        return requests.cells_for(
            scheduling.request.spec, self._manager.enabled_cells
        )


@dataclasses.dataclass
class Search:
    """An attempt's query. Only the fast path predicts its answer."""

    #: Waits for the answer.
    candidates: Callable[[], offers.Candidates]
    #: Other requests' claims, if they are read.
    in_flight: InFlight | None
    #: Whether the answer is predicted, and so may lack a host that now fits.
    may_overlook: bool = False
    #: Whether placement has offered these since the request began.
    still_offers: Callable[[list[offers.AllocationRequest]], bool] = (
        dataclasses.field(default_factory=lambda: lambda chosen: True)
    )
    #: Hosts read after this time show every claim that is not in flight.
    checked_at: float = 0
