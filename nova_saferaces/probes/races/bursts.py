"""Is every server of a burst placed when there is room for all?"""

from __future__ import annotations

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
        self.hosts = self.bench.working_hosts
        self.large = self._size(16, 48)
        self.small = self._size(1, 1)
        self._require_room_in_any_order()
        large = tenant.Boot(self.bench.flavor(self.hosts, self.large))
        small = tenant.Boot(self.bench.flavor(self.hosts, self.small))
        self.boots = [large] + [small] * self.small_count
        with self.bench.ledger.scope():
            for boot in (large, small):
                [server] = self.bench.tenant.boot(boot)
                if not server.active:
                    raise errors.CannotTell(
                        f'with nothing racing, a boot failed: {server.fault}'
                    )

    def trial(self) -> base.Observation:
        self._require_room_in_any_order()
        servers = self.bench.tenant.boot(*self.boots)
        return base.Observation(
            all(server.active for server in servers), tenant.tally(servers)
        )

    def _size(self, cpus: int, ram_gb: int) -> hosts_api.Resources:
        ram = max(ram_gb * 1024, self.bench.small['MEMORY_MB'])
        return {**self.bench.small, 'VCPU': cpus, 'MEMORY_MB': ram}

    def _require_room_in_any_order(self) -> None:
        """Small servers that go first may rightly crowd the large one out."""
        to_crowd_out = 0
        for host in self.hosts:
            used = hosts_api.usage(self.bench.cloud, host)
            if host.slots(self.large, used):
                for kind, amount in self.large.items():
                    used[kind] = used.get(kind, 0) + amount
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
        self.hosts = base.take(
            hosts_api.alike(self.bench.empty(self.bench.working_hosts)),
            2,
            self.most_hosts,
            'empty working hosts of one size',
        )
        host = self.hosts[0]
        # Idle CPUs cost a host nothing; filling its memory could hurt it.
        share = max(1, host.capacity.get('VCPU', 0) // self.per_host)
        size = {
            **self.bench.small,
            'VCPU': min(share, host.max_unit.get('VCPU', 1)),
        }
        self.count = host.slots(size) * len(self.hosts)
        self.flavor = self.bench.flavor(self.hosts, size)
        with self.bench.ledger.scope():
            self._control(host, host.slots(size))

    def trial(self) -> base.Observation:
        if self.bench.empty(self.hosts) != self.hosts:
            raise errors.CannotTell('the hosts are no longer empty')
        servers = self.bench.tenant.boot(
            *[tenant.Boot(self.flavor)] * self.count
        )
        placed = all(server.active for server in servers)
        if not placed:
            self.require_no_strangers(self.hosts, servers)
        return base.Observation(
            placed,
            f'{self.count} servers for the {self.count} places on '
            f'{len(self.hosts)} hosts: {tenant.tally(servers)}',
        )

    def _control(self, host: hosts_api.Host, slots: int) -> None:
        """A filter may cap a host below what placement would allow."""
        together = tenant.Boot(self.flavor, host, count=slots)
        for server in self.bench.tenant.boot(together):
            if not server.active:
                raise errors.CannotTell(
                    f'with nothing racing, {host.name} did not take {slots} '
                    f'servers: {server.fault}'
                )
