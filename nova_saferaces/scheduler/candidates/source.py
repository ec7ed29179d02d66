"""The plain source of candidates: every attempt asks placement itself."""

from __future__ import annotations

from collections.abc import Callable
import dataclasses
import time

from nova import objects
from nova.scheduler.host_manager import HostManager

from nova_saferaces import conf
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
        context, in_flight = scheduling.request.context, None
        accounted = {entry.id for entry in scheduling.unconfirmed}
        if scheduling.group or self._counts_claims:
            in_flight = InFlight(context, cells=self._cells_to_ask(scheduling))
            accounted |= in_flight.accounted
        queries = offers.queries_for(
            context, spec, self._manager, scheduling.limit
        )
        candidates = offers.ask_placement(context, queries, accounted)
        if in_flight:
            in_flight.drop_finished(tidy=not scheduling.is_dry_run)
        return Search(in_flight, time.monotonic(), lambda: candidates)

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
    """An attempt's query. Only the fast path answers late, or predicts."""

    #: Other requests' claims, if they are read.
    in_flight: InFlight | None
    #: Hosts read after this time show every claim that is not in flight.
    checked_at: float
    #: Waits for the answer.
    candidates: Callable[[], offers.Candidates]
    #: Whether the answer is predicted, and so may lack a host that now fits.
    may_overlook: bool = False
    #: Whether placement has offered these since the request began.
    still_offers: Callable[[list[offers.AllocationRequest]], bool] = (
        dataclasses.field(default_factory=lambda: lambda chosen: True)
    )
