"""Reads and ranks as a request would, and writes nothing."""

from __future__ import annotations

from collections.abc import Callable

from nova.scheduler.manager import SchedulerManager

from nova_saferaces.claims import groups
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.scheduler import choose
from nova_saferaces.scheduler.host_manager import HostManager
from nova_saferaces.scheduler.hosts import ranker
from nova_saferaces.scheduler.hosts.copies import Draft
from nova_saferaces.scheduler.phases import observe
from nova_saferaces.scheduler.scheduling import RequestedServer
from nova_saferaces.scheduler.snapshot import Snapshot


class DryRun:
    def __init__(self, hosts: HostManager, request: requests.Request) -> None:
        self._observer = observe.Observer(hosts)
        self.scheduling = self._observer.begin(request, alternate_count=0)
        self.scheduling.is_dry_run = True
        # Ranking needs nothing else of what a service's manager has.
        manager = SchedulerManager.__new__(SchedulerManager)
        manager.host_manager = hosts
        self.ranker = ranker.Ranker(manager)

    def observe(self) -> Snapshot:
        request = self.scheduling.request
        unplaced = {
            uuid: RequestedServer(
                servers.Server(uuid), allocations.Allocations()
            )
            for uuid in request.instance_uuids
        }
        snapshot = self._observer.observe(self.scheduling, unplaced)
        group = requests.field(request.spec, 'instance_group')
        if group and not snapshot.members:
            # With check_groups off, the conductor would look them up.
            snapshot.members = groups.Members(request.context, group, unplaced)
        return snapshot

    def choose(
        self, draft_of: Callable[[Snapshot], Draft] = Snapshot.draft
    ) -> tuple[Snapshot, list[choose.Choice]]:
        """Raises NoHostFits only once the search cannot be widened."""
        uuids = self.scheduling.request.instance_uuids
        while True:
            snapshot = self.observe()
            draft = draft_of(snapshot)
            hosts = list(map(draft.copy_of, draft.offered))
            try:
                return snapshot, choose.choose(
                    self.ranker, draft, hosts, uuids
                )
            except choose.NoHostFits:
                if not self.scheduling.widen(snapshot.candidates.cut_at):
                    raise
