"""A site's own filters and weighers run as in Nova and can leak nothing."""

import collections
import copy
import logging
import random

import fixtures
from nova import objects
from nova.scheduler import filters
from nova.scheduler import host_manager as stock_host_manager
from nova.scheduler import weights
from nova.scheduler.filters import compute_filter
from nova.scheduler.filters import image_props_filter
from nova.scheduler.weights import ram

from nova_saferaces import errors
from nova_saferaces.scheduler import driver
from nova_saferaces.scheduler import fastpath
from nova_saferaces.scheduler import host_manager
from nova_saferaces.scheduler.fastpath import weighing
from tests.functional import base
from tests.functional.scheduler import random_cloud
from tests.functional.scheduler import synthetic
from tests.functional.scheduler.fastpath import test_host_cache


class SiteFilter(filters.BaseHostFilter):
    def __init__(self):
        self.judge = lambda state: True

    def host_passes(self, host_state, spec_obj):
        return self.judge(host_state)


class SiteWeigher(weights.BaseHostWeigher):
    def __init__(self):
        self.judge = lambda state: 0

    def weight_multiplier(self, host_state):
        return 100

    def _weigh_object(self, host_state, weight_properties):
        return self.judge(host_state)


class WithPlugins(synthetic.Cloud):
    NUMBER_OF_CELLS = 2
    EXTRA_FILTERS = ['SiteFilter']

    def configure(self):
        self.flags(
            available_filters=[
                'nova.scheduler.filters.all_filters',
                f'{__name__}.SiteFilter',
            ],
            weight_classes=[
                'nova.scheduler.weights.all_weighers',
                f'{__name__}.SiteWeigher',
            ],
            group='filter_scheduler',
        )

    def setUp(self):
        super().setUp()
        self.filter = self.ours.host_manager.enabled_filters[-1]
        self.weigher = self.ours.host_manager.weighers[-1]

    def place(self, count):
        answer = self.ask(self.ours, self.spec(), base.new_uuids(count))
        return base.first_hosts(answer)

    def test_a_filter_is_asked_about_every_host_for_every_server(self):
        for host in 'abc':
            self.add_host(host)
        asked = collections.Counter()

        def tires_of_a(state):
            asked[state.host] += 1
            return state.host != 'a' or asked['a'] == 1

        self.filter.judge = tires_of_a
        self.weigher.judge = lambda state: {'b': 2, 'a': 1, 'c': 0}[state.host]
        self.update_node('b', vcpus=1)
        self.set_inventory('b', VCPU=1, MEMORY_MB=8192, DISK_GB=100)

        self.assertEqual(['b', 'c', 'c'], self.place(3))

    def test_a_weigher_is_asked_about_every_host_for_every_server(self):
        for host in 'abc':
            self.add_host(host)
        asked = collections.Counter()

        def takes_turns(state):
            asked[state.host] += 1
            return 'abc'[asked[state.host] % 3] == state.host

        self.weigher.judge = takes_turns

        self.assertEqual(['b', 'c', 'a'], self.place(3))

    def test_a_filter_sees_what_it_would_in_nova_and_may_copy_it(self):
        random_cloud.RandomCloud(self, random.Random(1), size=5)
        theirs = self.states(self.stock())
        seen = collections.defaultdict(list)

        def look(state):
            seen[state.nodename] += [
                copy.deepcopy(state),
                copy.copy(state),
                state,
            ]
            return True

        self.filter.judge = look
        self.offered()

        self.assertEqual(set(theirs), set(seen))
        for host, state in theirs.items():
            names = vars(state).keys() - {'allocation_candidates'}
            expected = test_host_cache.contents(state, names)
            # The chosen host has since been consumed from, but no copy has.
            for ours in seen[host][:2]:
                self.assertIsInstance(ours, stock_host_manager.HostState)
                self.assertEqual(
                    expected, test_host_cache.contents(ours, names)
                )

    def test_a_filter_can_load_the_fields_of_a_claimed_server(self):
        self.add_host('a')
        flavor = self.spec().flavor
        unbuilt, in_cell = base.new_uuids(2)
        self.select(self.spec(), [unbuilt, in_cell])
        objects.BuildRequest(
            self.context,
            instance_uuid=unbuilt,
            project_id='project',
            instance=objects.Instance(uuid=unbuilt, flavor=flavor),
        ).create()
        self.add_server(
            'a', uuid=in_cell, host=None, vm_state='building', flavor=flavor
        )
        sizes = {}

        def look(state):
            sizes.update(
                {u: i.flavor.vcpus for u, i in state.instances.items()}
            )
            return True

        self.filter.judge = look
        self.offered()

        self.assertEqual({unbuilt: 1, in_cell: 1}, sizes)

    def test_a_write_to_a_tracked_servers_flavor_stays_in_its_request(self):
        self.add_host('a')
        servers = [
            objects.Instance(uuid=uuid, flavor=self.spec().flavor)
            for uuid in base.new_uuids(2)
        ]
        self.ours.update_instance_info(
            self.context, 'a', objects.InstanceList(objects=servers)
        )
        seen = []

        def read_then_scribble(state):
            server = state.instances[servers[0].uuid]
            seen.append(('flavor' in server, dict(server.flavor.extra_specs)))
            server.flavor.extra_specs['mine'] = 'x'
            return True

        self.filter.judge = read_then_scribble
        for _ in range(2):
            self.offered()

        self.assertEqual([(True, {}), (True, {})], seen)

    def test_nothing_that_a_filter_writes_reaches_another_request(self):
        random_cloud.RandomCloud(self, random.Random(1), size=5)
        self.refresh_index()
        names = vars(self.states(self.stock())['host0'])
        seen = []

        def read_then_scribble(state):
            contents = test_host_cache.contents(state, names)
            seen[-1][state.nodename] = copy.deepcopy(contents)
            for aggregate in state.aggregates:
                aggregate.metadata['mine'] = 'x'
                aggregate.hosts.append('mine')
            for cell in (
                state.numa_topology.cells if state.numa_topology else ()
            ):
                cell.pinned_cpus.add(99)
            for pool in state.pci_stats.pools:
                pool['count'] += 1
            for metric in state.metrics:
                metric.value += 1
            state.allocation_candidates[0]['mappings']['mine'] = []
            state.supported_instances[0][0] = 'mine'
            state.stats['mine'] = state.limits['vcpu'] = 1
            state.service.data['topic'] = 'mine'
            state.instances.clear()
            state.host_ip += 1
            state.free_ram_mb += 1
            return True

        for _ in range(2):
            seen.append({})
            self.filter.judge = read_then_scribble
            self.offered()

        self.assertEqual(7, len(seen[0]))
        self.assertEqual(seen[0], seen[1])

    def test_novas_filters_keep_their_shortcuts_beside_it(self):
        for host in 'abc':
            self.add_host(host)
        asked = []

        def note(real, stock, state, spec):
            asked.append(state.host)
            return real(stock, state, spec)

        stock = image_props_filter.ImagePropertiesFilter
        self.wrap(stock, 'host_passes', note)

        self.assertEqual(3, len(self.offered()))
        self.assertEqual(1, len(asked))

    def test_but_not_for_a_host_that_it_has_changed(self):
        for host in 'abc':
            self.add_host(host)

        def make_b_an_arm(state):
            if state.host == 'b':
                state.supported_instances[0][0] = 'aarch64'
            return True

        self.filter.judge = make_b_an_arm
        self.ours.host_manager.enabled_filters.reverse()
        spec = self.spec()
        spec.image.properties.hw_architecture = 'x86_64'

        self.assertEqual(['a', 'c'], sorted(self.offered(spec)))

    def test_the_log_names_them_and_says_what_to_do(self):
        self.assertRegex(
            self.stdlog.logger.output,
            'SiteFilter, SiteWeigher; .* saferaces_depends_on',
        )

    def test_a_class_that_declares_is_asked_once_for_hosts_alike(self):
        for cls in (SiteFilter, SiteWeigher):
            cls.saferaces_depends_on = ('vcpus_total',)
            self.addCleanup(delattr, cls, 'saferaces_depends_on')
        self.restart_schedulers()
        for host, vcpus in zip('abcde', (4, 4, 6, 6, 8)):
            self.add_host(host, vcpus=vcpus)
        manager, filtered, weighed = self.ours.host_manager, [], []
        manager.enabled_filters[-1].judge = lambda state: (
            filtered.append(state.vcpus_total) or state.vcpus_total < 8
        )
        manager.weighers[-1].judge = lambda state: (
            weighed.append(state.vcpus_total) or -state.vcpus_total
        )

        self.assertEqual(['a', 'b'], sorted(self.offered()[:2]))
        self.assertEqual(
            ([4, 6, 8], [4, 6]), (sorted(filtered), sorted(weighed))
        )
        self.assertEqual([], manager.plain_plugins)

    def test_a_weigher_may_sort_its_list(self):
        def by_name(weighed, spec):
            weighed.sort(key=lambda each: each.obj.host, reverse=True)
            return [-rank for rank in range(len(weighed))]

        for host in 'abc':
            self.add_host(host)
        self.weigher.weigh_objects = by_name
        states = [state for _, state in sorted(self.states().items())]

        weighed = self.ours.host_manager.get_weighed_hosts(states, self.spec())

        self.assertEqual(['c', 'b', 'a'], [each.obj.host for each in weighed])

    def test_a_declaration_is_not_inherited(self):
        parent = type(
            'Parent', (SiteFilter,), {'saferaces_depends_on': ('stats',)}
        )
        child = type('Child', (parent,), {})
        self.assertEqual(
            ['Child'], fastpath.Shortcuts([parent(), child()]).plain
        )

    def test_a_wrong_declaration_is_refused_by_name(self):
        for names in ('aggregates', ('agregates',), None):
            cls = type('Typo', (SiteFilter,), {'saferaces_depends_on': names})
            error = self.assertRaises(
                errors.StartupRefused, fastpath.Shortcuts, [cls()]
            )
            self.assertIn(
                f'Typo.saferaces_depends_on is {names!r}', str(error)
            )


