"""Requests share nothing that one of them, or a message, can change."""

import functools

from nova import exception
from nova import objects
from nova.scheduler import filters

from nova_saferaces.scheduler.phases import observe
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave


class SiteFilter(filters.BaseHostFilter):
    """An operator's own filter, which does what each test tells it."""

    look_at = None

    def host_passes(self, host_state, spec_obj):
        if SiteFilter.look_at:
            SiteFilter.look_at(host_state)
        return True


class Snapshots(base.Cloud):
    HOSTS = 1
    EXTRA_FILTERS = ['SiteFilter']

    def configure(self):
        self.flags(
            available_filters=[
                'nova.scheduler.filters.all_filters',
                f'{__name__}.SiteFilter',
            ],
            group='filter_scheduler',
        )
        self.addCleanup(setattr, SiteFilter, 'look_at', None)

    def setUp(self):
        super().setUp()
        self.manager = self.schedulers[0].manager
        self.running = [self.boot()['id'] for _ in range(2)]
        self.report(*self.running)

    def report(self, *uuids):
        context = self.new_context()
        reported = objects.InstanceList(
            objects=[
                objects.Instance(uuid=uuid, display_name='reported')
                for uuid in uuids
            ]
        )
        # Twice: the first message about a host only makes Nova read it.
        for _ in range(2):
            self.manager.update_instance_info(context, 'host0', reported)

    def seen(self, look):
        """What `look(host_state)` gives during one more request."""
        seen = []
        SiteFilter.look_at = lambda state: seen.append(look(state))
        self.hosts_offered(self.flavor)
        return seen[0]

    def assert_survives_an_update_while_iterating(self):
        def iterate(state):
            try:
                for _ in state.instances:
                    self.report(*base.new_uuids(1))
            except RuntimeError as error:
                return str(error)

        with self.unless('the instances change under a filter'):
            self.assertIsNone(self.seen(iterate))

    @base.race
    def test_an_instance_update_does_not_change_a_running_request(self):
        self.assert_survives_an_update_while_iterating()

    def test_nor_does_it_without_the_host_cache(self):
        self.restart_schedulers(cache_hosts=False)
        self.manager = self.schedulers[0].manager
        self.report(*self.running)
        self.assert_survives_an_update_while_iterating()

    @base.race
    def test_a_failed_request_leaves_no_phantom_instance(self):
        uuids = base.new_uuids(2)
        group = objects.InstanceGroup(
            uuid=base.new_uuids(1)[0],
            policy='anti-affinity',
            policies=['anti-affinity'],
            members=uuids,
            hosts=[],
        )
        spec = self.spec(instance_group=group)
        self.assertRaises(exception.NoValidHost, self.select, spec, uuids)

        seen = self.seen(lambda state: set(state.instances))

        with self.unless('a refused server stays on the host'):
            self.assertEqual(set(self.running), seen)

    @base.race
    def test_what_a_filter_writes_stays_in_its_request(self):
        aggregate = self._create_aggregate('a')
        self.change_aggregate(aggregate, add_host={'host': 'host0'})
        self.until(lambda: self.seen(lambda state: state.aggregates))
        first = self.running[0]

        def read(state):
            return (
                dict(state.aggregates[0].metadata),
                dict(state.stats),
                dict(state.limits),
                list(state.supported_instances),
                state.instances[first].display_name,
                state.cpu_info,
            )

        def scribble(state):
            state.aggregates[0].metadata['mine'] = 'x'
            state.stats['mine'] = state.limits['vcpu'] = 1
            state.supported_instances.clear()
            state.instances[first].display_name = 'mine'
            state.cpu_info = 'mine'

        before = self.seen(read)
        self.seen(scribble)

        with self.unless("the next request sees the filter's writes"):
            self.assertEqual(before, self.seen(read))
        self.assertEqual('reported', before[4])

    @base.race
    def test_an_aggregate_deleted_in_mid_request_causes_no_key_error(self):
        aggregate = self._create_aggregate('a')
        self.change_aggregate(aggregate, add_host={'host': 'host0'})
        self.until(lambda: self.seen(lambda state: state.aggregates))
        # Where Nova's delete_aggregate is after its first step.
        del self.manager.host_manager.aggs_by_id[aggregate]

        outcome = interleave.start(lambda: self.hosts_offered(self.flavor))

        with self.unless('the request fails on the missing aggregate'):
            self.assertIsNone(outcome.exception(60))


class MixedBurst(base.Cloud):
    """Launchpad 1739323, whose KeyError upstream fixed in Nova 17."""

    def configure(self):
        self.options(candidate_reuse=0)

    def test_one_large_and_eleven_small_boots_are_all_active(self):
        large = self.make_flavor(vcpus=6, memory_mb=4096)
        meeting = self.meeting(12)
        self.wire.on(faults.is_search, meeting.after)
        self.wrap(observe.Observer, 'observe', self.meeting(12).after)

        interleave.at_once(
            functools.partial(self.ask_to_boot, large),
            *[self.ask_to_boot] * 11,
        )

        self.assertEqual({'ACTIVE': 12}, self.statuses())
        self.assert_ledger_matches_servers()
