"""Does a burst spread or pack as the same boots do one by one?"""

from __future__ import annotations

from nova_saferaces.probes import errors
from nova_saferaces.probes import hosts as hosts_api
from nova_saferaces.probes import tenant
from nova_saferaces.probes.races import base


class Spread(base.Probe):
    name = 'spread'
    creates = 'up to 6 servers, on empty hosts'
    policy: str | None = None
    host_kind = 'empty working hosts of one size'
    no_pattern = 'the weighers neither spread nor pack them'

    def prepare(self) -> None:
        self.hosts = base.take(self.pick_hosts(), 2, 6, self.host_kind)
        self.count = len(self.hosts)
        self.flavor = self.env.flavor(self.hosts)
        with self.env.cleanup.scope():
            boot = self._boot()
            servers = [
                self.env.tenant.boot(boot)[0] for _ in range(self.count)
            ]
        base.require_built(servers)
        self.expected = tenant.per_host(servers)
        if self.expected not in self.clear_patterns():
            raise errors.CannotTell(
                f'one by one, the servers lie {_pattern(self.expected)}: '
                f'{self.no_pattern}'
            )

    def pick_hosts(self) -> list[hosts_api.Host]:
        return hosts_api.alike(self.env.empty(self.env.working_hosts))

    def clear_patterns(self) -> list[list[int]]:
        return [[1] * self.count, [self.count]]

    def trial(self) -> base.Observation:
        self.require_room(self.hosts, each=self.expected[0])
        servers = self.env.tenant.boot(*[self._boot()] * self.count)
        spread = tenant.per_host(servers)
        if spread != self.expected and not self.policy:
            self.require_no_other_tenants(self.hosts, servers)
        return base.Observation(
            spread == self.expected,
            f'{tenant.tally(servers)}; per host {_pattern(spread)}, one by '
            f'one {_pattern(self.expected)}',
        )

    def _boot(self) -> tenant.Boot:
        group = self.env.tenant.group(self.policy) if self.policy else None
        return tenant.Boot(self.flavor, group=group)


class SoftPolicy(Spread):
    creates = 'a server group; up to 6 servers'
    host_kind = 'working hosts of one size'
    no_pattern = 'other weighers outweigh the policy; raise its multiplier'

    def pick_hosts(self) -> list[hosts_api.Host]:
        return hosts_api.alike(self.env.working_hosts)


class SoftAntiAffinity(SoftPolicy):
    name = policy = 'soft-anti-affinity'

    def clear_patterns(self) -> list[list[int]]:
        return [[1] * self.count]


class SoftAffinity(SoftPolicy):
    name = policy = 'soft-affinity'

    def clear_patterns(self) -> list[list[int]]:
        return [[self.count]]


def _pattern(per_host: list[int]) -> str:
    return '+'.join(map(str, per_host)) or '0'
