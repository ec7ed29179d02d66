"""Small compute hosts of each kind, on Nova's fake driver."""

import json

from nova import objects
from nova.virt import fake

PCI_CARD = {'vendor_id': '8086', 'product_id': '1520'}


class Plain(fake.FakeDriver):
    vcpus = 4
    memory_mb = 4096
    local_gb = 20

    def get_available_resource(self, nodename):
        # No two nodes have the same version, and Nova weighs it a little. So
        # no two weigh the same, and only one host is the best.
        number = int(''.join(filter(str.isdigit, nodename)).ljust(2, '0'))
        return {
            **super().get_available_resource(nodename),
            'hypervisor_version': 1000 + number,
            **self.hardware(),
        }

    def hardware(self):
        return {}

    def post_live_migration(self, context, instance, *args, **kwargs):
        self.destroy(context, instance, network_info=None)


class Numa(Plain):
    """Two NUMA cells, each with two shared and two dedicated CPUs."""

    capabilities = {**Plain.capabilities, 'supports_pcpus': True}

    def hardware(self):
        cells = [self._cell(0), self._cell(1)]
        return {'numa_topology': objects.NUMATopology(cells=cells)._to_json()}

    def _cell(self, number):
        cpus = range(4 * number, 4 * number + 4)
        pages = objects.NUMAPagesTopology(size_kb=4, total=2**19, used=0)
        return objects.NUMACell(
            id=number,
            socket=0,
            cpuset=set(cpus[:2]),
            pcpuset=set(cpus[2:]),
            siblings=[{cpu} for cpu in cpus],
            pinned_cpus=set(),
            cpu_usage=0,
            memory=2048,
            memory_usage=0,
            mempages=[pages],
        )

    def update_provider_tree(self, provider_tree, nodename, allocations=None):
        super().update_provider_tree(provider_tree, nodename, allocations)
        inventory = provider_tree.data(nodename).inventory
        provider_tree.update_inventory(
            nodename, {**inventory, 'PCPU': {'total': 4}}
        )

    def check_can_live_migrate_destination(self, context, instance, *args):
        data = super().check_can_live_migrate_destination(
            context, instance, *args
        )
        if instance.numa_topology:
            data.src_supports_numa_live_migration = True
            data.dst_supports_numa_live_migration = True
        return data


class Devices(Plain):
    """Two PCI cards, and two GPUs that each give one vGPU."""

    def hardware(self):
        cards = [
            {
                **PCI_CARD,
                'address': f'0000:0{bus}:00.0',
                'dev_type': 'type-PCI',
                'numa_node': None,
                'label': 'card',
            }
            for bus in (1, 2)
        ]
        return {'pci_passthrough_devices': json.dumps(cards)}

    def update_provider_tree(self, provider_tree, nodename, allocations=None):
        super().update_provider_tree(provider_tree, nodename, allocations)
        for gpu in (f'{nodename}_gpu0', f'{nodename}_gpu1'):
            if not provider_tree.exists(gpu):
                provider_tree.new_child(gpu, nodename)
            provider_tree.update_inventory(gpu, {'VGPU': {'total': 1}})


class Ironic(Plain):
    """One service for two nodes, each of which is taken whole."""

    def init_host(self, host):
        super().init_host(host)
        self._set_nodes([f'{host}-node0', f'{host}-node1'])

    def hardware(self):
        return {'hypervisor_type': 'ironic'}

    def update_provider_tree(self, provider_tree, nodename, allocations=None):
        provider_tree.update_inventory(
            nodename, {'CUSTOM_METAL': {'total': 1}}
        )


DRIVERS = {'plain': Plain, 'numa': Numa, 'devices': Devices, 'ironic': Ironic}
