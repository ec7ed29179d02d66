"""Does a burst over quota get exactly its quota?"""

from __future__ import annotations

from nova_saferaces.probes import errors
from nova_saferaces.probes import tenant
from nova_saferaces.probes.races import base


class Quota(base.Probe):
    name = 'quota'
    limit = 10
    creates = (
        f'a second project with a quota of {limit}; up to {2 * limit} servers'
    )

    def prepare(self) -> None:
        working = self.bench.working_hosts
        self.hosts = base.take(working, 1, len(working), 'working hosts')
        self.flavor = self.bench.flavor(self.hosts)
        self.tenant = self.bench.new_tenant(max_servers=self.limit)
        with self.bench.ledger.scope():
            if not self._is_refused(self.limit + 1):
                raise errors.CannotTell(
                    f'the quota is not enforced: one request for '
                    f'{self.limit + 1} servers was taken'
                )
            if self._is_refused(self.limit):
                raise errors.CannotTell(
                    f'a tighter limit applies: one request for {self.limit} '
                    f'servers was refused'
                )

    def trial(self) -> base.Observation:
        self.require_room(self.hosts, total=2 * self.limit)
        servers = self.tenant.boot(
            *[tenant.Boot(self.flavor)] * (2 * self.limit), may_refuse=True
        )
        active = sum(server.active for server in servers)
        refused = sum(server.status == 'REFUSED' for server in servers)
        held = self.tenant.usage().get('VCPU', 0)
        return base.Observation(
            active == refused == held == self.limit,
            f'quota {self.limit}: {tenant.tally(servers)}; resources held '
            f'for {held}',
        )

    def _is_refused(self, count: int) -> bool:
        servers = self.tenant.boot(
            tenant.Boot(self.flavor, count=count), may_refuse=True
        )
        return servers[0].status == 'REFUSED'
