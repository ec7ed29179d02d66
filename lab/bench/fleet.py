"""Hosts and servers that exist only as rows in Nova and placement."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
import json
import random
from typing import Any, NamedTuple
import uuid

from nova import objects
from nova.objects import service

from lab import mariadb
from lab.bench import hardware
from lab.cloud import Lab

SERVERS_PER_HOST = 20
AGGREGATES = 50

ZONES = 3
_RACKS = 36
_CPU_RATIO = 4
# CPUs, megabytes of memory and gigabytes of disk.
_SIZES = [
    (32, 131072, 2000),
    (64, 262144, 4000),
    (96, 393216, 4000),
    (128, 786432, 8000),
]
_CLASSES = {'VCPU': 'vcpus', 'MEMORY_MB': 'memory_mb', 'DISK_GB': 'root_gb'}
_TRAITS = (
    'COMPUTE_DEVICE_TAGGING',
    'COMPUTE_IMAGE_TYPE_QCOW2',
    'COMPUTE_IMAGE_TYPE_RAW',
    'COMPUTE_NET_ATTACH_INTERFACE',
    'COMPUTE_NODE',
    'COMPUTE_TRUSTED_CERTS',
    'COMPUTE_VOLUME_EXTEND',
    'COMPUTE_VOLUME_MULTI_ATTACH',
    'HW_CPU_X86_AVX2',
    'OWNER_NOVA',
)
_CPU_INFO = json.dumps(
    {'arch': 'x86_64', 'features': [f'feature{n}' for n in range(100)]}
)
_RESIDENTS = 'residents'
_GUESTS = 'guests'


class Host(NamedTuple):
    id: int
    name: str
    uuid: str
    vcpus: int
    memory_mb: int
    disk_gb: int
    aggregates: tuple[int, ...]


def host(number: int) -> Host:
    """The same in every run: in a zone, in a rack and maybe in a pool."""
    chance = random.Random(number)
    rack = number % _RACKS
    aggregates = [1 + rack % ZONES, 1 + ZONES + rack]
    if chance.random() < 0.5:
        aggregates.append(chance.randint(1 + ZONES + _RACKS, AGGREGATES))
    return Host(
        number,
        f'host-{number:05}',
        str(uuid.UUID(int=chance.getrandbits(128), version=4)),
        *chance.choice(_SIZES),
        tuple(aggregates),
    )


def aggregate_uuid(number: int) -> str:
    return str(uuid.UUID(int=number, version=4))


def three_racks(turn: int) -> list[str]:
    """Their aggregates. Of 10,000 hosts, placement offers all in them."""
    racks = (n % _RACKS for n in range(3 * turn, 3 * turn + 3))
    return [aggregate_uuid(1 + ZONES + rack) for rack in racks]


def aggregate_metadata(number: int) -> dict[str, str]:
    if number <= ZONES:
        return {'availability_zone': f'zone-{number}'}
    return {'rack' if number <= ZONES + _RACKS else 'pool': str(number)}


class Fleet:
    """Not for use by several threads at once."""

    def __init__(self, lab: Lab, has_devices: bool = False) -> None:
        self._has_devices = has_devices
        self.hosts: list[Host] = []
        self._db = mariadb.connect(lab.site, 'nova_cell1')
        self._guests: list[str] = []
        self._visited: set[str] = set()
        # A provider is its own root, which one INSERT cannot otherwise say.
        self._run('SET foreign_key_checks = 0')
        self._create_aggregates()
        for table in ('projects', 'users'):
            self._insert(f'placement.{table}', [{'external_id': _RESIDENTS}])
        ((self._cell_id,),) = self._run(
            "SELECT id FROM nova_api.cell_mappings WHERE name = 'cell1'"
        )

    def close(self) -> None:
        self._db.close()

    def populate(self, count: int) -> None:
        self.hosts = [host(n + 1) for n in range(count)]
        for start in range(0, count, 1000):
            batch = self.hosts[start : start + 1000]
            self._add_to_nova(batch)
            self._add_to_placement(batch)
            self._add_residents(batch[0].id, batch[-1].id)
            self._report_usage(each.name for each in batch)
        if self._has_devices:
            self._add_devices()
        # Placement fails to list rows of which only some have a time.
        for table in ('resource_providers', 'inventories'):
            self._run(
                f'UPDATE placement.{table} SET created_at = UTC_TIMESTAMP()'
            )
        # Or query plans would depend on when InnoDB last looked.
        self._run(
            'ANALYZE TABLE compute_nodes, services, instances, '
            'placement.allocations, placement.consumers, '
            'placement.inventories, placement.resource_providers, '
            'placement.resource_provider_traits, nova_api.aggregate_hosts, '
            'nova_api.host_mappings, nova_api.instance_mappings'
        )

    def servers_on(self, names: Sequence[str]) -> list[tuple[str, str]]:
        return self._run(
            'SELECT host, uuid FROM instances WHERE host IN %s', names
        )

    def add_group(self) -> objects.InstanceGroup:
        """An anti-affinity group, with members on two hosts."""
        names = [each.name for each in self.hosts[:2]]
        group = objects.InstanceGroup(
            uuid=str(uuid.uuid4()),
            policy='anti-affinity',
            policies=['anti-affinity'],
            _rules={},
            members=list(dict(self.servers_on(names)).values()),
            hosts=names,
        )
        owner = {'project_id': _RESIDENTS, 'user_id': _RESIDENTS}
        row = {'id': 1, 'uuid': group.uuid, 'name': 'group', **owner}
        self._insert('nova_api.instance_groups', [row])
        self._insert(
            'nova_api.instance_group_policy',
            [{'group_id': 1, 'policy': group.policy}],
        )
        self._insert(
            'nova_api.instance_group_member',
            [{'group_id': 1, 'instance_uuid': each} for each in group.members],
        )
        return group

    # The life of a server that the benchmark schedules

    def expect(self, servers: Sequence[str]) -> None:
        """What the API records before a request reaches the scheduler."""
        self._guests += servers
        self._insert(
            'nova_api.instance_mappings',
            [
                {
                    'instance_uuid': server,
                    'project_id': _GUESTS,
                    'queued_for_delete': 0,
                }
                for server in servers
            ],
        )

    def build(self, hosts: Mapping[str, str], flavor: Any) -> None:
        """What the conductor and each server's host record afterwards."""
        self._insert(
            'instances',
            [
                {
                    'uuid': server,
                    'project_id': _GUESTS,
                    'host': name,
                    'node': name,
                    'vm_state': 'active',
                    'deleted': 0,
                    **{size: flavor[size] for size in _CLASSES.values()},
                }
                for server, name in hosts.items()
            ],
        )
        self._report_usage(hosts.values())
        self._visited.update(hosts.values())
        self._run(
            'UPDATE nova_api.instance_mappings SET cell_id = %s '
            'WHERE instance_uuid IN %s',
            self._cell_id,
            list(hosts),
        )

    def claims(self, servers: Sequence[str]) -> list[tuple[str, str]]:
        """Each server and host between which placement has an allocation."""
        return self._run(
            'SELECT DISTINCT a.consumer_id, root.name '
            'FROM placement.allocations a JOIN placement.resource_providers p '
            'ON p.id = a.resource_provider_id '
            'JOIN placement.resource_providers root '
            'ON root.id = p.root_provider_id WHERE a.consumer_id IN %s',
            servers,
        )

    def delete_guests(self, count: int | None = None) -> None:
        """The oldest `count`, or all, to put the cloud back as it was."""
        gone = self._guests[:count]
        if not gone:
            return
        for table, column in (
            ('instances', 'uuid'),
            ('nova_api.instance_mappings', 'instance_uuid'),
            ('placement.allocations', 'consumer_id'),
            ('placement.consumers', 'uuid'),
        ):
            self._run(f'DELETE FROM {table} WHERE {column} IN %s', gone)
        if self._visited:
            self._report_usage(self._visited)
        self._guests = self._guests[len(gone) :]
        if not self._guests:
            self._visited = set()

    # Rows

    def _create_aggregates(self) -> None:
        for number in range(1, AGGREGATES + 1):
            row = {'id': number, 'uuid': aggregate_uuid(number)}
            self._insert('placement.placement_aggregates', [row])
            self._insert('nova_api.aggregates', [{**row, 'name': number}])
            self._insert(
                'nova_api.aggregate_metadata',
                [
                    {'aggregate_id': number, 'key': key, 'value': value}
                    for key, value in aggregate_metadata(number).items()
                ],
            )

    def _add_to_nova(self, hosts: Sequence[Host]) -> None:
        ((now,),) = self._run('SELECT UTC_TIMESTAMP()')
        common = {'created_at': now, 'deleted': 0}
        self._insert(
            'services',
            [
                {
                    **common,
                    'uuid': str(uuid.uuid4()),
                    'host': each.name,
                    'binary': 'nova-compute',
                    'topic': 'compute',
                    'report_count': 0,
                    'disabled': 0,
                    'forced_down': 0,
                    'last_seen_up': now,
                    'version': service.SERVICE_VERSION,
                }
                for each in hosts
            ],
        )
        self._insert('compute_nodes', [{**common, **_node(h)} for h in hosts])
        self._insert(
            'nova_api.host_mappings',
            [{'host': h.name, 'cell_id': self._cell_id} for h in hosts],
        )
        self._insert(
            'nova_api.aggregate_hosts',
            [
                {'host': each.name, 'aggregate_id': number}
                for each in hosts
                for number in each.aggregates
            ],
        )

    def _add_to_placement(self, hosts: Sequence[Host]) -> None:
        self._insert(
            'placement.resource_providers',
            [
                {
                    'id': each.id,
                    'root_provider_id': each.id,
                    'uuid': each.uuid,
                    'name': each.name,
                    'generation': 1,
                }
                for each in hosts
            ],
        )
        classes = dict(
            self._run('SELECT name, id FROM placement.resource_classes')
        )
        self._insert(
            'placement.inventories',
            [
                {
                    'resource_provider_id': each.id,
                    'resource_class_id': classes[name],
                    'total': total,
                    'reserved': 0,
                    'min_unit': 1,
                    'max_unit': total,
                    'step_size': 1,
                    'allocation_ratio': ratio,
                }
                for each in hosts
                for name, total, ratio in (
                    ('VCPU', each.vcpus, _CPU_RATIO),
                    ('MEMORY_MB', each.memory_mb, 1),
                    ('DISK_GB', each.disk_gb, 1),
                )
            ],
        )
        self._insert(
            'placement.resource_provider_aggregates',
            [
                {'resource_provider_id': each.id, 'aggregate_id': number}
                for each in hosts
                for number in each.aggregates
            ],
        )
        self._run(
            'INSERT INTO placement.resource_provider_traits '
            '(resource_provider_id, trait_id) SELECT p.id, t.id '
            'FROM placement.resource_providers p, placement.traits t '
            'WHERE p.id >= %s AND t.name IN %s',
            hosts[0].id,
            _TRAITS,
        )

    def _add_devices(self) -> None:
        """Dedicated CPUs, PCI cards, and a GPU as a child provider."""
        for each in self.hosts:
            values = hardware.columns(each.id, each.vcpus, each.memory_mb)
            self._run(
                'UPDATE compute_nodes SET numa_topology = %s, pci_stats = %s '
                'WHERE id = %s',
                values['numa_topology'],
                values['pci_stats'],
                each.id,
            )
        self._run(
            'INSERT INTO placement.resource_providers (uuid, name, '
            'generation, root_provider_id, parent_provider_id) SELECT UUID(), '
            "CONCAT(name, '-gpu'), 1, id, id FROM placement.resource_providers"
        )
        for name, total, test in (('PCPU', 32, '='), ('VGPU', 8, '!=')):
            self._run(
                'INSERT INTO placement.inventories (resource_provider_id, '
                'resource_class_id, total, reserved, min_unit, max_unit, '
                'step_size, allocation_ratio) SELECT p.id, c.id, '
                f'{total}, 0, 1, {total}, 1, 1 FROM '
                'placement.resource_providers p, placement.resource_classes c '
                f'WHERE c.name = %s AND p.id {test} p.root_provider_id',
                name,
            )

    def _add_residents(self, first: int, last: int) -> None:
        """Servers of 1, 2 or 4 CPUs, made without leaving the database."""
        self._run(
            'CREATE OR REPLACE TEMPORARY TABLE residents AS SELECT '
            'p.id AS provider, p.name AS host, '
            "CAST(MD5(CONCAT(p.name, '/', seq)) AS CHAR(36)) "
            "AS uuid, 1 << CRC32(CONCAT(p.name, '/', seq)) %% 3 AS vcpus "
            f'FROM placement.resource_providers p, seq_1_to_{SERVERS_PER_HOST}'
            ' WHERE p.id BETWEEN %s AND %s',
            first,
            last,
        )
        self._run(
            'UPDATE residents SET uuid = INSERT(INSERT(INSERT(INSERT('
            "uuid, 21, 0, '-'), 17, 0, '-'), 13, 0, '-'), 9, 0, '-')"
        )
        sizes = {
            'vcpus': 'vcpus',
            'memory_mb': 'vcpus * 1024',
            'root_gb': 'vcpus * 10',
        }
        self._run(
            'INSERT INTO instances (uuid, host, node, project_id, vm_state, '
            f'deleted, {", ".join(sizes)}) SELECT uuid, host, host, %s, '
            f"'active', 0, {', '.join(sizes.values())} FROM residents",
            _RESIDENTS,
        )
        self._run(
            'INSERT INTO nova_api.instance_mappings (instance_uuid, cell_id, '
            'project_id, queued_for_delete) SELECT uuid, %s, %s, 0 '
            'FROM residents',
            self._cell_id,
            _RESIDENTS,
        )
        self._run(
            'INSERT INTO placement.consumers (uuid, project_id, user_id, '
            'generation) SELECT uuid, p.id, u.id, 1 FROM residents, '
            'placement.projects p, placement.users u '
            'WHERE p.external_id = %s AND u.external_id = p.external_id',
            _RESIDENTS,
        )
        for name, size in _CLASSES.items():
            self._run(
                'INSERT INTO placement.allocations (resource_provider_id, '
                'consumer_id, resource_class_id, used, created_at) SELECT '
                f'provider, uuid, c.id, {sizes[size]}, UTC_TIMESTAMP() '
                'FROM residents, '
                'placement.resource_classes c WHERE c.name = %s',
                name,
            )

    def _report_usage(self, names: Iterable[str]) -> None:
        self._run(
            'UPDATE (SELECT host, COUNT(*) AS servers, SUM(vcpus) AS cpus, '
            'SUM(memory_mb) AS ram, SUM(root_gb) AS disk FROM instances '
            'WHERE host IN %s GROUP BY host) used '
            'STRAIGHT_JOIN compute_nodes n ON n.host = used.host SET '
            'vcpus_used = cpus, memory_mb_used = ram, local_gb_used = disk, '
            'free_ram_mb = memory_mb - ram, free_disk_gb = local_gb - disk, '
            'disk_available_least = local_gb - disk, running_vms = servers, '
            "stats = JSON_OBJECT('num_instances', CAST(servers AS CHAR), "
            "'io_workload', '0', 'failed_builds', '0'), "
            'updated_at = UTC_TIMESTAMP()',
            sorted(set(names)),
        )

    def _insert(self, table: str, rows: Sequence[Mapping[str, Any]]) -> None:
        columns = ', '.join(f'`{name}`' for name in rows[0])
        slots = ', '.join(['%s'] * len(rows[0]))
        self._db.cursor().executemany(
            f'INSERT INTO {table} ({columns}) VALUES ({slots})',
            [tuple(row.values()) for row in rows],
        )

    def _run(self, statement: str, *arguments: object) -> list[Any]:
        cursor = self._db.cursor()
        cursor.execute(statement, arguments or None)
        return [tuple(row.values()) for row in cursor.fetchall()]


def _node(each: Host) -> dict[str, Any]:
    return {
        'id': each.id,
        'uuid': each.uuid,
        'host': each.name,
        'hypervisor_hostname': each.name,
        'host_ip': '192.0.2.1',
        'vcpus': each.vcpus,
        'memory_mb': each.memory_mb,
        'local_gb': each.disk_gb,
        'vcpus_used': 0,
        'memory_mb_used': 0,
        'local_gb_used': 0,
        'current_workload': 0,
        'hypervisor_type': 'QEMU',
        'hypervisor_version': 8002000,
        'cpu_info': _CPU_INFO,
        'supported_instances': json.dumps([['x86_64', 'kvm', 'hvm']]),
        'metrics': '[]',
        'cpu_allocation_ratio': _CPU_RATIO,
        'ram_allocation_ratio': 1,
        'disk_allocation_ratio': 1,
        'mapped': 1,
    }
