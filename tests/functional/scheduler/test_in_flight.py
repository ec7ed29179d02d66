"""The claims of other requests cost no request what Nova would give it."""

import json

from nova import objects
from nova.compute import manager as compute_manager
from nova.virt import hardware

from nova_saferaces.db import engine
from nova_saferaces.db.tables import CLAIMS
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave
from tests.functional.scheduler import synthetic


class Pinned(synthetic.Cloud):
    EXTRA_FILTERS = ('NUMATopologyFilter',)

    def setUp(self):
        super().setUp()
        self.add_host(
            'host',
            vcpus=8,
            inventory={'PCPU': 8},
            numa_topology=synthetic.two_numa_cells(),
        )

    def pinned(self, physnet=None):
        spec = self.spec(self.make_flavor(4, **{'hw:cpu_policy': 'dedicated'}))
        spec.numa_topology = hardware.numa_get_constraints(
            spec.flavor, spec.image
        )
        if physnet:
            spec.network_metadata = objects.NetworkMetadata(
                physnets={physnet}, tunneled=False
            )
        return spec

    def start(self, spec):
        return interleave.start(lambda: self.select(spec, base.new_uuids(1)))

    @base.as_on_stock
    def test_a_claim_that_is_counted_twice_does_not_turn_pcpu_into_vcpu(self):
        spec = self.pinned()
        claim, search = interleave.Gate(), interleave.Gate()
        self.wire.on(faults.is_claim, claim.before)
        first = self.start(spec)
        claim.wait_until_reached()
        self.wire.on(faults.is_search, search.before)
        second = self.start(spec)
        search.wait_until_reached()

        claim.open()
        first.result(60)
        search.open()
        second.result(60)

        usages = self._get_provider_usages(self.nodes['host'].uuid)
        self.assertEqual((8, 0), (usages['PCPU'], usages['VCPU']))

    @base.as_on_stock
    def test_a_claim_is_counted_on_the_cell_of_its_physnet(self):
        for physnet in ('physnet1', 'physnet0'):
            answer = self.select(self.pinned(physnet), base.new_uuids(1))
            self.assertEqual(['host'], base.first_hosts(answer))

    def test_the_claim_of_a_newer_nova_fails_no_request(self):
        self.select(self.pinned(), base.new_uuids(1))
        (row,) = engine.rows(CLAIMS.select())
        facts = json.loads(row.facts)
        facts['demand']['numa']['nova_object.version'] = '1.99'
        engine.change(CLAIMS.update().values(facts=json.dumps(facts)))

        answer = self.select(self.pinned(), base.new_uuids(1))

        self.assertEqual(['host'], base.first_hosts(answer))


class Disks(synthetic.Cloud):
    def configure(self):
        self.flags(
            weight_classes=['nova.scheduler.weights.disk.DiskWeigher'],
            group='filter_scheduler',
        )

    @base.as_on_stock
    def test_a_boot_from_volume_takes_no_local_disk(self):
        self.add_host('roomy')
        self.add_host('tight', free_disk_gb=90)
        spec = self.spec(is_bfv=True)
        spec.flavor.root_gb = 40
        for _ in range(2):
            answer = self.select(spec, base.new_uuids(1))
            self.assertEqual(['roomy'], base.first_hosts(answer))


class Counters(base.Cloud):
    HOSTS = 2
    EXTRA_FILTERS = ('IoOpsFilter', 'NumInstancesFilter')

    def configure(self):
        self.flags(max_io_ops_per_host=2, group='filter_scheduler')
        self.flags(allow_resize_to_same_host=True)

    def swallow(self, handler):
        """The messages that would reach it, as if they were still queued."""
        queued = []
        self.wrap(
            compute_manager.ComputeManager,
            handler,
            lambda *args, **kwargs: queued.append(handler),
        )
        return queued

    @base.as_on_stock
    def test_queued_live_migrations_do_not_close_their_destination(self):
        servers = [self.boot(availability_zone=':host0') for _ in range(3)]
        queued = self.swallow('live_migration')
        live = {'host': None, 'block_migration': 'auto'}
        for number, server in enumerate(servers, 1):
            self.act(server, 'os-migrateLive', live)
            self.until(
                lambda n=number, s=server: (
                    len(queued) == n or self.migrations(s) == ['error']
                )
            )
        self.assertEqual(3, len(queued))

    @base.as_on_stock
    def test_the_io_of_builds_in_flight_refuses_nobody(self):
        self.set_service('host1', status='disabled')
        for _ in range(3):
            answer = self.select(self.spec(), base.new_uuids(1))
            self.assertEqual(['host0'], base.first_hosts(answer))

    @base.as_on_stock
    def test_a_resize_in_place_is_not_a_second_server(self):
        self.flags(max_instances_per_host=2, group='filter_scheduler')
        self.set_service('host1', status='disabled')
        server = self.boot()
        self._run_periodics()
        queued = self.swallow('prep_resize')
        self.act(server, 'resize', {'flavorRef': self.make_flavor(vcpus=2)})
        self.until(lambda: queued)

        self.assertEqual('ACTIVE', self.boot()['status'])
