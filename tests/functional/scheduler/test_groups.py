"""A group's policy holds whatever runs beside the request."""

import functools
import threading

from nova import context as nova_context
from nova import objects
from nova.compute import manager as compute_manager
from nova.scheduler import manager as stock_manager
from nova.scheduler import utils as scheduler_utils

from nova_saferaces.db import claim_journal
from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db.tables import CLAIMS
from nova_saferaces.scheduler.phases import decide
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave
from tests.functional.base import HOST


class GroupTestCase(base.Cloud):
    SCHEDULERS = 2

    def configure(self):
        self.flags(disable_group_policy_check_upcall=True, group='workarounds')
        self.flags(server_group_members=-1, group='quota')
        # Packing, so that only the policy keeps servers apart.
        self.flags(
            ram_weight_multiplier=-1,
            cpu_weight_multiplier=0,
            disk_weight_multiplier=0,
            io_ops_weight_multiplier=0,
            soft_affinity_weight_multiplier=10,
            soft_anti_affinity_weight_multiplier=10,
            group='filter_scheduler',
        )

    def stop_builds_at_their_hosts(self):
        go = threading.Event()
        self.addCleanup(go.set)
        self.arrivals = []

        def wait(real, manager, context, instance, *args):
            self.arrivals.append(manager.host)
            go.wait(base.DEADLINE)
            return real(manager, context, instance, *args)

        self.wrap(
            compute_manager.ComputeManager, '_do_build_and_run_instance', wait
        )
        return go

    def boot_in_parallel(self, count, group):
        """No member reaches its host before all have been scheduled."""
        go = self.stop_builds_at_their_hosts()
        self.wire.on(faults.is_search, self.meeting(count).after)
        interleave.at_once(
            *[functools.partial(self.ask_to_boot, hints=group)] * count
        )
        self.until(
            lambda: len(self.arrivals) + self.count_failed() == count,
        )
        go.set()
        return sorted(self.servers_by_host().values())

    def prefer_another_host_each_time(self):
        turns = iter(range(1000))

        def rotate(real, manager, *args):
            hosts = sorted(real(manager, *args), key=lambda host: host.host)
            first = next(turns) % len(hosts)
            return hosts[first:] + hosts[:first]

        self.wrap(
            stock_manager.SchedulerManager,
            '_get_sorted_hosts',
            rotate,
        )

    def count_failed(self):
        return len(self.api.get_servers(search_opts={'status': 'ERROR'}))


class ParallelBoots(GroupTestCase):
    @base.race
    def test_anti_affinity_fills_every_host_and_refuses_the_rest(self):
        group = self.make_group('anti-affinity')
        with self.unless('members share a host'):
            self.assertEqual([1, 1, 1], self.boot_in_parallel(5, group))
        self.assertEqual({'ACTIVE': 3, 'ERROR': 2}, self.statuses())
        self.assertEqual(3, len(self.arrivals))
        self.assert_ledger_matches_servers()

    @base.race
    def test_max_server_per_host(self):
        group = self.make_group('anti-affinity', max_server_per_host=2)
        with self.unless('a host gets too many members'):
            self.assertEqual([2, 2, 2], self.boot_in_parallel(7, group))

    @base.race
    def test_affinity_uses_one_host(self):
        self.prefer_another_host_each_time()
        group = self.make_group('affinity')
        with self.unless('members are on several hosts'):
            self.assertEqual([4], self.boot_in_parallel(4, group))

    @base.race
    def test_soft_anti_affinity_spreads(self):
        group = self.make_group('soft-anti-affinity')
        with self.unless('members crowd on one host'):
            self.assertEqual([2, 2, 2], self.boot_in_parallel(6, group))

    def test_soft_affinity_packs_though_the_weighers_spread(self):
        self.flags(ram_weight_multiplier=1, group='filter_scheduler')
        group = self.make_group('soft-affinity')
        self.assertEqual([4], self.boot_in_parallel(4, group))

    def test_placement_calls_are_linear_in_the_members(self):
        group = self.make_group('anti-affinity', max_server_per_host=4)
        self.stop_builds_at_their_hosts()
        costs = []
        for number in range(1, 11):
            self.wire.calls.clear()
            self.ask_to_boot(hints=group)
            self.until(lambda n=number: len(self.arrivals) == n)
            costs.append(len(self.wire.calls))
        self.assertEqual([3] * 10, costs)

    def test_switched_off_members_collide(self):
        self.restart_schedulers(
            check_groups=False, count_claims_in_flight=False
        )
        group = self.make_group('anti-affinity')
        self.assertEqual([2], self.boot_in_parallel(2, group))


