"""The compute hosts a run may use, their room and their aggregates."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from typing import Dict

from nova_saferaces.probes import cloud as cloud_api
from nova_saferaces.probes import errors

DEFAULT_HOST_COUNT = 14
RETAG_ATTEMPTS = 20

# Amounts by placement resource class.
Resources = Dict[str, int]


class Host:
    """One compute host, from its entry in the list of hypervisors."""

    def __init__(self, cloud: cloud_api.Cloud, node: cloud_api.Json) -> None:
        self.name: str = node['service']['host']
        self.provider: str = node['id']
        self.service_id: str = node['service']['id']
        self._cloud = cloud
        inventories = self.read('inventories')
        self.capacity = {
            kind: int((i['total'] - i['reserved']) * i['allocation_ratio'])
            for kind, i in inventories.items()
        }
        self.max_unit = {k: i['max_unit'] for k, i in inventories.items()}

    def read(self, part: str) -> cloud_api.Json:
        path = f'/resource_providers/{self.provider}/{part}'
        return self._cloud.placement.get(path)[part]

    def usage(self) -> collections.Counter[str]:
        """What placement has handed out here; empty if nothing."""
        return +collections.Counter(self.read('usages'))

    def slots(self, size: Resources, used: Resources | None = None) -> int:
        """How many servers of this size fit beside what is used."""
        # A class that the host lacks, such as shared disk, sets no limit.
        kinds = size.keys() & self.capacity.keys()
        if any(size[kind] > self.max_unit[kind] for kind in kinds):
            return 0
        free = collections.Counter(self.capacity)
        free.subtract(used or {})
        fits = (free[kind] // size[kind] for kind in kinds)
        return max(0, min(fits, default=0))


def retag(
    cloud: cloud_api.Cloud, provider: str, kind: str, tag: str, wanted: bool
) -> None:
    """Add or remove one trait or aggregate, and keep the others."""
    path = f'/resource_providers/{provider}/{kind}'
    for _ in range(RETAG_ATTEMPTS):
        # The body carries the generation, so nobody's change is overwritten.
        body = cloud.placement.get(path)
        if (tag in body[kind]) == wanted:
            return
        body[kind] = list(set(body[kind]) ^ {tag})
        if cloud.placement.request('PUT', path, body, allow=[409]).ok:
            return
    raise errors.CannotTell(f'provider {provider} changes too fast to update')


def alike(hosts: Sequence[Host]) -> list[Host]:
    """The largest set of hosts of one size, which weighers rank evenly."""
    by_size = collections.defaultdict(list)
    for host in hosts:
        by_size[frozenset(host.capacity.items())].append(host)
    return max(by_size.values(), key=len, default=[])


def choose(cloud: cloud_api.Cloud, names: Sequence[str]) -> list[Host]:
    """The named hosts, or else the emptiest ones. Changes nothing."""
    page = cloud.compute.get('/os-hypervisors/detail')
    nodes = page['hypervisors']
    while page['hypervisors'] and page.get('hypervisors_links'):
        marker = nodes[-1]['id']
        page = cloud.compute.get('/os-hypervisors/detail', marker=marker)
        nodes += page['hypervisors']
    node_counts = collections.Counter(n['service']['host'] for n in nodes)
    fit = {
        node['service']['host']: node
        for node in nodes
        if (node['state'], node['status']) == ('up', 'enabled')
        and node['hypervisor_type'] != 'ironic'
        and node_counts[node['service']['host']] == 1
    }
    for name in names:
        if name not in fit:
            raise errors.CannotTell(
                f'{name} is not an enabled, running host with one hypervisor'
            )
    if not fit:
        raise errors.CannotTell('the cloud has no enabled, running host')
    emptiest = sorted(fit, key=lambda n: (fit[n]['running_vms'] or 0, n))
    chosen = dict.fromkeys(names or emptiest[:DEFAULT_HOST_COUNT])
    return [Host(cloud, fit[name]) for name in chosen]


class Aggregate:
    """A temporary host aggregate, as the API has shown it."""

    def __init__(self, cloud: cloud_api.Cloud, shown: cloud_api.Json) -> None:
        self.name = shown['name']
        self._cloud = cloud
        self._uuid = shown['uuid']
        self._path = f'/os-aggregates/{shown["id"]}'

    def add(self, host: Host, allow: Collection[int] = ()) -> int:
        return self._act({'add_host': {'host': host.name}}, allow)

    def remove(self, host: Host, allow: Collection[int] = ()) -> int:
        return self._act({'remove_host': {'host': host.name}}, allow)

    def set_key(self, key: str) -> None:
        self._act({'set_metadata': {'metadata': {key: 'true'}}}, ())

    def host_names(self) -> set[str]:
        return set(self._cloud.compute.get(self._path)['aggregate']['hosts'])

    def providers(self) -> set[str]:
        """The members according to placement."""
        listed = self._cloud.placement.get(
            '/resource_providers', member_of=self._uuid
        )
        return {provider['uuid'] for provider in listed['resource_providers']}

    def delete(self, host_names: Sequence[str]) -> None:
        for name in host_names:
            self._act({'remove_host': {'host': name}}, [404])
        # A race that was seen may have left members in placement alone.
        for provider in self.providers():
            retag(self._cloud, provider, 'aggregates', self._uuid, False)
        self._cloud.compute.delete(self._path)

    def _act(self, action: cloud_api.Json, allow: Collection[int]) -> int:
        path = f'{self._path}/action'
        return self._cloud.compute.post(path, action, allow).status_code
