"""Filters and weighers see the claims that are still in flight."""

import collections
import functools

from nova import context as nova_context
from nova import objects
from nova.compute import manager as compute_manager
from nova.virt import hardware

from nova_saferaces.db import claim_journal
from tests import functional
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave


class BurstTestCase(base.Cloud):
    SCHEDULERS = 2

    def configure(self):
        self.options(candidate_reuse=0)

    def burst(self, count, spec):
        """Requests that all read the cloud before any of them claims."""
        self.flags(executor_thread_pool_size=100)
        meeting = self.meeting(count)
        self.wire.on(faults.is_search, meeting.after)

        def select(number):
            manager = self.schedulers[number % self.SCHEDULERS].manager
            try:
                ((selection,),) = manager.select_destinations(
                    self.new_context(),
                    spec_obj=spec.obj_clone(),
                    instance_uuids=base.new_uuids(1),
                    return_objects=True,
                )
            except Exception as error:
                return type(error).__name__
            return selection.service_host

        self.stub_out(
            'nova_saferaces.claims.inflight._UNTRACKED_LIFETIME', 999
        )
        return collections.Counter(
            interleave.at_once(
                *(functools.partial(select, n) for n in range(count))
            )
        )


class Weighing(BurstTestCase):
    @base.race
    def test_a_burst_spreads(self):
        chosen = self.burst(6, self.spec())
        with self.unless('the burst lands on one host'):
            self.assertEqual(dict.fromkeys(self.hosts, 2), chosen)

    def test_a_burst_packs_if_the_operator_asks_for_that(self):
        self.flags(
            ram_weight_multiplier=-1,
            cpu_weight_multiplier=-1,
            disk_weight_multiplier=-1,
            io_ops_weight_multiplier=0,
            group='filter_scheduler',
        )
        chosen = self.burst(7, self.spec(self.make_flavor(vcpus=2)))
        self.assertEqual([2, 5], sorted(chosen.values()))

    def test_switched_off_a_burst_herds(self):
        self.restart_schedulers(count_claims_in_flight=False)
        self.assertEqual([6], list(self.burst(6, self.spec()).values()))

    def test_a_claim_counts_until_its_host_reports_it_and_then_once(self):
        def used():
            seen = {}
            manager = self.schedulers[0].manager

            def note(real, hosts, spec):
                seen.update({host.host: host.vcpus_used for host in hosts})
                return real(hosts, spec)

            self.wrap(manager.host_manager, 'get_weighed_hosts', note)
            uuids = base.new_uuids(1)
            self.select(self.spec(), uuids, scheduler=self.schedulers[0])
            claim_journal.remove(claim_journal.of_servers(uuids))
            return seen['host0']

        arrival = interleave.Gate()
        self.wrap(
            compute_manager.ComputeManager,
            '_do_build_and_run_instance',
            arrival.before,
        )
        self.ask_to_boot(self.make_flavor(vcpus=3), host='host0')
        arrival.wait_until_reached()
        self.assertEqual(3, used())
        arrival.open()
        self.all_settled()
        self.assertEqual(3, used())


class ExactFill(BurstTestCase):
    def configure(self):
        self.flags(reserved_host_cpus=2)
        self.options(lease_term=600)

    def assert_filled_with_two_conflicts_a_host(self):
        chosen = self.burst(8 * len(self.computes), self.spec())
        with self.unless('claims keep conflicting'):
            self.assertLessEqual(self.wire.conflicts(), 2 * len(self.computes))
        self.assertEqual(dict.fromkeys(self.computes, 8), chosen)

    @base.race
    def test_three_hosts(self):
        self.assert_filled_with_two_conflicts_a_host()

    @functional.long_form_only
    def test_ten_hosts(self):
        for number in range(3, 10):
            self._start_compute(f'host{number}')
        self.assert_filled_with_two_conflicts_a_host()


class Pinning(BurstTestCase):
    EXTRA_FILTERS = ['NUMATopologyFilter']

    def setUp(self):
        super().setUp()
        cell = objects.NUMACell(
            id=0,
            cpuset=set(),
            pcpuset={0, 1},
            memory=4096,
            cpu_usage=0,
            memory_usage=0,
            pinned_cpus=set(),
            siblings=[{0}, {1}],
            mempages=[
                objects.NUMAPagesTopology(
                    size_kb=4, total=2**20, used=0, reserved=0
                )
            ],
            socket=0,
        )
        topology = objects.NUMATopology(cells=[cell])._to_json()
        context = nova_context.get_admin_context()
        for node in objects.ComputeNodeList.get_all(context):
            node.numa_topology = topology
            node.save()
        # One host is by far the best, until it has no CPUs left to pin.
        self.flags(
            weight_classes=[],
            cpu_weight_multiplier=-1,
            ram_weight_multiplier=-1,
            io_ops_weight_multiplier=0,
            group='filter_scheduler',
        )

    @base.race
    def test_servers_that_fit_one_per_host_do_not_collide(self):
        flavor = self.make_flavor(vcpus=2, **{'hw:cpu_policy': 'dedicated'})
        spec = self.spec(flavor)
        spec.numa_topology = hardware.numa_get_constraints(
            spec.flavor, spec.image
        )
        with self.unless('two servers are given the same pinned CPUs'):
            self.assertEqual(
                {**dict.fromkeys(self.hosts, 1), 'ExpectedException': 1},
                self.burst(4, spec),
            )
