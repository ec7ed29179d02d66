"""Hosts and requests that give each of Nova's filters and weighers work."""

import datetime
import json
import uuid

from nova import objects
from nova.virt import hardware
from oslo_utils import timeutils

IMAGES = [str(uuid.UUID(int=n)) for n in (1, 2)]
#: Servers in a request.
SIZES = (1, 1, 2, 4, 7)
POLICIES = ['affinity', 'anti-affinity', 'soft-affinity', 'soft-anti-affinity']
MULTIPLIERS = [
    f'{name}_weight_multiplier'
    for name in (
        'ram cpu disk io_ops pci build_failure soft_affinity metrics '
        'soft_anti_affinity hypervisor_version num_instances image_props'
    ).split()
]

_DEVICE = {'vendor_id': '8086', 'product_id': '1520'}
_RESTRICTIONS = [
    {'ssd': 'true'},
    {'ssd': 'true', 'max_io_ops_per_host': '4'},
    {'filter_tenant_id': 'other'},
    {'instance_type': 'usual'},
    {'os_distro': 'debian', 'max_instances_per_host': '5'},
]
_EXTRA_SPECS = [
    {'aggregate_instance_extra_specs:ssd': 'true'},
    {'capabilities:cpu_info:vendor': 'Intel'},
    {'capabilities:free_ram_mb': '>= 3000'},
    {'trait:HW_CPU_X86_AVX2': 'required'},
]
_NUMA_SPECS = [
    {'hw:numa_nodes': '1'},
    {'hw:numa_nodes': '2'},
    {'hw:cpu_policy': 'dedicated'},
    {'hw:cpu_policy': 'dedicated', 'hw:cpu_thread_policy': 'require'},
    {'hw:mem_page_size': 'large'},
    {'hw:mem_page_size': 'any'},
]
_IMAGE_PROPERTIES = [
    {'hw_architecture': 'aarch64'},
    {'hw_architecture': 'x86_64', 'img_hv_requested_version': '>=8.0'},
    {'os_distro': 'debian'},
    {'os_distro': 'fedora'},
]


