"""Takes host states from the cache."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Set
import time

from nova import objects
from nova.context import RequestContext
from nova.scheduler.host_manager import HostManager
from nova.scheduler.host_manager import HostState

from nova_saferaces.claims import request as requests
from nova_saferaces.scheduler.aggregates import View
from nova_saferaces.scheduler.candidates.offers import AllocationRequest
from nova_saferaces.scheduler.candidates.source import Search
from nova_saferaces.scheduler.fastpath import host_cache
from nova_saferaces.scheduler.fastpath import host_state
from nova_saferaces.scheduler.fastpath import instance_lists
from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.hosts import copies
from nova_saferaces.scheduler.hosts import source


class HostSource(source.HostSource):
    def __init__(self, manager: HostManager, runs_site_code: bool) -> None:
        super().__init__(manager, runs_site_code)
        self._cache = host_cache.HostCache()

    def read(
        self,
        context: RequestContext,
        spec: objects.RequestSpec,
        search: Search,
        since: float,
        aggregates: View | None,
    ) -> copies.Hosts:
        offered = search.candidates().summaries.keys()
        if not offered:
            return copies.Hosts((), self._runs_site_code)
        return self._read(context, spec, offered, since, aggregates)

    def host_states(
        self,
        context: RequestContext,
        compute_uuids: Collection[str] | None,
        spec: objects.RequestSpec,
    ) -> Iterable[HostState]:
        now, memo = time.monotonic(), copies.Memo()
        # No view, since a subclass may override how aggregates are got.
        hosts = self._read(context, spec, compute_uuids, now, None)
        states = [
            hosts.working_copy(state, [], hosts.lists.of, memo)
            for state in hosts.all_states
        ]
        return iter(states)

    def _read(
        self,
        context: RequestContext,
        spec: objects.RequestSpec,
        node_uuids: Collection[str] | None,
        since: float,
        aggregates: View | None,
    ) -> CachedHosts:
        manager = self._manager
        cells = requests.cells_for(spec, manager.enabled_cells)
        states = self._cache.host_states(context, cells, node_uuids, since)
        lists = instance_lists.InstanceLists(context, cells, states, manager)
        return CachedHosts(
            states,
            self._runs_site_code,
            lists,
            aggregates,
            manager._get_aggregates_info,
        )


class CachedHosts(copies.Hosts):
    """The cache's own states, which lack aggregates and instances."""

    def __init__(
        self,
        states: Collection[HostState],
        runs_site_code: bool,
        lists: instance_lists.InstanceLists,
        view: View | None,
        aggregates_of: Callable[[str], list[objects.Aggregate]],
    ) -> None:
        """`aggregates_of` serves where there is no `view`."""
        super().__init__(states, runs_site_code)
        self.all_states, self.lists, self.view = states, lists, view
        self._aggregates_of = aggregates_of

    def instances(
        self, spec: objects.RequestSpec, ignored: Set[str]
    ) -> copies.InstanceSource:
        lists, wanted = self.lists, purity.servers_of_interest(spec)
        if self._runs_site_code or wanted is None:
            return lists.of
        only = wanted - ignored
        return lambda host: lists.of(host, only) if only else {}

    def working_copy(
        self,
        state: host_state.HostState,
        candidates: list[AllocationRequest],
        instances: copies.InstanceSource,
        memo: copies.Memo,
    ) -> HostState:
        twin = state._copy()
        twin._offer(candidates, instances)
        if self.view:
            twin.aggregates = list(self.view.by_host.get(twin.host, ()))
        else:
            twin.aggregates = self._aggregates_of(twin.host)
        if self._runs_site_code:
            twin._isolate(memo)
        return twin
