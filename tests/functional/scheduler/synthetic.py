"""A cloud whose hosts are only rows, and Nova's own scheduler beside ours."""

import uuid

from nova import context as nova_context
from nova import objects
from nova.db.main import api as cell_db
from nova.scheduler import manager as stock_manager
import oslo_messaging

from nova_saferaces.db import engine
from nova_saferaces.db.tables import CLAIMS
from tests.functional import base

_PLATFORM = ['x86_64', 'kvm', 'hvm']


def plain(value):
    """Nova's objects as dicts and lists, which can be compared."""
    if isinstance(value, objects.base.NovaObject):
        return {
            name: plain(getattr(value, name))
            for name in value.fields
            if value.obj_attr_is_set(name)
        }
    return list(map(plain, value)) if isinstance(value, list) else value


def two_numa_cells():
    """Each has 4 shared and 4 dedicated CPUs, and a physnet of its own."""

    def cell(number):
        cpus = range(8 * number, 8 * number + 8)
        return objects.NUMACell(
            id=number,
            socket=0,
            cpuset=set(cpus[:4]),
            pcpuset=set(cpus[4:]),
            siblings=[{cpu} for cpu in cpus],
            pinned_cpus=set(),
            cpu_usage=0,
            memory=4096,
            memory_usage=0,
            mempages=[
                objects.NUMAPagesTopology(size_kb=4, total=2**20, used=0)
            ],
            network_metadata=objects.NetworkMetadata(
                physnets={f'physnet{number}'}, tunneled=False
            ),
        )

    return objects.NUMATopology(cells=[cell(0), cell(1)])._to_json()


class Cloud(base.Cloud):
    HOSTS = 0

    def setUp(self):
        super().setUp()
        self.context = nova_context.get_admin_context()
        self.nodes = {}
        self._cells = {}

    @property
    def ours(self):
        return self.schedulers[0].manager

    def refresh_index(self):
        """In place of the thread that would. Requests then use the index."""
        keeper = self.ours.host_manager.candidate_source.keeper
        keeper.start = lambda: None
        keeper.refresh()
        return keeper

    def stock(self):
        """A scheduler that has just read the aggregates."""
        self.flags(track_instance_changes=False, group='filter_scheduler')
        return stock_manager.SchedulerManager()

    def in_cell(self, host):
        context = nova_context.get_admin_context()
        nova_context.set_target_cell(context, self._cells[host])
        return context

    def add_host(self, host, cell='cell1', traits=(), inventory=None, **node):
        self._cells[host] = self.cell_mappings[cell]
        context = self.in_cell(host)
        objects.Service(
            context, host=host, binary='nova-compute', topic='compute'
        ).create()
        objects.HostMapping(
            context, host=host, cell_mapping=self._cells[host]
        ).create()
        self.add_node(host, host, traits, inventory, **node)

    def add_node(self, host, name, traits=(), inventory=None, **node):
        context = self.in_cell(host)
        values = {
            'uuid': str(uuid.uuid4()),
            'host': host,
            'hypervisor_hostname': name,
            'host_ip': '192.0.2.1',
            'hypervisor_type': 'QEMU',
            'hypervisor_version': 8000000,
            'cpu_info': '{}',
            'supported_hv_specs': [objects.HVSpec.from_list(_PLATFORM)],
            'vcpus': 10,
            'vcpus_used': 0,
            'memory_mb': 8192,
            'memory_mb_used': 0,
            'free_ram_mb': 8192,
            'local_gb': 100,
            'local_gb_used': 0,
            'free_disk_gb': 100,
            'disk_available_least': None,
            'cpu_allocation_ratio': 1,
            'ram_allocation_ratio': 1,
            'disk_allocation_ratio': 1,
            **node,
        }
        self.nodes[name] = objects.ComputeNode(context, **values)
        self.nodes[name].create()
        provider = {'uuid': values['uuid'], 'name': name}
        self.placement.post('/resource_providers', provider, version='1.20')
        totals = {
            'VCPU': values['vcpus'],
            'MEMORY_MB': values['memory_mb'],
            'DISK_GB': values['local_gb'],
        }
        self.set_inventory(name, **totals, **(inventory or {}))
        self.set_traits(name, *traits)

    def update_node(self, host, /, **values):
        cell_db.compute_node_update(
            self.in_cell(host), self.nodes[host].id, values
        )

    def service_of(self, host):
        return objects.Service.get_by_compute_host(self.in_cell(host), host)

    def update_service(self, host, **values):
        service = self.service_of(host)
        cell_db.service_update(self.in_cell(host), service.id, values)

    def add_server(self, host, /, **fields):
        usual = {
            'uuid': str(uuid.uuid4()),
            'host': host,
            'vm_state': 'active',
            'project_id': 'project',
            'user_id': 'user',
        }
        server = objects.Instance(self.in_cell(host), **{**usual, **fields})
        server.create()
        objects.InstanceMapping(
            self.context,
            instance_uuid=server.uuid,
            cell_mapping=self._cells[host],
            project_id='project',
            user_id='user',
        ).create()
        return server.uuid

    def add_aggregate(self, hosts, **metadata):
        aggregate = objects.Aggregate(
            self.context, name=uuid.uuid4().hex, metadata=metadata
        )
        aggregate.create()
        for host in hosts:
            aggregate.add_host(host)
        return aggregate

    def set_inventory(self, host, **totals):
        inventories = {name: {'total': n} for name, n in totals.items()}
        self._put(host, 'inventories', inventories)

    def set_traits(self, host, *traits):
        owner = ['OWNER_NOVA']
        self._put(host, 'traits', [*owner, *traits])

    def set_provider_aggregates(self, host, *aggregates):
        self._put(host, 'aggregates', [each.uuid for each in aggregates])

    def _put(self, host, what, value):
        url = f'/resource_providers/{self.nodes[host].uuid}'
        generation = self.placement.get(url).body['generation']
        body = {what: value, 'resource_provider_generation': generation}
        response = self.placement.put(f'{url}/{what}', body, version='1.26')
        self.assertEqual(200, response.status, response.body)

    def ask(self, manager, spec, servers=None):
        """Each server's Selections. Afterwards nothing is claimed."""
        servers = servers or base.new_uuids(1)
        try:
            return manager.select_destinations(
                self.new_context(),
                spec_obj=spec.obj_clone(),
                instance_uuids=servers,
                return_objects=True,
                return_alternates=True,
            )
        except oslo_messaging.ExpectedException as wrapper:
            raise wrapper.exc_info[1] from None
        finally:
            for server in servers:
                self.placement.delete(f'/allocations/{server}')
            engine.change(CLAIMS.delete())

    def offered(self, spec=None):
        """The host that our scheduler chooses, and then the alternates."""
        (selections,) = self.ask(self.ours, spec or self.spec())
        return [selection.service_host for selection in selections]

    def states(self, manager=None, uuids=None):
        found = (manager or self.ours).host_manager.get_host_states_by_uuids(
            self.context, uuids, None
        )
        return {state.nodename: state for state in found}
