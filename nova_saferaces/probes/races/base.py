"""What every probe is made of."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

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

    def __init__(self, env: environment.Environment) -> None:
        self.env = env

    @abc.abstractmethod
    def prepare(self) -> None:
        """Pick hosts and run the controls. What it makes outlives trials."""

    @abc.abstractmethod
    def trial(self) -> Observation:
        """Race once. What it makes is removed before the next trial."""

    def working_hosts(
        self, least: int, most: int | None = None
    ) -> list[hosts_api.Host]:
        return take(self.env.working_hosts, least, most, 'working hosts')

    def require_room(
        self, hosts: Sequence[hosts_api.Host], each: int = 0, total: int = 0
    ) -> None:
        """Rule out that small servers failed because the hosts were full."""
        rooms = [self.env.room(host, self.env.small) for host in hosts]
        if min(rooms) < each or sum(rooms) < total:
            raise errors.CannotTell('the hosts have too little room')

    def require_no_other_tenants(
        self, hosts: Sequence[hosts_api.Host], ours: Sequence[tenant.Server]
    ) -> None:
        """Rule out that others' servers came to hosts that were empty."""
        for host in hosts:
            held = self.env.cloud.placement.get(
                f'/resource_providers/{host.provider}/allocations'
            )['allocations']
            if held.keys() - {server.id for server in ours}:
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


def require_built(servers: Sequence[tenant.Server]) -> None:
    """For a control, in which nothing races."""
    for server in servers:
        if not server.active:
            raise errors.CannotTell(
                f'with nothing racing, a boot failed: {server.fault}'
            )
