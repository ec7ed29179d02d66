"""Does each server of one request end up built, holding one allocation?"""

from __future__ import annotations

import collections

from nova_saferaces.probes import hosts as hosts_api
from nova_saferaces.probes import tenant
from nova_saferaces.probes.races import base


class MultiCreate(base.Probe):
    name = 'multi-create'
    creates = 'up to 10 servers'

    def prepare(self) -> None:
        self.hosts = self.pick_hosts()
        # A server for every host leaves stock Nova no alternates.
        self.count = len(self.hosts)
        self.size = self.pick_size()
        self.flavor = self.bench.flavor(self.hosts, self.size)

    def pick_hosts(self) -> list[hosts_api.Host]:
        return base.take(self.bench.working_hosts, 2, 10, 'working hosts')

    def pick_size(self) -> hosts_api.Resources:
        return self.bench.small

    def trial(self) -> base.Observation:
        self.require_room(self.hosts, total=self.count)
        servers = self.bench.tenant.boot(
            tenant.Boot(self.flavor, count=self.count)
        )
        exact = sum(self._holds_its_own(s) for s in servers if s.active)
        # Counted by project, so claims that no server accounts for show.
        held = self.bench.tenant.usage().get('VCPU', 0) // self.size['VCPU']
        text = f'{tenant.tally(servers)}; resources held for {held}'
        misplaced = sum(server.active for server in servers) - exact
        if misplaced:
            text += f'; {misplaced} hold more or less than their own'
        return base.Observation(exact == held == self.count, text)

    def _holds_its_own(self, server: tenant.Server) -> bool:
        allocations = self.bench.cloud.placement.get(
            f'/allocations/{server.id}'
        )['allocations']
        held: collections.Counter[str] = collections.Counter()
        for allocation in allocations.values():
            held.update(allocation['resources'])
        on_hosts = [h.name for h in self.hosts if h.provider in allocations]
        return on_hosts == [server.host] and held == self.size
