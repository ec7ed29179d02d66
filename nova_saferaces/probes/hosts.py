"""The compute hosts a run may use, and the room on them."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
import dataclasses
from typing import Any, Dict

from nova_saferaces.probes import cloud as cloud_api
from nova_saferaces.probes import errors

DEFAULT_HOST_COUNT = 14
RETAG_ATTEMPTS = 20

# Amounts by placement resource class.
Resources = Dict[str, int]


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    provider: str
    service_id: str
    capacity: Resources = dataclasses.field(compare=False)
    max_unit: Resources = dataclasses.field(compare=False)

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


def usage(cloud: cloud_api.Cloud, host: Host) -> Resources:
    """What placement has handed out on a host; empty if nothing."""
    reply = cloud.placement.get(f'/resource_providers/{host.provider}/usages')
    return {kind: used for kind, used in reply['usages'].items() if used}


def retag(
    cloud: cloud_api.Cloud,
    provider: str,
    kind: str,
    add: str | None = None,
    remove: str | None = None,
) -> None:
    """Change one of a provider's traits or aggregates, and keep the rest."""
    path = f'/resource_providers/{provider}/{kind}'
    for _ in range(RETAG_ATTEMPTS):
        # The body carries the generation, so nobody's change is overwritten.
        body = cloud.placement.get(path)
        tags = {*body[kind], add} - {remove, None}
        if tags == set(body[kind]):
            return
        body[kind] = list(tags)
        reply = cloud.placement.request('PUT', path, body, allow=[409])
        if reply.status != 409:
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
    nodes = list(_hypervisors(cloud))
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
    return [_describe(cloud, fit[name]) for name in chosen]


def _hypervisors(cloud: cloud_api.Cloud) -> Iterator[dict[str, Any]]:
    page = cloud.compute.get('/os-hypervisors/detail')
    yield from page['hypervisors']
    while page['hypervisors'] and page.get('hypervisors_links'):
        page = cloud.compute.get(
            '/os-hypervisors/detail', marker=page['hypervisors'][-1]['id']
        )
        yield from page['hypervisors']


def _describe(cloud: cloud_api.Cloud, node: dict[str, Any]) -> Host:
    inventories = cloud.placement.get(
        f'/resource_providers/{node["id"]}/inventories'
    )['inventories']
    return Host(
        name=node['service']['host'],
        provider=node['id'],
        service_id=node['service']['id'],
        capacity={
            kind: int((i['total'] - i['reserved']) * i['allocation_ratio'])
            for kind, i in inventories.items()
        },
        max_unit={kind: i['max_unit'] for kind, i in inventories.items()},
    )
