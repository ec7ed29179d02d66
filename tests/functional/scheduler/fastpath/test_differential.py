"""On random clouds, our scheduler decides what Nova's own would."""

import collections
import contextlib
import random
import types

import fixtures
from nova import exception
from nova import objects
from nova.scheduler import filters
from nova.scheduler import manager as stock_manager
from nova.scheduler import weights
from oslo_config import cfg

from nova_saferaces.db import claim_journal
from nova_saferaces.scheduler import fastpath
from nova_saferaces.scheduler import turns
from tests import functional
from tests.functional import base
from tests.functional.scheduler import random_cloud
from tests.functional.scheduler import synthetic

IN_TREE = sorted(each.__name__ for each in filters.all_filters())


class SiteFilter(filters.BaseHostFilter):
    """Changes what the weighers go on to read."""

    def host_passes(self, host_state, spec_obj):
        host_state.free_ram_mb -= 100 * len(host_state.instances)
        return len(host_state.aggregates) != 3


class DeclaredFilter(filters.BaseHostFilter):
    saferaces_depends_on = ('aggregates', 'vcpus_total')

    def host_passes(self, host_state, spec_obj):
        return len(host_state.aggregates) + host_state.vcpus_total != 7


class SiteWeigher(weights.BaseHostWeigher):
    """Reads the totals so far, and changes what later weighers read."""

    def _weigh_object(self, host_state, weight_properties):
        host_state.num_io_ops = 0
        return 0

    def weigh_objects(self, weighed, spec):
        super().weigh_objects(weighed, spec)
        return [round(each.weight, 1) for each in weighed]


class DeclaredWeigher(weights.BaseHostWeigher):
    saferaces_depends_on = ('vcpus_used',)

    def weight_multiplier(self, host_state):
        return len(host_state.aggregates)

    def _weigh_object(self, host_state, weight_properties):
        return host_state.vcpus_used % 3


class Trace:
    """What one scheduler made of one request."""

    def __init__(self):
        #: By server: the weight of each host that passed the filters.
        self.weights = {}
        self.hosts = {}
        self.selections = None


class Comparison(synthetic.Cloud):
    NUMBER_OF_CELLS = 2
    FILTERS = IN_TREE
    REQUESTS = 10
    STIR_EVERY = 1
    SIZES = random_cloud.SIZES
    METRICS = ['cpu.percent=-0.7']
    HOST_COUNT = 10
    USES_INDEX = True

    def configure(self):
        self.flags(
            available_filters=[
                'nova.scheduler.filters.all_filters',
                f'{__name__}.SiteFilter',
                f'{__name__}.DeclaredFilter',
            ],
            enabled_filters=self.FILTERS,
            isolated_hosts=['host0'],
            isolated_images=random_cloud.IMAGES[1:],
            max_instances_per_host=7,
            max_io_ops_per_host=5,
            num_instances_weight_multiplier=-0.5,
            group='filter_scheduler',
        )
        self.flags(weight_setting=self.METRICS, group='metrics')

    def compare(self, seed, **options):
        known = cfg.CONF.filter_scheduler
        for name in options.keys() & set(known):
            self.flags(**{name: options[name]}, group='filter_scheduler')
        # Nova draws from it for host_subset_size.
        self.addCleanup(random.setstate, random.getstate())
        random.seed(seed)
        cloud = random_cloud.RandomCloud(
            self, random.Random(seed), self.HOST_COUNT
        )
        stock = self.stock()
        self.wrap(stock.host_manager, '_get_instance_info', self.as_tracked)
        self.watch(self.ours)
        self.watch(stock)
        outcomes = collections.Counter()
        for number in range(self.REQUESTS):
            spec, servers = cloud.request(self.SIZES)
            if self.USES_INDEX:
                self.refresh_index()
            self.leader = None
            ours = self.leader = self.trace(self.ours, spec, servers)
            with self.luck_of(ours):
                theirs = self.trace(stock, spec, servers)
            self.as_if_shortlisted(theirs, ours)
            for part in ('weights', 'hosts', 'selections'):
                self.assertEqual(
                    getattr(theirs, part),
                    getattr(ours, part),
                    f'{part} of request {number}: {spec!r}',
                )
            outcomes[bool(ours.selections)] += 1
            if number % self.STIR_EVERY == 0:
                cloud.stir()
        self.assertGreater(outcomes[True], self.REQUESTS / 3)

    def as_if_shortlisted(self, theirs, ours):
        pass

    def trace(self, manager, spec, servers):
        self.current, self.lists = Trace(), {}
        try:
            answer = self.ask(manager, spec, servers)
        except exception.NoValidHost:
            return self.current
        self.current.selections = [synthetic.plain(s[0]) for s in answer]
        return self.current

    def as_tracked(self, real, context, compute):
        """A host's nodes share one list, but no request leaves a mark."""
        return self.lists.setdefault(compute.host, real(context, compute))

    def watch(self, manager):
        def weigh(real, hosts, spec):
            weighed = real(hosts, spec)
            self.server = spec.instance_uuid
            # Not the closing round for alternates, which we deal otherwise.
            if len(self.current.hosts) < spec.num_instances:
                self.current.weights[self.server] = {
                    each.obj.nodename: each.weight for each in weighed
                }
            if self.leader:
                # Nova breaks ties by chance; here, as we did.
                ours = self.leader.hosts.get(self.server)
                weighed.sort(key=lambda w: (-w.weight, w.obj.nodename != ours))
            return weighed

        def consume(host, spec, instance_uuid):
            self.current.hosts[instance_uuid] = host.nodename
            really_consume(host, spec, instance_uuid)
            if spec.instance_group:
                # Some releases' image weigher trips over Nova's own stub.
                host.instances[instance_uuid].image_ref = ''

        self.wrap(manager.host_manager, 'get_weighed_hosts', weigh)
        really_consume = manager._consume_selected_host
        manager._consume_selected_host = consume

    def luck_of(self, ours):
        """Of its best hosts, Nova draws the one that we took, if it can."""

        def choice(best):
            wanted = ours.hosts.get(self.server)
            return next((h for h in best if h.nodename == wanted), best[0])

        luck = types.SimpleNamespace(choice=choice)
        return fixtures.MockPatchObject(stock_manager, 'random', luck)