class WhatCountsAsPure(synthetic.Cloud):
    def test_not_a_subclass_of_novas_even_under_the_same_name(self):
        for stock in (compute_filter.ComputeFilter, ram.RAMWeigher):
            own = type(stock.__name__, (stock,), {'__module__': __name__})
            unknown = fastpath.Shortcuts([stock(), own()]).plain
            self.assertEqual([stock.__name__], unknown)

    def test_not_a_sites_host_manager(self):
        class SiteHostManager(host_manager.HostManager):
            pass

        self.assertFalse(host_manager.HostManager().runs_site_code)
        self.assertTrue(SiteHostManager().runs_site_code)

    def test_a_sites_host_state_class_is_used(self):
        class SiteHostState(stock_host_manager.HostState):
            pass

        class SiteHostManager(host_manager.HostManager):
            def host_state_cls(self, host, node, cell, **kwargs):
                return SiteHostState(host, node, cell)

        self.add_host('a')
        manager = SiteHostManager()
        manager.start()
        (state,) = manager.get_host_states_by_uuids(self.context, None, None)

        self.assertIs(SiteHostState, type(state))

    def test_a_sites_way_of_listing_instances_is_used(self):
        class SiteHostManager(host_manager.HostManager):
            def _get_instance_info(self, context, compute):
                return {'mine': None}

        self.add_host('a')
        manager = SiteHostManager()
        (state,) = manager.get_host_states_by_uuids(self.context, None, None)

        self.assertEqual({'mine': None}, state.instances)

    def test_a_sites_way_of_listing_a_hosts_servers_is_used(self):
        class SiteHostManager(host_manager.HostManager):
            def _get_instances_by_host(self, context, host_name):
                return {'mine': None}

        self.add_host('a')
        manager = SiteHostManager()
        (state,) = manager.get_host_states_by_uuids(self.context, None, None)

        self.assertEqual({'mine': None}, state.instances)

    def test_a_sites_way_of_listing_aggregates_is_used(self):
        class SiteHostManager(host_manager.HostManager):
            def _get_aggregates_info(self, host):
                return ['mine']

        self.add_host('a')
        manager = SiteHostManager()
        (state,) = manager.get_host_states_by_uuids(self.context, None, None)

        self.assertEqual(['mine'], state.aggregates)

    def test_a_filter_that_a_sites_driver_adds_sees_the_servers(self):
        only_empty = SiteFilter()
        only_empty.judge = lambda state: not state.instances

        def add_filter(real, ours, manager):
            real(ours, manager)
            ours.host_manager.enabled_filters.append(only_empty)

        self.wrap(driver.Driver, '__init__', add_filter)
        self.restart_schedulers()
        for host in 'ab':
            self.add_host(host)
        self.add_server('a')

        self.assertEqual(['b'], self.offered())

    def test_a_patched_filter_of_novas_is_asked_about_every_host(self):
        self.wrap(
            image_props_filter.ImagePropertiesFilter,
            'host_passes',
            lambda real, _, state, spec: state.host != 'b',
        )
        self.restart_schedulers()
        for host in 'abc':
            self.add_host(host)

        self.assertEqual(['a', 'c'], sorted(self.offered()))
        self.assertIn(
            'are patched: ImagePropertiesFilter', self.stdlog.logger.output
        )

    def assert_only_the_host_that_changed_is_weighed_again(self):
        for host in 'abcde':
            self.add_host(host)
        weighed = []

        def note(real, weigher, state, spec):
            weighed.append(state.host)
            return real(weigher, state, spec)

        self.wrap(ram.RAMWeigher, '_weigh_object', note)

        answer = self.ask(self.ours, self.spec(), base.new_uuids(3))

        self.assertEqual(
            sorted([*'abcde', *base.first_hosts(answer)]), sorted(weighed)
        )

    def test_novas_own_weigh_only_the_host_that_changed(self):
        self.assert_only_the_host_that_changed_is_weighed_again()

    def test_debug_logging_changes_only_the_log(self):
        filters_log, weights_log = (
            self.useFixture(fixtures.FakeLogger(name, logging.DEBUG))
            for name in ('nova.filters', weighing.__name__)
        )
        self.useFixture(fixtures.FakeLogger('nova.weights', logging.DEBUG))

        self.assert_only_the_host_that_changed_is_weighed_again()

        self.assertIn('ComputeFilter returned 5 host(s)', filters_log.output)
        self.assertIn('RAMWeigher: raw weights', weights_log.output)
