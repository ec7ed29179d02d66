"""Inputs on which the fast path could do worse than Nova's own scheduler."""

import fixtures
from nova import exception
from nova import objects
from nova.scheduler.filters import numa_topology_filter
from nova.virt import hardware

from nova_saferaces.scheduler.fastpath import shortlist
from tests.functional import base
from tests.functional.scheduler import synthetic
from tests.functional.scheduler.fastpath import test_index
from tests.functional.scheduler.fastpath.test_index import claim_of
from tests.functional.scheduler.fastpath.test_index import hosts_of

ONE_NODE = {'hw:numa_nodes': '1'}


class Compared(synthetic.Cloud):
    both = test_index.Indexed.both
    assert_same_hosts = test_index.Indexed.assert_same_hosts

    def add_numa_host(self, host, **node):
        self.add_host(host, numa_topology=synthetic.two_numa_cells(), **node)

    def numa_spec(self, extra_specs=ONE_NODE, **fields):
        spec = self.spec(self.make_flavor(**extra_specs), **fields)
        spec.numa_topology = hardware.numa_get_constraints(
            spec.flavor, spec.image
        )
        return spec


class WithNoWeighers(Compared):
    EXTRA_FILTERS = ['NUMATopologyFilter']

    def configure(self):
        self.flags(weight_classes=[], group='filter_scheduler')

    def test_a_numa_server_gets_a_host(self):
        self.add_numa_host('a')
        self.assertEqual(['a'], self.offered())
        spec = self.numa_spec()
        self.assertEqual(['a'], hosts_of(self.ask(self.stock(), spec)[0]))
        self.assertEqual(['a'], self.offered(spec))


class Shortlisting(Compared):
    EXTRA_FILTERS = [
        'PciPassthroughFilter',
        'NUMATopologyFilter',
        'AggregateInstanceExtraSpecsFilter',
    ]

    def test_a_later_filter_does_not_fail_on_a_host_without_numa(self):
        self.add_numa_host('new')
        self.add_host('old')
        self.add_aggregate(['new'], generation='3')
        self.add_aggregate(['old'], generation='legacy')
        wanted = {'aggregate_instance_extra_specs:generation': '>= 2'}
        spec = self.numa_spec({**ONE_NODE, **wanted})
        self.assertEqual(['new'], hosts_of(self.ask(self.stock(), spec)[0]))
        self.assertEqual(['new'], self.offered(spec))

    def test_the_log_names_the_filter_that_left_no_host(self):
        pool = objects.PciDevicePool(
            vendor_id='8086', product_id='1520', numa_node=0, tags={}, count=1
        )
        self.add_host(
            'a', pci_device_pools=objects.PciDevicePoolList(objects=[pool])
        )
        device = objects.InstancePCIRequest(
            count=1,
            spec=[{'vendor_id': '8086', 'product_id': '1520'}],
            alias_name=None,
            request_id=base.new_uuids(1)[0],
        )
        spec = self.numa_spec(
            pci_requests=objects.InstancePCIRequests(requests=[device])
        )

        def blamed(manager):
            with self.assertLogs('nova.filters', 'INFO') as log:
                self.assertRaises(
                    exception.NoValidHost, self.ask, manager, spec
                )
            lines = [each.getMessage() for each in log.records]
            return {line for line in lines if 'returned 0 hosts' in line}

        self.assertEqual(blamed(self.stock()), blamed(self.ours))


class Predicting(Compared):
    EXTRA_FILTERS = ['NUMATopologyFilter']

    def test_a_pinned_server_claims_pcpu_that_its_host_just_got(self):
        self.flags(disable_fallback_pcpu_query=False, group='workarounds')
        self.add_numa_host('a')
        self.refresh_index()
        self.set_inventory('a', VCPU=8, PCPU=8, MEMORY_MB=8192, DISK_GB=100)

        theirs, ours = self.both(
            self.numa_spec({'hw:cpu_policy': 'dedicated'})
        )

        self.assertEqual(claim_of(theirs[0]), claim_of(ours[0]))

    def test_many_alternates_do_not_cost_a_call_each(self):
        self.flags(max_attempts=20, group='scheduler')
        for number in range(20):
            self.add_host(f'host{number}')
        spec = self.spec()
        self.refresh_index()

        def reads(manager):
            self.wire.calls.clear()
            self.ask(manager, spec)
            return self.wire.count(
                lambda method, url: (
                    method.upper() == 'GET'
                    and not url.startswith('/allocations/')
                )
            )

        theirs, ours = reads(self.stock()), reads(self.ours)
        self.assertEqual(1, theirs)
        # Nine is what three servers may cost with the default max_attempts.
        self.assertLessEqual(ours, 9)

    def test_a_host_that_the_sample_misses_is_found(self):
        self.useFixture(fixtures.MockPatchObject(shortlist, '_SAMPLE', 1))
        for host in 'abc':
            self.add_numa_host(host)
        self.refresh_index()
        for host in 'abc':
            for each in 'abc':
                cells = synthetic.two_numa_cells() if each == host else None
                self.update_node(each, numa_topology=cells)
            self.assertEqual([host], self.offered(self.numa_spec()))

    def test_a_refusal_fits_only_a_sample_twice(self):
        self.useFixture(fixtures.MockPatchObject(shortlist, '_SAMPLE', 1))
        for host in 'abc':
            self.add_host(host)
        spec, fitted = self.numa_spec(), []
        self.refresh_index()

        def count(real, *args):
            fitted.append(None)
            return real(*args)

        def fits(manager):
            fitted.clear()
            self.assertRaises(exception.NoValidHost, self.ask, manager, spec)
            return len(fitted)

        stock = self.stock()
        numa_filter = numa_topology_filter.NUMATopologyFilter
        self.wrap(numa_filter, 'host_passes', count)
        self.assertEqual(fits(stock) + 1, fits(self.ours))


class HandingOn(Compared):
    NUMBER_OF_CELLS = 2
    EXTRA_FILTERS = ['NUMATopologyFilter', 'DifferentHostFilter']

    def test_no_kind_of_request_leaves_a_mark_on_the_next(self):
        for number, host in enumerate('abcde'):
            cell = 'cell2' if host in 'de' else 'cell1'
            self.add_numa_host(host, cell=cell, free_ram_mb=8000 - number)
        server = self.add_server('c')
        group = objects.InstanceGroup(
            uuid=base.new_uuids(1)[0],
            policy='soft-affinity',
            policies=['soft-affinity'],
            _rules={},
            members=[server],
            hosts=['c'],
        )

        def to_cell2(may_leave):
            return objects.Destination(
                cell=self.cell_mappings['cell2'],
                allow_cross_cell_move=may_leave,
            )

        plain, stock = self.spec(), self.stock()
        self.refresh_index()
        for spec in (
            self.spec(instance_group=group),
            self.spec(requested_destination=to_cell2(True)),
            self.spec(requested_destination=to_cell2(False)),
            self.spec(scheduler_hints={'different_host': [server]}),
            self.spec(ignore_hosts=['a']),
            self.numa_spec(),
        ):
            for each in (plain, spec):
                theirs, ours = (
                    synthetic.plain(self.ask(manager, each)[0])
                    for manager in (stock, self.ours)
                )
                self.assertEqual(theirs, ours)
        self.update_node('e', free_ram_mb=8192)
        self.assert_same_hosts(plain)