class RandomCloud:
    def __init__(self, cloud, chance, size):
        self._cloud = cloud
        self._chance = chance
        self.hosts = [f'host{n}' for n in range(size)]
        self._servers = {}
        for number, host in enumerate(self.hosts):
            self._add_host(host, f'192.0.2.{number * 16 % 256}')
        for host in self.hosts[-2:]:
            cloud.add_node(host, f'{host}-second', **self._node())
        for metadata in _RESTRICTIONS:
            cloud.add_aggregate(chance.sample(self.hosts, 3), **metadata)
        for _ in range(4):
            multipliers = {
                name: str(chance.choice([-2, 0, 0.3, 5]))
                for name in chance.sample(MULTIPLIERS, 3)
            }
            cloud.add_aggregate(chance.sample(self.hosts, 3), **multipliers)

    def stir(self):
        """Change some rows, as hosts do between requests."""
        for host in self._chance.sample(self.hosts, 2):
            usage = self._usage()
            usage['stats'] = json.dumps(usage['stats'])
            self._cloud.update_node(host, **usage)
        self._cloud.update_service(
            self._chance.choice(self.hosts),
            disabled=self._sometimes(0.15),
            forced_down=self._sometimes(0.15),
        )
        now = timeutils.utcnow().replace(microsecond=0)
        for host in self._chance.sample(self.hosts, 3):
            silence = datetime.timedelta(days=self._sometimes(0.15))
            self._cloud.update_service(host, last_seen_up=now - silence)

    def request(self, sizes=SIZES):
        """A RequestSpec and the UUIDs of its servers."""
        pick = self._chance.choice
        servers = [str(uuid.uuid4()) for _ in range(pick(sizes))]
        flavor = objects.Flavor(
            flavorid='random',
            name=pick(['usual', 'other']),
            vcpus=pick([2, 2, 4]),
            memory_mb=pick([512, 1024, 2048]),
            root_gb=pick([1, 20]),
            ephemeral_gb=0,
            swap=0,
            disabled=False,
            is_public=True,
            extra_specs={
                **self._maybe(0.25, _EXTRA_SPECS),
                **self._maybe(0.4, _NUMA_SPECS),
            },
        )
        image = objects.ImageMeta.from_dict(
            {
                'id': IMAGES[self._sometimes(0.05)],
                'properties': self._maybe(0.4, _IMAGE_PROPERTIES),
            }
        )
        spec = self._cloud.spec()
        spec.flavor, spec.image = flavor, image
        spec.num_instances = len(servers)
        spec.numa_topology = hardware.numa_get_constraints(flavor, image)
        spec.scheduler_hints = self._hints()
        if self._sometimes(0.2):
            spec.pci_requests.requests = [
                objects.InstancePCIRequest(
                    count=1,
                    spec=[_DEVICE],
                    alias_name='nic',
                    request_id=str(uuid.uuid4()),
                    numa_policy=pick(['preferred', 'legacy']),
                )
            ]
        if self._sometimes(0.4):
            spec.instance_group = self._group(servers)
        return spec, servers

    def _sometimes(self, probability):
        return self._chance.random() < probability

    def _maybe(self, probability, options):
        chosen = self._chance.choice(options)
        return dict(chosen) if self._sometimes(probability) else {}

    def _add_host(self, host, address):
        pick = self._chance.choice
        cell = pick(['cell1', 'cell2'])
        self._cloud.add_host(host, cell, host_ip=address, **self._node())
        for _ in range(pick([0, 1, 2])):
            image = {'image_os_distro': pick(['debian', 'fedora'])}
            server = self._cloud.add_server(host, system_metadata=image)
            self._servers[server] = host

    def _node(self):
        pick = self._chance.choice
        has_numa = self._sometimes(0.8)
        metric = {
            'name': 'cpu.percent',
            'value': self._chance.randrange(100),
            'source': 'libvirt',
            'timestamp': datetime.datetime(2024, 1, 1).isoformat(),
        }
        pools = [
            objects.PciDevicePool(
                numa_node=cell,
                count=pick([1, 2]),
                tags={'dev_type': 'type-PCI'},
                **_DEVICE,
            )
            for cell in range(pick([0, 1, 2]))
        ]
        architectures = pick([['x86_64'], ['x86_64', 'aarch64']])
        return {
            'traits': pick([[], ['HW_CPU_X86_AVX2']]),
            'inventory': {'PCPU': 8} if has_numa else {},
            'vcpus': pick([4, 8, 16]),
            'hypervisor_version': pick([7002000, 8000000, 9001000]),
            'cpu_info': json.dumps({'vendor': pick(['Intel', 'AMD'])}),
            'metrics': json.dumps([metric] if self._sometimes(0.9) else []),
            'numa_topology': self._numa()._to_json() if has_numa else None,
            'pci_device_pools': objects.PciDevicePoolList(objects=pools),
            'supported_hv_specs': [
                objects.HVSpec(arch=arch, hv_type='kvm', vm_mode='hvm')
                for arch in architectures
            ],
            **self._usage(),
        }

    def _usage(self):
        pick = self._chance.choice
        return {
            'vcpus_used': pick([0, 1, 3]),
            'free_ram_mb': pick([1024, 4096, 4096, 8000]),
            'free_disk_gb': pick([10, 50, 100]),
            'stats': {
                'num_instances': str(pick([0, 2, 4])),
                'io_workload': str(pick([0, 0, 1, 3])),
                'failed_builds': str(int(self._sometimes(0.1))),
            },
        }

    def _numa(self):
        threads = self._chance.choice([1, 2])
        huge_kb = self._chance.choice([2048, 1048576])
        return objects.NUMATopology(
            cells=[
                objects.NUMACell(
                    id=cell,
                    socket=0,
                    cpuset=set(range(8 * cell, 8 * cell + 4)),
                    pcpuset=set(range(8 * cell + 4, 8 * cell + 8)),
                    siblings=[
                        set(range(first, first + threads))
                        for first in range(8 * cell, 8 * cell + 8, threads)
                    ],
                    pinned_cpus=set(),
                    cpu_usage=0,
                    memory=4096,
                    memory_usage=0,
                    mempages=[
                        objects.NUMAPagesTopology(
                            size_kb=size, total=2**21 // size, used=0
                        )
                        for size in (4, huge_kb)
                    ],
                    network_metadata=objects.NetworkMetadata(
                        physnets=set(), tunneled=False
                    ),
                )
                for cell in (0, 1)
            ]
        )

    def _hints(self):
        servers = self._chance.sample(list(self._servers), 4)
        return self._maybe(
            0.3,
            [
                {'same_host': servers},
                {'different_host': servers},
                {'build_near_host_ip': ['192.0.2.1'], 'cidr': ['/25']},
                {'query': [json.dumps(['>=', '$free_ram_mb', 3000])]},
            ],
        )

    def _group(self, servers):
        policy = self._chance.choice(POLICIES)
        count = self._chance.randint(0, 1 if policy == 'affinity' else 4)
        members = self._chance.sample(list(self._servers), count)
        rules = {}
        if policy == 'anti-affinity':
            rules = self._maybe(0.5, [{'max_server_per_host': '2'}])
        group = objects.InstanceGroup(
            self._cloud.context,
            name='group',
            project_id='project',
            user_id='user',
            policy=policy,
            _rules=rules,
            members=members + servers,
        )
        group.create()
        group.hosts = sorted({self._servers[each] for each in members})
        return group