class InTreePlugins(Comparison):
    def test_default_options(self):
        self.compare(seed=1)

    def test_a_subset_of_best_hosts(self):
        self.compare(seed=2, host_subset_size=3)

    @functional.slow
    def test_stacking_and_image_properties(self):
        self.compare(
            seed=3, ram_weight_multiplier=-3, image_props_weight_multiplier=2
        )

    def test_with_group_checks_off(self):
        self.restart_schedulers(check_groups=False)
        self.compare(seed=4)

    def test_every_in_tree_plugin_takes_the_shortcuts(self):
        plugins = [*filters.all_filters(), *weights.all_weighers()]
        shortcuts = fastpath.Shortcuts(plugin() for plugin in plugins)
        self.assertEqual([], shortcuts.sites)
        self.assertIs(fastpath.Ranker, self.ours.host_manager.ranker_class)


class WithAShortlist(Comparison):
    """Which there is for one server, and only if no metric is weighed."""

    FILTERS = ['ComputeFilter', 'NUMATopologyFilter', 'PciPassthroughFilter']
    HOST_COUNT = 18
    METRICS = []
    REQUESTS = 14
    SIZES = (1,)

    def configure(self):
        super().configure()
        self.flags(max_attempts=2, group='scheduler')
        self.spared = 0

    def as_if_shortlisted(self, theirs, ours):
        for server, weighed in theirs.weights.items():
            listed = ours.weights.get(server, {})
            self.spared += len(weighed) - len(listed)
            theirs.weights[server] = {n: weighed.get(n) for n in listed}
            self.assertEqual(max(weighed.values()), max(listed.values()))

    def test_default_options(self):
        self.compare(seed=7)
        self.assertGreater(self.spared, 0)

    def test_stacking_among_a_subset_of_best_hosts(self):
        self.compare(seed=8, ram_weight_multiplier=-3, host_subset_size=2)


class OnThePlainPath(Comparison):
    USES_INDEX = False

    def configure(self):
        super().configure()
        self.options(cache_hosts=False, candidate_reuse=0)

    def test_default_options(self):
        manager = self.ours.host_manager
        used = manager.host_source, manager.candidate_source
        for each in (*map(type, used), manager.ranker_class):
            self.assertNotIn('fastpath', each.__module__)
        self.compare(seed=1)


class WithASitesClasses(Comparison):
    FILTERS = ['DeclaredFilter', *IN_TREE[:9], 'SiteFilter', *IN_TREE[9:]]

    def configure(self):
        super().configure()
        names = ['SiteWeigher', 'DeclaredWeigher']
        self.flags(
            weight_classes=[
                'nova.scheduler.weights.ram.RAMWeigher',
                *(f'{__name__}.{name}' for name in names),
                'nova.scheduler.weights.all_weighers',
            ],
            group='filter_scheduler',
        )

    def test_default_options(self):
        self.compare(seed=6)


def anti_affinity(members):
    return objects.InstanceGroup(
        uuid=base.new_uuids(1)[0],
        policy='anti-affinity',
        policies=['anti-affinity'],
        _rules={},
        members=members,
        hosts=[],
    )


class HostsOfSeveralNodes(synthetic.Cloud):
    def test_anti_affinity_counts_a_host_and_not_a_node(self):
        self.add_host('large')
        self.add_node('large', 'large-second')
        self.add_host('small', vcpus=2, free_ram_mb=512, free_disk_gb=5)
        servers = base.new_uuids(2)
        group = anti_affinity(servers)

        answer = self.ask(self.ours, self.spec(instance_group=group), servers)

        self.assertEqual(['large', 'small'], base.first_hosts(answer))


class ClaimsInFlight(synthetic.Cloud):
    def test_they_hide_no_running_member_when_group_checks_are_off(self):
        self.restart_schedulers(check_groups=False)
        for host, free in (('a', 8000), ('b', 4000), ('c', 512)):
            self.add_host(host, free_ram_mb=free)
        self.flags(ram_weight_multiplier=100, group='filter_scheduler')
        servers = base.new_uuids(1)
        group = anti_affinity([self.add_server('a'), *servers])
        self.select(self.spec(), base.new_uuids(1))

        answer = self.ask(self.ours, self.spec(instance_group=group), servers)

        self.assertEqual(['b'], base.first_hosts(answer))

    def test_a_second_draft_ranks_as_a_first_one_would(self):
        for number, host in enumerate('abc'):
            self.add_host(host, free_ram_mb=8000 - 10 * number)
        rivals = [self.spec()]

        def let_a_rival_in(real, *args):
            if rivals:
                self.select(rivals.pop(), base.new_uuids(1))
            return real(*args)

        self.wrap(claim_journal, 'add', let_a_rival_in)
        # As if the rival came to another worker.
        self.patch(turns.Turns, 'turn', lambda *_: contextlib.nullcontext())

        self.assertEqual(['b', 'c', 'a'], self.offered())