class WithoutTheLease(GroupTestCase):
    """The journal alone keeps the policy."""

    def make_group_whose_lease_is_taken(self, policy):
        group = self.make_group(policy)
        self.options(lease_wait=0)
        leases.Lease(f'group:{group["group"]}').try_acquire()
        return group

    def choose_blindly(self, count, policy):
        """Each has chosen a host before any has written its choice."""
        group = self.make_group_whose_lease_is_taken(policy)
        self.restart_schedulers(count_claims_in_flight=False)
        self.wrap(claim_journal, 'add', self.meeting(count).before)
        return self.boot_in_parallel(count, group)

    def test_anti_affinity(self):
        self.assertEqual([1, 1, 1], self.choose_blindly(4, 'anti-affinity'))
        self.assert_ledger_matches_servers()

    def test_affinity(self):
        self.prefer_another_host_each_time()
        self.assertEqual([3], self.choose_blindly(3, 'affinity'))

    def test_a_stalled_scheduler_cannot_confirm_what_others_ignored(self):
        self.prefer_another_host_each_time()
        group = self.make_group_whose_lease_is_taken('affinity')
        stalled = interleave.Gate()
        self.wire.on(faults.is_claim, stalled.before)
        self.ask_to_boot(hints=group)
        stalled.wait_until_reached()
        interleave.expire_leases('claim:')

        later = self.boot(hints=group)
        stalled.open()

        self.assertEqual({later[HOST]: 2}, self.servers_by_host())
        self.assert_ledger_matches_servers()

    def prefer(self, host):
        def put_first(real, *args):
            return sorted(real(*args), key=lambda state: state.host != host)

        self.wrap(
            stock_manager.SchedulerManager, '_get_sorted_hosts', put_first
        )

    def test_affinity_does_not_follow_a_choice_that_is_giving_way(self):
        group = self.make_group_whose_lease_is_taken('affinity')
        chosen, giving_way = interleave.Gate(), interleave.Gate()
        self.prefer('host1')
        self.wrap(claim_journal, 'add', chosen.before)
        self.ask_to_boot(hints=group)
        chosen.wait_until_reached()
        self.prefer('host0')
        self.boot(hints=group)
        self.wrap(claim_journal, 'remove', giving_way.before)
        chosen.open()
        giving_way.wait_until_reached()

        def open_the_gate(real, *args):
            try:
                return real(*args)
            finally:
                giving_way.open()

        self.prefer('host1')
        self.wrap(decide.Decider, 'decide', open_the_gate)
        self.ask_to_boot(hints=group)

        self.assertEqual({'host0': 3}, self.servers_by_host())

    def test_affinity_follows_a_slow_claim_that_is_built_meanwhile(self):
        group = self.make_group_whose_lease_is_taken('affinity')
        slow, observed = interleave.Gate(), interleave.Gate()
        self.prefer('host0')
        self.wire.on(faults.is_claim, slow.before)
        first = self.ask_to_boot(hints=group).json()['server']
        slow.wait_until_reached()
        a_while_ago = CLAIMS.c.created_at - 10000
        engine.change(CLAIMS.update().values(created_at=a_while_ago))
        self.prefer('host1')
        self.wrap(decide.Decider, 'decide', observed.before)
        self.ask_to_boot(hints=group)
        observed.wait_until_reached()

        slow.open()
        self.settled(first)
        self.sweep()
        observed.open()

        self.assertEqual({'host0': 2}, self.servers_by_host())


