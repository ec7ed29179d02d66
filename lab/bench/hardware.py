"""NUMA cells and PCI cards for a host's row, partly in use."""

from __future__ import annotations

import json
import random

from nova import objects

CARD = {'vendor_id': '8086', 'product_id': '1520'}


def columns(number: int, vcpus: int, memory_mb: int) -> dict[str, str]:
    """Two cells. Each has as many dedicated CPUs as shared ones."""
    chance = random.Random(number)

    def cell(side: int) -> objects.NUMACell:
        cpus = range(side * vcpus, (side + 1) * vcpus)
        shared, dedicated = cpus[: vcpus // 2], cpus[vcpus // 2 :]
        pages = memory_mb // 2 * 256
        return objects.NUMACell(
            id=side,
            socket=side,
            cpuset=set(shared),
            pcpuset=set(dedicated),
            siblings=[{cpu, cpu + 1} for cpu in cpus[::2]],
            pinned_cpus=set(dedicated[: chance.randint(0, len(dedicated))]),
            cpu_usage=chance.randint(0, vcpus),
            memory=memory_mb // 2,
            memory_usage=chance.randint(0, memory_mb // 2),
            mempages=[
                objects.NUMAPagesTopology(size_kb=4, total=pages, used=0)
            ],
            network_metadata=objects.NetworkMetadata(
                physnets=set(), tunneled=False
            ),
        )

    pools = [
        objects.PciDevicePool(
            numa_node=side, count=count, tags={'dev_type': 'type-PCI'}, **CARD
        )
        for side in (0, 1)
        if (count := chance.randint(0, 4))
    ]
    cards = objects.PciDevicePoolList(objects=pools)
    return {
        'numa_topology': objects.NUMATopology(
            cells=[cell(0), cell(1)]
        )._to_json(),
        'pci_stats': json.dumps(cards.obj_to_primitive()),
    }
