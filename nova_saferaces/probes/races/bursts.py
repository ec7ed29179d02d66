"""Does a burst of boots get exactly the servers and allocations it should?"""

from __future__ import annotations

import collections

from nova_saferaces.probes import errors
from nova_saferaces.probes import hosts as hosts_api
from nova_saferaces.probes import tenant
from nova_saferaces.probes.races import base


class MixedBurst(base.Probe):
    """The burst of Launchpad bug 1739323."""

    name = 'mixed-burst'
    creates = 'a server of 16 CPUs and 48 GB; 11 of 1 CPU and 1 GB'
    small_count = 11

    def prepare(self) -> None:
        self.hosts = self.env.working_hosts
        self.large = self._size(16, 48)
        self.small = self._size(1, 1)
        self._require_room_in_any_order()
        large = tenant.Boot(self.env.flavor(self.hosts, self.large))
        small = tenant.Boot(self.env.flavor(self.hosts, self.small))
        self.boots = [large] + [small] * self.small_count
        with self.env.cleanup.scope():
            for boot in (large, small):
                base.require_built(self.env.tenant.boot(boot))

    def trial(self) -> base.Observation:
        self._require_room_in_any_order()
        servers = self.env.tenant.boot(*self.boots)
        return base.Observation(
            all(server.active for server in servers), tenant.tally(servers)
        )

    def _size(self, cpus: int, ram_gb: int) -> hosts_api.Resources:
        ram = max(ram_gb * 1024, self.env.small['MEMORY_MB'])
        return {**self.env.small, 'VCPU': cpus, 'MEMORY_MB': ram}

    def _require_room_in_any_order(self) -> None:
        """Small servers that go first may rightly crowd the large one out."""
        to_crowd_out = 0
        for host in self.hosts:
            used = host.usage()
            if host.slots(self.large, used):
                used.update(self.large)
                to_crowd_out += host.slots(self.small, used) + 1
        if to_crowd_out <= self.small_count:
            raise errors.CannotTell(
                'the hosts lack room for a server of 16 CPUs and 48 GB once '
                'the 11 small ones are placed'
            )


class ExactFill(base.Probe):
    name = 'exact-fill'
    per_host = 4
    most_hosts = 10
    creates = (
        f'servers that take ALL the CPUs of up to {most_hosts} empty hosts, '
        f'usually {per_host} to a host'
    )

    def prepare(self) -> None:
        hosts = self.alike_hosts(self.most_hosts, empty=True)
        host = hosts[0]
        # Idle CPUs cost a host nothing; filling its memory could hurt it.
        share = max(1, host.capacity.get('VCPU', 0) // self.per_host)
        cpus = min(share, host.max_unit.get('VCPU', 1))
        self.use(hosts, {**self.env.small, 'VCPU': cpus})
        slots = host.slots(self.size)
        self.count = slots * len(hosts)
        # A filter may cap a host below what placement would allow.
        with self.env.cleanup.scope():
            base.require_built(
                self.boot(host=host, count=slots),
                f'with nothing racing, {host.name} did not take {slots} '
                f'servers',
            )

    def trial(self) -> base.Observation:
        if any(host.usage() for host in self.hosts):
            raise errors.CannotTell('the hosts are no longer empty')
        servers = self.boot(self.count)
        placed = all(server.active for server in servers)
        if not placed:
            self.require_no_other_tenants(servers)
        return base.Observation(
            placed,
            f'{self.count} servers for the {self.count} places on '
            f'{len(self.hosts)} hosts: {tenant.tally(servers)}',
        )


class MultiCreate(base.Probe):
    """Each server of one request is built, and holds one allocation."""

    name = 'multi-create'
    creates = 'up to 10 servers'

    def prepare(self) -> None:
        self.use(self.working_hosts(2, 10))
        # A server for every host leaves stock Nova no alternates.
        self.count = len(self.hosts)

    def trial(self) -> base.Observation:
        self.require_room(self.hosts, total=self.count)
        servers = self.boot(count=self.count)
        exact = sum(self._holds_its_own(s) for s in servers if s.active)
        # Counted by project, so claims that no server accounts for show.
        held = self.env.tenant.usage()['VCPU'] // self.size['VCPU']
        text = f'{tenant.tally(servers)}; resources held for {held}'
        misplaced = sum(server.active for server in servers) - exact
        if misplaced:
            text += f'; {misplaced} hold more or less than their own'
        return base.Observation(exact == held == self.count, text)

    def _holds_its_own(self, server: tenant.Server) -> bool:
        path = f'/allocations/{server.id}'
        allocations = self.env.cloud.placement.get(path)['allocations']
        held: collections.Counter[str] = collections.Counter()
        for allocation in allocations.values():
            held.update(allocation['resources'])
        on_hosts = [h.name for h in self.hosts if h.provider in allocations]
        return on_hosts == [server.host] and held == self.size


class Quota(base.Probe):
    """A burst over quota gets exactly its quota."""

    name = 'quota'
    limit = 10
    own_tenant: tenant.Tenant
    creates = (
        f'a second project with a quota of {limit}; up to {2 * limit} servers'
    )

    def prepare(self) -> None:
        self.use(self.working_hosts(1))
        self.own_tenant = self.env.new_tenant(quota=self.limit)
        with self.env.cleanup.scope():
            if self.boot(count=self.limit + 1)[0].status != 'REFUSED':
                raise errors.CannotTell(
                    f'the quota is not enforced: one request for '
                    f'{self.limit + 1} servers was taken'
                )
            if self.boot(count=self.limit)[0].status == 'REFUSED':
                raise errors.CannotTell(
                    f'a tighter limit applies: one request for {self.limit} '
                    f'servers was refused'
                )

    def trial(self) -> base.Observation:
        self.require_room(self.hosts, total=2 * self.limit)
        servers = self.boot(2 * self.limit)
        active = sum(server.active for server in servers)
        refused = sum(server.status == 'REFUSED' for server in servers)
        held = self.own_tenant.usage()['VCPU']
        return base.Observation(
            active == refused == held == self.limit,
            f'quota {self.limit}: {tenant.tally(servers)}; resources held '
            f'for {held}',
        )
