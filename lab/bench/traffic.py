"""The requests of a real cloud: many flavors, in zones, some in groups."""

from __future__ import annotations

import random
from typing import Any
import uuid

from nova import objects
from nova.virt import hardware

from lab import scheduler_rpc
from lab.bench import fleet
from lab.bench import hardware as devices

# CPUs and gigabytes of memory and of disk, the most popular first.
_FLAVORS = [
    (cpus, cpus * memory, disk)
    for disk in (20, 80)
    for cpus in (2, 1, 4, 8, 16, 32)
    for memory in (4, 2, 1)
]
_IMAGES = [{}, {'hw_architecture': 'x86_64'}, {'os_distro': 'debian'}]
_EXTRA_SPECS = {
    'everyday': {},
    'too-large': {'resources:MEMORY_MB': str(2**21)},
    'filtered': {'capabilities:hypervisor_type': 'other'},
    'numa': {'hw:numa_nodes': '2'},
    'pinned': {'hw:cpu_policy': 'dedicated'},
    'pci': {},
    'vgpu': {'resources:VGPU': '1'},
}
_SHARE_IN_ZONES = 0.6
_SHARE_IN_GROUPS = 0.1


class Traffic:
    """Each contender has its own, and so gets the same requests."""

    def __init__(self, kind: str, seed: int) -> None:
        self._kind = kind
        self._chance = random.Random(seed)

    def request(self, group: Any) -> scheduler_rpc.Request:
        """Some join `group`."""
        chance, kind = self._chance, self._kind
        flavors = _FLAVORS
        if kind in ('numa', 'pinned'):
            flavors = [each for each in flavors if 2 <= each[0] <= 8]
        odds = [1 / rank for rank in range(1, len(flavors) + 1)]
        ((cpus, memory, disk),) = chance.choices(flavors, odds)
        request = scheduler_rpc.new_request(
            1, memory * 1024, _EXTRA_SPECS[kind]
        )
        spec = request.spec
        spec.flavor.vcpus, spec.flavor.root_gb = cpus, disk
        properties = chance.choice(_IMAGES)
        spec.image = objects.ImageMeta.from_dict({'properties': properties})
        spec.numa_topology = hardware.numa_get_constraints(
            spec.flavor, spec.image
        )
        if kind == 'pci':
            wanted = objects.InstancePCIRequest(
                count=1,
                spec=[devices.CARD],
                alias_name='card',
                request_id=str(uuid.uuid4()),
                numa_policy='legacy',
            )
            spec.pci_requests = objects.InstancePCIRequests(requests=[wanted])
        if chance.random() < _SHARE_IN_ZONES:
            spec.availability_zone = f'zone-{chance.randint(1, fleet.ZONES)}'
        if chance.random() < _SHARE_IN_GROUPS:
            spec.instance_group = group
        return request
