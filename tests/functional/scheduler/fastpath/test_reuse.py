"""Reusing placement's answer may overlook a gain, and nothing else."""

import functools
import time
import types

import fixtures
from nova import exception
from nova import objects

from nova_saferaces import errors
from nova_saferaces.coordination import aggregate_sync
from nova_saferaces.scheduler.fastpath import arrivals
from nova_saferaces.scheduler.fastpath import reuse
from nova_saferaces.scheduler.phases import observe
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave
from tests.functional.scheduler import synthetic

AVX2 = 'HW_CPU_X86_AVX2'


class Reuse(synthetic.Cloud):
    """Of hosts a to d, an earlier one has more memory and weighs better."""

    def configure(self):
        self.options(candidate_reuse=60)

    def setUp(self):
        super().setUp()
        self.patch(reuse, 'MIN_PROVIDERS', 2)
        for number, host in enumerate('abcd'):
            self.add_host(host, traits=[AVX2], free_ram_mb=8000 - number)

    def patch(self, owner, name, value):
        self.useFixture(fixtures.MockPatchObject(owner, name, value))

    def searches(self):
        return self.wire.count(faults.is_search)

    def seen(self, spec):
        """Have the scheduler hold an answer for this request's shape."""
        self.offered(spec)
        before = self.searches()
        self.assertEqual(['a', 'b', 'c'], self.offered(spec))
        self.assertEqual(before, self.searches())
        return spec

    def needs_avx2(self):
        return self.spec(self.make_flavor(**{f'trait:{AVX2}': 'required'}))

    def zone(self, hosts):
        zone = self.add_aggregate(hosts, availability_zone='zone')
        for host in hosts:
            self.set_provider_aggregates(host, zone)
        return zone

    def test_each_shape_is_asked_for_once(self):
        for spec in [self.spec(), self.needs_avx2()] * 3:
            self.offered(spec)
        self.assertEqual(2, self.searches())

    def test_none_is_reused_with_a_window_of_zero(self):
        self.restart_schedulers(candidate_reuse=0)
        for _ in range(2):
            self.offered()
        self.assertEqual(2, self.searches())

    def test_a_gain_is_overlooked_only_within_the_window(self):
        spec = self.seen(self.spec())
        self.add_host('new', free_ram_mb=8192)
        self.assertEqual('a', self.offered(spec)[0])

        real = time.monotonic
        self.patch(reuse.time, 'monotonic', lambda: real() + 61)

        self.assertEqual('new', self.offered(spec)[0])

    def test_a_slow_answer_is_reused_for_the_whole_window(self):
        real, delay = time.monotonic, []
        self.patch(reuse.time, 'monotonic', lambda: real() + sum(delay))
        self.restart_schedulers(candidate_reuse=5)

        def slow(send):
            delay.append(6)
            return send()

        self.wire.on(faults.is_search, slow)
        self.seen(self.spec())

    def test_requests_at_once_share_one_search(self):
        # The first search waits until all have come to ask.
        meeting = self.meeting(4)
        self.wrap(reuse.RecentAnswers, 'answer', meeting.before)
        answers = interleave.at_once(
            *(
                functools.partial(self.select, self.spec(), [server])
                for server in base.new_uuids(4)
            )
        )
        self.assertEqual(4, len(answers))
        self.assertEqual(4, len(self.ledger()))
        self.assertEqual(1, self.searches())

    def test_so_do_the_first_requests_for_a_zone(self):
        self.zone('abcd')
        self.offered()
        before, meeting = self.searches(), self.meeting(5)
        self.wrap(reuse.RecentAnswers, 'answer', meeting.after)
        self.wire.on(faults.is_search, faults.once(meeting.before))
        specs = [self.spec(availability_zone='zone') for _ in range(4)]
        interleave.at_once(
            *(
                functools.partial(self.select, spec, base.new_uuids(1))
                for spec in specs
            )
        )
        self.assertEqual(before + 1, self.searches())

    def test_a_search_waits_for_a_burst_so_that_none_asks_again(self):
        self.offered(self.spec(self.make_flavor(vcpus=2)))
        first, second, third = (
            functools.partial(self.select, self.spec(), [server])
            for server in base.new_uuids(3)
        )
        napping = interleave.Gate()
        clock = types.SimpleNamespace(
            monotonic=lambda: 0, sleep=lambda _: napping.stop_here()
        )
        self.patch(arrivals, 'time', clock)
        self.wire.calls.clear()

        def hold(request):
            gates.append(interleave.Gate())
            running.append(interleave.start(request))
            gates[-1].wait_until_reached()

        gates, running = [], []
        self.wrap(observe.Observer, 'observe', lambda *a: gates[-1].before(*a))
        hold(first)
        hold(second)
        gates[0].open()
        napping.wait_until_reached()
        hold(third)
        for gate in (napping, *gates):
            gate.open()

        for each in running:
            each.result(interleave.DEADLINE)
        self.assertEqual(3, len(self.ledger()))
        self.assertEqual(1, self.searches())
        self.assertFalse([c for c in self.wire.calls if '/traits' in c[1]])

    def in_an_endless_burst(self, during_lull):
        self.offered(self.spec(self.make_flavor(vcpus=2)))
        self.patch(arrivals.Arrivals, 'has_any_since', lambda *_: True)
        self.patch(arrivals.Arrivals, 'await_lull', lambda _: during_lull())

    def test_a_claim_made_while_a_search_waits_is_counted_once(self):
        self.flags(ram_weight_multiplier=100, group='filter_scheduler')
        for host in 'bcd':
            self.update_node(host, free_ram_mb=1000)
        rivals = [self.spec(self.make_flavor(vcpus=6))]
        self.in_an_endless_burst(
            lambda: rivals and self.select(rivals.pop(), base.new_uuids(1))
        )

        self.select(self.spec(self.make_flavor(vcpus=4)), base.new_uuids(1))

        self.assertCountEqual([{'a': 6}, {'a': 4}], self.ledger().values())

    def test_no_search_waits_whose_answer_others_cannot_use(self):
        lulls = []
        self.in_an_endless_burst(lambda: lulls.append(None))
        self.set_traits('d', 'MISC_SHARES_VIA_AGGREGATE')
        for _ in range(3):
            self.offered()
        self.assertEqual(1, len(lulls))

    def test_no_search_waits_under_a_groups_lease(self):
        self.in_an_endless_burst(lambda: self.fail('It waited'))
        group = objects.InstanceGroup.get_by_uuid(
            self.context, self.make_group('anti-affinity')['group']
        )
        group.hosts = []
        self.assertEqual('a', self.offered(self.spec(instance_group=group))[0])

    def test_those_that_shared_a_failed_search_make_their_own(self):
        meeting = self.meeting(4)
        self.wrap(reuse.Answer, 'result', meeting.before)

        def fail_when_all_wait(send):
            meeting.arrive()
            raise errors.PlacementUnavailable('no answer')

        self.wire.on(faults.is_search, faults.once(fail_when_all_wait))
        interleave.at_once(
            *(
                functools.partial(self.select, self.spec(), [server])
                for server in base.new_uuids(3)
            )
        )
        self.assertEqual(3, len(self.ledger()))

    def test_a_recheck_that_cannot_be_made_passes_no_host(self):
        spec = self.seen(self.needs_avx2())
        self.set_traits('c')
        url_of_c = f'/resource_providers/{self.nodes["c"].uuid}'
        self.wire.on(lambda _, url: url.startswith(url_of_c), faults.unwell)
        self.assertEqual(['a', 'b', 'd'], self.offered(spec))

    def test_a_disabled_or_forced_down_host_is_never_offered(self):
        spec = self.seen(self.spec())
        self.update_service('a', disabled=True)
        self.update_service('b', forced_down=True)
        self.assertEqual(['c', 'd'], self.offered(spec))

    def test_a_host_that_gained_a_forbidden_trait_is_never_offered(self):
        spec = self.seen(self.spec())
        self.set_traits('a', 'COMPUTE_STATUS_DISABLED')
        self.assertEqual(['b', 'c', 'd'], self.offered(spec))

    def test_a_host_that_lost_a_trait_is_not_even_an_alternate(self):
        spec = self.seen(self.needs_avx2())
        self.set_traits('c')
        self.assertEqual(['a', 'b', 'd'], self.offered(spec))

    def test_a_host_whose_provider_is_deleted_is_never_offered(self):
        spec = self.seen(self.spec())
        self.placement.delete(f'/resource_providers/{self.nodes["b"].uuid}')
        self.assertEqual(['a', 'c', 'd'], self.offered(spec))

    def test_a_host_that_lost_its_room_is_not_chosen(self):
        spec = self.seen(self.spec())
        self.set_inventory('a', VCPU=10, MEMORY_MB=1, DISK_GB=100)
        self.assertEqual(['b', 'c', 'd'], self.offered(spec))

    def test_a_host_that_left_an_aggregate_in_placement_is_never_offered(self):
        self.zone('abcd')
        spec = self.seen(self.spec(availability_zone='zone'))
        self.set_provider_aggregates('a')
        self.assertEqual(['b', 'c', 'd'], self.offered(spec))

    def test_a_host_that_joined_a_forbidden_aggregate_is_never_offered(self):
        self.flags(enable_isolated_aggregate_filtering=True, group='scheduler')
        kept = self.add_aggregate([], **{'trait:CUSTOM_LICENCE': 'required'})
        spec = self.seen(self.spec())
        self.set_provider_aggregates('a', kept)
        self.assertEqual(['b', 'c', 'd'], self.offered(spec))

    def test_an_aggregate_change_ends_reuse_and_so_does_its_mirror(self):
        zone = self.zone('abcd')
        self.add_host('new', free_ram_mb=8192)
        spec = self.seen(self.spec(availability_zone='zone'))

        note = aggregate_sync.record_change(zone.uuid, 'new')
        zone.add_host('new')
        before = self.searches()
        self.seen(spec)
        self.assertEqual(before + 1, self.searches())
        self.set_provider_aggregates('new', zone)
        aggregate_sync.forget_change(note)

        self.assertEqual('new', self.offered(spec)[0])

    def test_a_refusal_never_comes_from_an_old_answer(self):
        spec = self.seen(self.spec())
        self.add_host('new')
        for host in 'abcd':
            self.update_service(host, disabled=True)
        self.assertEqual(['new'], self.offered(spec))

    def test_an_empty_answer_is_not_kept(self):
        spec = self.spec(self.make_flavor(vcpus=20))
        self.assertRaises(exception.NoValidHost, self.offered, spec)
        self.add_host('large', vcpus=20)
        self.assertEqual(['large'], self.offered(spec))

    def test_room_taken_since_the_answer_costs_no_conflict(self):
        spec = self.seen(self.spec(self.make_flavor(vcpus=6)))
        answers = [self.select(spec, [one]) for one in base.new_uuids(4)]
        self.assertEqual(
            list('abcd'), [base.first_hosts(each)[0] for each in answers]
        )
        self.assertEqual(0, self.wire.conflicts())

    def test_only_so_many_providers_are_kept(self):
        self.patch(reuse, '_MAX_PROVIDERS', 8)
        specs = [self.spec(self.make_flavor(vcpus=n)) for n in (1, 2, 3)]
        for spec in specs:
            self.offered(spec)

        self.offered(specs[2])
        self.assertEqual(3, self.searches())
        self.offered(specs[0])
        self.assertEqual(4, self.searches())