class AcrossCells(GroupTestCase):
    HOSTS = 1
    NUMBER_OF_CELLS = 2

    def setUp(self):
        super().setUp()
        self._start_compute('far', cell_name='cell2')

    @base.race
    def test_anti_affinity(self):
        group = self.make_group('anti-affinity')
        with self.unless('members share a host'):
            self.assertEqual([1, 1], self.boot_in_parallel(3, group))

    def test_affinity_is_refused_while_a_members_cell_is_down(self):
        group = self.make_group('affinity')
        self.boot(hints=group, host='far')

        def far_is_down(real, *args, **kwargs):
            answers = real(*args, **kwargs)
            far = self.cell_mappings['cell2'].uuid
            if far in answers:
                answers[far] = nova_context.did_not_respond_sentinel
            return answers

        self.wrap(nova_context, 'scatter_gather_cells', far_is_down)

        self.assertEqual('ERROR', self.boot(hints=group)['status'])
        # Once another member shows where the group is, nothing is in doubt.
        self.boot(hints=group, availability_zone=':host0')
        self.assertEqual('host0', self.boot(hints=group)[HOST])


class Counting(GroupTestCase):
    HOSTS = 2

    def setUp(self):
        super().setUp()
        self.group = self.make_group('anti-affinity')

    @base.race
    def test_a_member_that_joined_after_the_request_was_made(self):
        self.set_service('host1', status='disabled')
        slow = interleave.Gate()
        self.wrap(scheduler_utils, 'setup_instance_group', slow.after)
        self.ask_to_boot(hints=self.group)
        slow.wait_until_reached()
        self.boot(hints=self.group)
        slow.open()

        with self.unless('members share a host'):
            self.assertEqual({'ACTIVE': 1, 'ERROR': 1}, self.statuses())

    @base.race
    def test_a_forced_member_overrides_and_counts_while_only_claimed(self):
        self.boot(hints=self.group, host='host0')
        go = self.stop_builds_at_their_hosts()
        for host in self.hosts:
            self.ask_to_boot(hints=self.group, availability_zone=f':{host}')
        self.until(lambda: len(self.arrivals) == 2)
        self.ask_to_boot(hints=self.group)
        self.until(lambda: len(self.arrivals) + self.count_failed() == 3)
        go.set()

        with self.unless('a member joins one that is only claimed'):
            self.assertEqual({'host0': 2, 'host1': 1}, self.servers_by_host())

    def test_a_member_claimed_by_a_stock_scheduler(self):
        self.set_service('host1', status='disabled')
        unmapped = interleave.Gate()
        self.wrap(type(self.tasks), '_schedule_instances', unmapped.after)
        self.restart_schedulers(idempotent_claims=False)
        self.ask_to_boot(hints=self.group)
        unmapped.wait_until_reached()
        self.restart_schedulers(idempotent_claims=True)

        second = self.boot(hints=self.group)
        unmapped.open()

        self.assertEqual('ERROR', second['status'])
        self.assert_ledger_matches_servers()

    def test_failed_and_deleted_members_stop_counting_at_once(self):
        self.set_service('host1', status='disabled')
        failing = [True]
        self.fail_spawns(lambda host, uuid: failing and failing.pop())
        self.assertEqual('ERROR', self.boot(hints=self.group)['status'])
        self._delete_server(self.boot(hints=self.group))
        self.assertEqual('host0', self.boot(hints=self.group)[HOST])

    def test_a_resized_member_holds_its_source_until_confirmed(self):
        member = self.boot(hints=self.group, host='host0')
        self.act(member, 'migrate')
        self.settled(member)
        self.assertEqual('ERROR', self.boot(hints=self.group)['status'])
        self._confirm_resize(member)
        self.assertEqual('host0', self.boot(hints=self.group)[HOST])

    def test_a_migration_that_was_cut_short_holds_no_host(self):
        member = self.boot(hints=self.group, host='host0')
        objects.Migration(
            self.new_context(),
            instance_uuid=member['id'],
            migration_type='live-migration',
            status='accepted',
            source_compute='host0',
            dest_compute='host1',
            dest_node='host1',
            dest_compute_id=1,
        ).create()
        self.assertEqual('host1', self.boot(hints=self.group)[HOST])

    @base.as_on_stock
    def test_a_soft_policy_is_no_reason_to_search_again(self):
        group, slow = self.make_group('soft-anti-affinity'), interleave.Gate()
        self.wire.on(faults.is_claim, slow.before)
        self.ask_to_boot(hints=group)
        slow.wait_until_reached()
        self.wire.calls.clear()

        refused = self.boot(self.make_flavor(vcpus=11), hints=group)
        searches = self.wire.count(faults.is_search)
        slow.open()

        self.assertEqual('ERROR', refused['status'])
        # A refusal that rests on what was cached takes one more look.
        self.assertLessEqual(searches, 2)
        self.assertEqual({'ACTIVE': 1, 'ERROR': 1}, self.statuses())

    def test_nobody_is_refused_for_a_stuck_turn(self):
        self.options(lease_wait=0)
        for group in (self.make_group('soft-affinity'), self.group):
            with leases.hold(f'group:{group["group"]}'):
                self.assertEqual('ACTIVE', self.boot(hints=group)['status'])

    def test_an_unchecked_claim_on_the_same_host_is_undone_whole(self):
        self.flags(allow_resize_to_same_host=True)
        member = self.boot(hints=self.group, host='host0')
        self.set_service('host1', status='disabled')

        def stall_past_the_lease(send):
            response = send()
            self.set_service('host1', status='enabled')
            self.set_service('host0', status='disabled')
            interleave.expire_leases('group:')
            leases.purge(0)
            return response

        # The first write moves the source onto the migration.
        self.wire.on(faults.is_claim, faults.once(stall_past_the_lease, 1))
        self.act(member, 'resize', {'flavorRef': self.make_flavor(vcpus=2)})

        self.assertEqual('host1', self.settled(member)[HOST])
        self.assertEqual({'host1': 2}, self.ledger()[member['id']])

    def test_a_dead_scheduler_blocks_only_its_group_for_one_term(self):
        self.set_service('host1', status='disabled')
        dead = interleave.Gate()
        self.wire.on(faults.is_claim, dead.before)
        self.ask_to_boot(hints=self.group)
        dead.wait_until_reached()
        other = self.make_group('anti-affinity')
        self.assertEqual('ACTIVE', self.boot(hints=other)['status'])
        self.assertEqual('ACTIVE', self.boot()['status'])

        interleave.expire_leases('group:')
        interleave.expire_leases('claim:')
        self.assertEqual('ACTIVE', self.boot(hints=self.group)['status'])
        dead.open()  # It had only stalled, and now writes its claim.

        self.assertEqual({'ACTIVE': 3, 'ERROR': 1}, self.statuses())
        self.assert_ledger_matches_servers()


