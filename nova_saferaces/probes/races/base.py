"""What every probe is made of."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

from nova_saferaces.probes import environment
from nova_saferaces.probes import errors
from nova_saferaces.probes import hosts as hosts_api
from nova_saferaces.probes import tenant


class Observation(NamedTuple):
    right: bool
    text: str


class Probe(abc.ABC):
    """Either step raises ``CannotTell`` rather than guess."""

    name: str
    # The most that one trial has at a time, for the user to agree to.
    creates: str
    hosts: list[hosts_api.Host]
    flavor: str
    own_tenant: tenant.Tenant | None = None

    def __init__(self, env: environment.Environment) -> None:
        self.env = env

    @abc.abstractmethod
    def prepare(self) -> None:
        """Pick hosts and run the controls. What it makes outlives trials."""

    @abc.abstractmethod
    def trial(self) -> Observation:
        """Race once. What it makes is removed before the next trial."""

    def use(
        self,
        hosts: list[hosts_api.Host],
        size: hosts_api.Resources | None = None,
    ) -> None:
        """Have `boot` put servers of this size on these hosts."""
        self.hosts = hosts
        self.size = size or self.env.small
        self.flavor = self.env.flavor(hosts, size)

    def boot(self, requests: int = 1, **options: Any) -> list[tenant.Server]:
        """Send equal requests at once. The options go to `tenant.Boot`."""
        request = tenant.Boot(self.flavor, **options)
        return (self.own_tenant or self.env.tenant).boot(*[request] * requests)

    def working_hosts(
        self, least: int, most: int | None = None
    ) -> list[hosts_api.Host]:
        return take(self.env.working_hosts, least, most, 'working hosts')

    def alike_hosts(self, most: int, empty: bool) -> list[hosts_api.Host]:
        hosts, kind = self.env.working_hosts, 'working hosts of one size'
        if empty:
            hosts, kind = [h for h in hosts if not h.usage()], f'empty {kind}'
        return take(hosts_api.alike(hosts), 2, most, kind)

    def require_room(
        self, hosts: Sequence[hosts_api.Host], each: int = 0, total: int = 0
    ) -> int:
        """Rule out that the hosts are full; return the least room on one."""
        rooms = [host.slots(self.env.small, host.usage()) for host in hosts]
        if min(rooms) < each or sum(rooms) < total:
            raise errors.CannotTell('the hosts have too little room')
        return min(rooms)

    def require_no_other_tenants(self, ours: Sequence[tenant.Server]) -> None:
        """Rule out that others' servers came to hosts that were empty."""
        for host in self.hosts:
            if host.read('allocations').keys() - {s.id for s in ours}:
                raise errors.CannotTell(
                    f"another tenant's server took room on {host.name}"
                )


def take(
    hosts: Sequence[hosts_api.Host], least: int, most: int | None, kind: str
) -> list[hosts_api.Host]:
    if len(hosts) < least:
        raise errors.CannotTell(
            f'needs {least} or more {kind}; found {len(hosts)}'
        )
    return list(hosts[:most])


def require_built(
    servers: Sequence[tenant.Server],
    problem: str = 'with nothing racing, a boot failed',
) -> None:
    """For a control, in which nothing races."""
    for server in servers:
        if not server.active:
            raise errors.CannotTell(f'{problem}: {server.fault}')
