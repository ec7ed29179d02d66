"""Asks placement which hosts could take a request, and tracks their room."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Dict, List, Optional, Tuple, TypedDict

from nova import exception
from nova import objects
from nova.context import RequestContext
from nova.scheduler import request_filter
from nova.scheduler import utils
from nova.scheduler.host_manager import HostManager
from oslo_config import cfg

from nova_saferaces import errors
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import placement

CONF = cfg.CONF

#: How many times as long as other calls a query may take.
TIMEOUT_FACTOR = 4


class AllocationRequest(TypedDict):
    """One candidate, as placement gives it."""

    #: {provider: {'resources': {class: amount}}}
    allocations: dict[str, dict[str, dict[str, int]]]
    #: The providers that serve each request group.
    mappings: dict[str, list[str]]


class ProviderSummary(TypedDict):
    #: {class: {'capacity': amount, 'used': amount}}
    resources: dict[str, dict[str, int]]
    traits: Collection[str]
    root_provider_uuid: str


#: To one query: the candidates, their providers, and placement's microversion.
Answer = Tuple[
    List[AllocationRequest], Dict[str, ProviderSummary], Optional[str]
]


def queries_for(
    context: RequestContext,
    spec: objects.RequestSpec,
    host_manager: HostManager,
    limit: int | None,
) -> list[utils.ResourceRequest]:
    """Apply Nova's request filters to `spec` and build its queries."""
    try:
        request_filter.process_reqspec(context, spec)
    except exception.RequestFilterFailed as error:
        raise errors.RequestRefused(
            'request_filter', error.message, error.message
        ) from None

    def build(with_pcpu: bool) -> utils.ResourceRequest:
        query = utils.resources_from_request_spec(
            context, spec, host_manager, enable_pinning_translate=with_pcpu
        )
        if limit and query._limit:
            query._limit = limit
        return query

    queries = [build(with_pcpu=True)]
    # Hosts not yet configured for PCPU offer their pinned CPUs as VCPU.
    no_fallback = CONF.workarounds.disable_fallback_pcpu_query
    if queries[0].cpu_pinning_requested and not no_fallback:
        queries.append(build(with_pcpu=False))
    return queries


def ask_placement(
    context: RequestContext,
    queries: Sequence[utils.ResourceRequest],
    accounted: Collection[tuple[str, str]],
) -> Candidates:
    client = placement.Client(TIMEOUT_FACTOR)
    answers = [client.get_allocation_candidates(context, q) for q in queries]
    return Candidates(queries, answers, accounted)


class Candidates:
    """The answers to a request's queries, as one."""

    def __init__(
        self,
        queries: Sequence[utils.ResourceRequest],
        answers: Sequence[Answer],
        accounted: Collection[tuple[str, str]],
    ) -> None:
        self.queries = queries
        #: Journal entries that were over or in placement before it was asked.
        self.accounted = accounted
        self.version: str | None = None
        self.summaries: dict[str, ProviderSummary] = {}
        self.by_provider: dict[str, list[AllocationRequest]] = (
            collections.defaultdict(list)
        )
        #: The limit that cut the answer short, if one did.
        self.cut_at: int | None = None
        self._count = 0
        for query, (requests, summaries, version) in zip(queries, answers):
            # A host that can give PCPU is never claimed as VCPU instead.
            served = set(self.by_provider)
            self.version = self.version or version
            self.summaries.update(summaries or {})
            for request in requests or ():
                for provider in request['allocations'].keys() - served:
                    self.by_provider[provider].append(request)
            self._count += len(requests or ())
            if query._limit and len(requests or ()) >= query._limit:
                self.cut_at = query._limit

    @property
    def extent(self) -> str:
        """Where the search ended, for the log."""
        if not self.cut_at:
            why = (
                'placement gave no more, which its max_allocation_candidates '
                'may have caused'
            )
        elif self.cut_at < CONF.saferaces.max_search_results:
            why = 'max_placement_results was reached'
        else:
            why = 'max_search_results was reached'
        return f'the search ended after {self._count} candidates: {why}'

    def most_per_host(self, hosts: int, servers: int) -> int:
        """How many of a host's candidates the filters are to try.

        A widened search is for more hosts. Devices multiply a host's
        candidates, and Nova's filters work through every one.
        """
        usual = CONF.scheduler.max_placement_results
        budget = 2 * usual * len(self.queries)
        if (self.queries[0]._limit or 0) <= usual or self._count <= budget:
            return self._count
        return int(max(servers, budget // max(hosts, 1)))


class Room:
    """What is left on each provider as a request's choices add up."""

    def __init__(self, candidates: Candidates) -> None:
        self._summaries = candidates.summaries
        self._taken: dict[str, collections.Counter[str]] = {}

    def take(self, amounts: allocations.Amounts) -> None:
        for provider, resources in amounts.items():
            taken = self._taken.setdefault(provider, collections.Counter())
            taken.update(resources)

    def is_untouched(self, provider: str) -> bool:
        return provider not in self._taken

    def first_fit(
        self, candidates: Iterable[AllocationRequest]
    ) -> AllocationRequest | None:
        return next(filter(self._fits, candidates), None)

    def sample(
        self, candidates: Iterable[AllocationRequest], count: int
    ) -> list[AllocationRequest]:
        """Up to `count` that fit, from all over the list."""
        fitting = list(filter(self._fits, candidates))
        return fitting[:: max(1, len(fitting) // count)][:count]

    def lacking(self, candidates: Iterable[AllocationRequest]) -> list[str]:
        """The fewest resource classes that keep any of them from fitting."""
        short = (sorted(set(self._shortages(each))) for each in candidates)
        return min(short, key=len, default=[])

    def _fits(self, candidate: AllocationRequest) -> bool:
        return not any(self._shortages(candidate))

    def _shortages(self, candidate: AllocationRequest) -> Iterator[str]:
        for provider, allocation in candidate['allocations'].items():
            taken = self._taken.get(provider)
            if taken is None:
                continue
            inventory = self._summaries[provider]['resources']
            for name, amount in allocation['resources'].items():
                free = inventory[name]['capacity'] - inventory[name]['used']
                if amount > free - taken[name]:
                    yield name
