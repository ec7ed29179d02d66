"""The plain source of hosts: Nova builds every state for every request."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from nova import objects
from nova.context import RequestContext
from nova.scheduler.host_manager import HostManager
from nova.scheduler.host_manager import HostState

from nova_saferaces.scheduler.aggregates import View
from nova_saferaces.scheduler.candidates.source import Search
from nova_saferaces.scheduler.hosts.copies import Hosts


class HostSource:
    def __init__(self, manager: HostManager, runs_site_code: bool) -> None:
        self._manager = manager
        self._runs_site_code = runs_site_code

    def read(
        self,
        context: RequestContext,
        spec: objects.RequestSpec,
        search: Search,
        since: float,
        aggregates: View | None,
    ) -> Hosts:
        uuids = list(search.candidates().summaries)
        get_states = self._manager.get_host_states_by_uuids
        states = get_states(context, uuids, spec) if uuids else ()
        return Hosts(states, self._runs_site_code)

    def host_states(
        self,
        context: RequestContext,
        compute_uuids: Collection[str] | None,
        spec: objects.RequestSpec,
    ) -> Iterable[HostState]:
        return HostManager.get_host_states_by_uuids(
            self._manager, context, compute_uuids, spec
        )
