"""Do group policies and the weighers hold for servers booted at once?"""

from __future__ import annotations

from nova_saferaces.probes import errors
from nova_saferaces.probes import tenant
from nova_saferaces.probes.races import base


class HardPolicy(base.Probe):
    policy: str
    filter_name: str
    # The index of a host that a member may not take once host 0 has one.
    barred: int
    most_hosts = 10

    def prepare(self) -> None:
        self.use(self.working_hosts(2, self.most_hosts))
        self.env.control_once(self.filter_name, self._control)

    def _control(self) -> None:
        """One by one, the scheduler must refuse to break the policy."""
        group = self.env.tenant.group(self.policy)
        first = self.boot(host=self.hosts[0], group=group)
        base.require_built(first, f'a lone {self.policy} member failed')
        [second] = self.boot(host=self.hosts[self.barred], group=group)
        if not second.no_valid_host:
            raise errors.CannotTell(
                f'{self.filter_name} is not enabled: with nothing racing, '
                f'the scheduler broke the policy'
            )

    def burst(
        self, expected: list[int], surplus: int = 0, **rules: int
    ) -> base.Observation:
        """Members must lie as expected, and the surplus get NoValidHost."""
        group = self.env.tenant.group(self.policy, **rules)
        servers = self.boot(sum(expected) + surplus, group=group)
        spread = tenant.per_host(servers)
        # The compute's late check hides a wrong choice by rescheduling.
        rescheduled = sum(
            self.env.tenant.was_rescheduled(s) for s in servers if s.active
        )
        return base.Observation(
            spread == expected
            and not rescheduled
            and all(s.active or s.no_valid_host for s in servers),
            f'{tenant.tally(servers)}; hosts used: {len(spread)}, most on '
            f'one: {max(spread, default=0)}, rescheduled: {rescheduled}',
        )


class AntiAffinity(HardPolicy):
    name = 'anti-affinity'
    creates = 'a server group; up to 10 servers'
    policy = 'anti-affinity'
    filter_name = 'ServerGroupAntiAffinityFilter'
    per_host = 1
    surplus = 0
    barred = 0

    def trial(self) -> base.Observation:
        self.require_room(self.hosts, each=self.per_host)
        expected = [self.per_host] * len(self.hosts)
        return self.burst(
            expected, self.surplus, max_server_per_host=self.per_host
        )


class AntiAffinitySurplus(AntiAffinity):
    name = 'anti-affinity-surplus'
    creates = 'a server group; up to 12 servers'
    surplus = 2


class MaxPerHost(AntiAffinity):
    name = 'max-per-host'
    most_hosts = 4
    per_host = 2
    surplus = 2


class Affinity(HardPolicy):
    name = 'affinity'
    members = 10
    creates = f'a server group; up to {members} servers'
    policy = 'affinity'
    filter_name = 'ServerGroupAffinityFilter'
    barred = 1

    def trial(self) -> base.Observation:
        # Whichever host the first member picks must hold them all.
        room = self.require_room(self.hosts, each=2)
        return self.burst([min(self.members, room)])


class Spread(base.Probe):
    """Does a burst spread or pack as the same boots do one by one?"""

    name = 'spread'
    creates = 'up to 6 servers, on empty hosts'
    policy: str | None = None
    no_pattern = 'the weighers neither spread nor pack them'

    def prepare(self) -> None:
        self.use(self.alike_hosts(6, empty=not self.policy))
        with self.env.cleanup.scope():
            group = self._group()
            servers = [self.boot(group=group)[0] for _ in self.hosts]
        base.require_built(servers)
        self.expected = tenant.per_host(servers)
        spreads = self.expected[0] == 1 and self.policy != 'soft-affinity'
        packs = len(self.expected) == 1 and self.policy != 'soft-anti-affinity'
        if not spreads and not packs:
            raise errors.CannotTell(
                f'one by one, the servers lie {_pattern(self.expected)}: '
                f'{self.no_pattern}'
            )

    def trial(self) -> base.Observation:
        self.require_room(self.hosts, each=self.expected[0])
        servers = self.boot(len(self.hosts), group=self._group())
        spread = tenant.per_host(servers)
        if spread != self.expected and not self.policy:
            self.require_no_other_tenants(servers)
        return base.Observation(
            spread == self.expected,
            f'{tenant.tally(servers)}; per host {_pattern(spread)}, one by '
            f'one {_pattern(self.expected)}',
        )

    def _group(self) -> str | None:
        return self.env.tenant.group(self.policy) if self.policy else None


class SoftAffinity(Spread):
    name = policy = 'soft-affinity'
    creates = 'a server group; up to 6 servers'
    no_pattern = 'other weighers outweigh the policy; raise its multiplier'


class SoftAntiAffinity(SoftAffinity):
    name = policy = 'soft-anti-affinity'


def _pattern(per_host: list[int]) -> str:
    return '+'.join(map(str, per_host)) or '0'
