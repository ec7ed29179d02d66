"""Do hard server group policies hold for members booted at once?"""

from __future__ import annotations

from nova_saferaces.probes import errors
from nova_saferaces.probes import hosts as hosts_api
from nova_saferaces.probes import tenant
from nova_saferaces.probes.races import base


class HardPolicy(base.Probe):
    policy: str
    filter_name: str
    most_hosts = 10

    def prepare(self) -> None:
        self.hosts = self.working_hosts(2, self.most_hosts)
        self.flavor = self.env.flavor(self.hosts)

    def control(self, allowed: hosts_api.Host, barred: hosts_api.Host) -> None:
        """One by one, the scheduler must refuse to break the policy."""

        def boot_one_by_one() -> None:
            group = self.env.tenant.group(self.policy)
            [first] = self.env.tenant.boot(
                tenant.Boot(self.flavor, allowed, group)
            )
            if not first.active:
                raise errors.CannotTell(
                    f'a lone {self.policy} member failed: {first.fault}'
                )
            [second] = self.env.tenant.boot(
                tenant.Boot(self.flavor, barred, group)
            )
            if not second.no_valid_host:
                raise errors.CannotTell(
                    f'{self.filter_name} is not enabled: with nothing '
                    f'racing, the scheduler broke the policy'
                )

        self.env.control_once(self.filter_name, boot_one_by_one)

    def burst(self, count: int, **rules: int) -> list[tenant.Server]:
        group = self.env.tenant.group(self.policy, **rules)
        boot = tenant.Boot(self.flavor, group=group)
        return self.env.tenant.boot(*[boot] * count)

    def judge(
        self, servers: list[tenant.Server], expected: list[int]
    ) -> base.Observation:
        """Members must lie as expected, and any others get NoValidHost."""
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

    def prepare(self) -> None:
        super().prepare()
        self.control(self.hosts[0], barred=self.hosts[0])

    def trial(self) -> base.Observation:
        self.require_room(self.hosts, each=self.per_host)
        expected = [self.per_host] * len(self.hosts)
        servers = self.burst(
            sum(expected) + self.surplus, max_server_per_host=self.per_host
        )
        return self.judge(servers, expected)


class AntiAffinitySurplus(AntiAffinity):
    name = 'anti-affinity-surplus'
    creates = 'a server group; up to 12 servers'
    surplus = 2


class MaxPerHost(AntiAffinity):
    name = 'max-per-host'
    creates = 'a server group; up to 10 servers'
    most_hosts = 4
    per_host = 2
    surplus = 2


class Affinity(HardPolicy):
    name = 'affinity'
    members = 10
    creates = f'a server group; up to {members} servers'
    policy = 'affinity'
    filter_name = 'ServerGroupAffinityFilter'

    def prepare(self) -> None:
        super().prepare()
        self.control(self.hosts[0], barred=self.hosts[1])

    def trial(self) -> base.Observation:
        # Whichever host the first member picks must hold them all.
        self.require_room(self.hosts, each=2)
        rooms = [self.env.room(h, self.env.small) for h in self.hosts]
        count = min(self.members, *rooms)
        return self.judge(self.burst(count), [count])