class Moves(GroupTestCase):
    def setUp(self):
        super().setUp()
        self.group = self.make_group('anti-affinity')
        self.members = [
            self.boot(hints=self.group, host=host) for host in self.hosts[:2]
        ]

    def assert_one_gets_the_free_host(self, *works):
        self.wire.on(faults.is_search, self.meeting(len(works)).after)
        interleave.at_once(*works)
        hosts = [server[HOST] for server in self.all_settled()]
        with self.unless('several members get the free host'):
            self.assertEqual(1, hosts.count('host2'))

    def acting(self, number, action, arguments=None):
        return lambda: self.act(self.members[number], action, arguments)

    @base.race
    def test_two_evacuations(self):
        for host in self.hosts[:2]:
            self.set_service(host, forced_down=True)
        self.assert_one_gets_the_free_host(
            self.acting(0, 'evacuate', {}), self.acting(1, 'evacuate', {})
        )

    @base.race
    def test_a_cold_migration_a_live_migration_and_a_boot(self):
        self.set_service('host1', status='disabled')
        live = {'host': None, 'block_migration': 'auto'}
        self.assert_one_gets_the_free_host(
            self.acting(0, 'migrate'),
            self.acting(1, 'os-migrateLive', live),
            lambda: self.ask_to_boot(hints=self.group),
        )

    @base.race
    def test_two_unshelves(self):
        for member, host in zip(self.members, self.hosts):
            self._shelve_server(member)
            self.settled(member)
            self.set_service(host, status='disabled')
        self.assert_one_gets_the_free_host(
            self.acting(0, 'unshelve'), self.acting(1, 'unshelve')
        )
