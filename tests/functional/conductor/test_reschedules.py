"""A failed build moves on to an alternate, once, where policy allows."""

import collections
import copy
import itertools
import types

from nova.compute import manager as compute_manager
from nova.compute import rpcapi as compute_rpcapi
from nova.conductor import manager
from nova.db.main import api as db
from nova.scheduler import utils as scheduler_utils
from oslo_db import exception as db_exc

from nova_saferaces.conductor import alternates
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave
from tests.functional.base import HOST


class RescheduleTestCase(base.Cloud):
    def fail_each_first_spawn(self):
        tried = collections.Counter()

        def is_first(host, uuid):
            tried[uuid] += 1
            return tried[uuid] == 1

        self.fail_spawns(is_first)


class Retry(RescheduleTestCase):
    def setUp(self):
        super().setUp()
        self.sent = []

        def note(real, api, context, **kwargs):
            properties = kwargs['filter_properties']
            self.sent.append(copy.deepcopy(properties.get('retry')))
            return real(api, context, **kwargs)

        self.wrap(compute_rpcapi.ComputeAPI, 'build_and_run_instance', note)

    def disable_novas_first_count(self):
        """Launchpad 1671648, which upstream fixed in 15.0.2."""
        self.wrap(
            scheduler_utils,
            'populate_retry',
            lambda real, properties, uuid: (
                'retry' in properties and real(properties, uuid)
            ),
        )

    @base.race
    def test_a_build_is_rescheduled_without_novas_own_call(self):
        self.disable_novas_first_count()
        self.fail_each_first_spawn()
        with self.unless('the build is not rescheduled'):
            self.assertEqual('ACTIVE', self.boot()['status'])
        self.assertEqual([1, 2], [r['num_attempts'] for r in self.sent])

    def test_the_first_attempt_is_counted_once(self):
        self.boot(host='host0')
        self.disable_novas_first_count()
        self.boot(host='host0')
        retry = {'num_attempts': 1, 'hosts': [['host0', 'host0']]}
        self.assertEqual([retry, retry], self.sent)

    def test_no_retry_for_a_forced_host_or_one_attempt(self):
        self.disable_novas_first_count()
        self.boot(availability_zone=':host0')
        self.flags(max_attempts=1, group='scheduler')
        self.boot()
        self.assertEqual([None] * 2, self.sent)

    def test_switched_off_no_retry_is_added(self):
        self.options(ensure_retry=False)
        self.restart_conductor()
        self.disable_novas_first_count()
        self.boot()
        self.assertEqual([None], self.sent)

    def test_max_attempts_is_honoured(self):
        self.flags(max_attempts=2, group='scheduler')
        self.disable_novas_first_count()
        self.fail_spawns(lambda host, uuid: True)
        self.assertEqual('ERROR', self.boot()['status'])
        self.assertEqual(2, len(self.sent))
        self.assertEqual({}, self.ledger())


class Alternates(RescheduleTestCase):
    @base.race
    def test_a_multi_create_on_every_host_survives_one_bad_host(self):
        self.fail_spawns(lambda host, uuid: host == 'host1')
        self.ask_to_boot(count=3)
        with self.unless('a server has no alternate'):
            self.assertEqual({'ACTIVE': 3}, self.statuses())
        self.assert_ledger_matches_servers()

    @base.race
    def test_it_survives_every_first_spawn_failing(self):
        self.fail_each_first_spawn()
        self.ask_to_boot(count=3)
        with self.unless('the servers have no alternates'):
            self.assertEqual({'ACTIVE': 3}, self.statuses())
        self.assert_ledger_matches_servers()

    def test_first_alternates_are_spread_and_have_room(self):
        for number in range(3, 6):
            self._start_compute(f'host{number}')
        answer = self.select(self.spec(), base.new_uuids(3))
        self.assertEqual(3, len({hosts[1].service_host for hosts in answer}))
        for hosts in answer:
            self.assertEqual(3, len({each.service_host for each in hosts}))

        large = self.spec(self.make_flavor(vcpus=6))
        answer = self.select(large, base.new_uuids(5))
        (free,) = set(self.computes) - set(base.first_hosts(answer))
        for hosts in answer:
            self.assertEqual([free], [h.service_host for h in hosts[1:]])

    def test_switched_off_siblings_hosts_are_no_alternates(self):
        self.restart_schedulers(spread_alternates=False)
        answer = self.select(self.spec(), base.new_uuids(3))
        self.assertEqual([1, 1, 1], [len(hosts) for hosts in answer])

    @base.race
    def test_a_lost_reply_to_the_claim_on_an_alternate(self):
        self.fail_each_first_spawn()
        self.wire.on(faults.is_claim, faults.once(faults.lose_reply, skip=1))
        self.assertEqual('ACTIVE', self.boot()['status'])
        with self.unless('the next alternate is claimed as well'):
            self.assert_ledger_matches_servers()

    @base.race
    def test_a_failed_host_that_could_not_give_its_claim_back(self):
        self.fail_each_first_spawn()
        self.wire.on(
            lambda method, url: method == 'delete', faults.once(faults.down)
        )
        self.assertEqual('ACTIVE', self.boot()['status'])
        with self.unless('the failed host keeps its claim'):
            self.assert_ledger_matches_servers()

    @base.race
    def test_a_repeated_reschedule_changes_nothing(self):
        repeats = []

        def note(real, tasks, context, **kwargs):
            again = copy.deepcopy(kwargs)
            # As if the first alternate had been full the first time.
            again['host_lists'][0].reverse()
            repeats.append(lambda: real(tasks, context, **again))
            return real(tasks, context, **kwargs)

        self.wrap(type(self.tasks), 'build_instances', note)
        self.fail_each_first_spawn()
        self.boot()
        before = self.ledger()
        self.wrap(
            compute_rpcapi.ComputeAPI,
            'build_and_run_instance',
            lambda *args, **kwargs: None,
        )

        repeats[0]()

        with self.unless('the repeat claims a second host'):
            self.assertEqual(before, self.ledger())

    @base.race
    def test_a_reschedule_that_fails_after_its_claim_holds_nothing(self):
        calls = itertools.count()

        def fail_second_time(real, *args):
            if next(calls):
                raise RuntimeError('no accelerator')
            return real(*args)

        self.wrap(
            manager.ComputeTaskManager,
            '_create_and_bind_arq_for_instance',
            fail_second_time,
        )
        self.fail_each_first_spawn()

        self.assertEqual('ERROR', self.boot()['status'])
        with self.unless('the failed server keeps its claim'):
            self.assertEqual({}, self.ledger())

    @base.race
    def test_a_server_deleted_during_its_reschedule_holds_nothing(self):
        arrived, ended = interleave.Gate(), interleave.Gate()
        self.wrap(type(self.tasks), 'build_instances', arrived.before)
        self.wrap(type(self.tasks), 'build_instances', ended.after)
        self.fail_each_first_spawn()
        server = self.ask_to_boot().json()['server']
        arrived.wait_until_reached()
        self._delete_server(server)

        arrived.open()
        ended.wait_until_reached()
        ended.open()

        with self.unless('a deleted server holds a claim'):
            self.assertEqual({}, self.ledger())

    def test_a_database_that_still_shows_the_failed_host_drops_nothing(self):
        def lag(real, tasks, context, **kwargs):
            ((host, node),) = kwargs['filter_properties']['retry']['hosts']
            db.instance_update(
                context,
                kwargs['instances'][0].uuid,
                {'host': host, 'node': node},
            )
            return real(tasks, context, **kwargs)

        self.wrap(type(self.tasks), 'build_instances', lag)
        self.fail_each_first_spawn()
        self.assertEqual('ACTIVE', self.boot()['status'])
        self.assert_ledger_matches_servers()

    @base.as_on_stock
    def test_a_host_that_was_given_no_alternates_reports_its_failure(self):
        def forget(real, api, context, **kwargs):
            return real(api, context, **{**kwargs, 'host_list': None})

        self.wrap(compute_rpcapi.ComputeAPI, 'build_and_run_instance', forget)
        self.fail_each_first_spawn()
        self.assertIn('Exhausted all hosts', self.boot()['fault']['message'])
        self.assertEqual({}, self.ledger())

    def test_a_reschedule_without_alternates_asks_the_scheduler(self):
        def forget(real, tasks, context, **kwargs):
            return real(tasks, context, **{**kwargs, 'host_lists': None})

        self.wrap(type(self.tasks), 'build_instances', forget)
        self.fail_each_first_spawn()
        self.assertEqual('ACTIVE', self.boot()['status'])
        self.assert_ledger_matches_servers()

    @base.race
    def test_a_resize_claims_its_alternate_once(self):
        self._start_compute('host3')  # A second alternate.
        server = self.boot()
        failures = [RuntimeError('no disk')]

        def fail_once(real, *args, **kwargs):
            if failures:
                self.wire.on(
                    faults.is_claim, faults.once(faults.lose_reply, skip=2)
                )
                raise failures.pop()
            return real(*args, **kwargs)

        self.wrap(compute_manager.ComputeManager, '_prep_resize', fail_once)
        self.act(server, 'migrate')
        self.until(
            lambda: self.migrations(server)[-1:] in (['finished'], ['error'])
        )

        self.assertEqual(['finished'], self.migrations(server))
        moved = self.settled(server)
        with self.unless('the next alternate is claimed as well'):
            self.assertEqual({moved[HOST]: 1}, self.ledger()[server['id']])

    @base.race
    def test_a_resize_drops_the_claim_that_a_failed_host_kept(self):
        server = self.boot()
        failures = [RuntimeError('no disk')]

        def fail_once(real, *args, **kwargs):
            if failures:
                raise failures.pop()
            return real(*args, **kwargs)

        hosts = compute_manager.ComputeManager
        self.wrap(hosts, '_prep_resize', fail_once)
        # It does nothing if it cannot read from placement.
        self.wrap(hosts, '_revert_allocation', lambda *args: False)
        self.act(server, 'migrate')
        self.until(lambda: self.migrations(server) == ['finished'])

        moved = self.settled(server)
        with self.unless('it holds the failed host as well'):
            self.assertEqual({moved[HOST]: 1}, self.ledger()[server['id']])


class GroupPolicy(RescheduleTestCase):
    def configure(self):
        self.flags(disable_group_policy_check_upcall=True, group='workarounds')

    def fail_after_another_member_came(self, group, host=None):
        """Returns the first server and the later one, both settled."""
        spawning = interleave.Gate()
        first = []

        def should_fail(host, uuid):
            if not first:
                first.append(host)
                spawning.stop_here()
                return True

        offered = []

        def note(real, *args, **kwargs):
            offered.append([h.service_host for h in kwargs['host_list']])
            return real(*args, **kwargs)

        self.wrap(compute_rpcapi.ComputeAPI, 'build_and_run_instance', note)
        self.fail_spawns(should_fail)
        failing = self.ask_to_boot(hints=group).json()['server']
        spawning.wait_until_reached()
        later = self.boot(hints=group, host=host or offered[0][0])
        spawning.open()
        return self.settled(failing), later

    @base.race
    def test_anti_affinity_passes_over_a_later_members_host(self):
        group = self.make_group('anti-affinity')
        failing, later = self.fail_after_another_member_came(group)
        self.assertEqual('ACTIVE', failing['status'])
        with self.unless('members share a host'):
            self.assertNotEqual(later[HOST], failing[HOST])
        self.assert_ledger_matches_servers()

    @base.race
    def test_affinity_does_not_leave_a_later_member_behind(self):
        for host in self.hosts[1:]:
            self.boot(host=host)  # So that host0 is chosen.
        group = self.make_group('affinity')
        failing, _ = self.fail_after_another_member_came(group, 'host0')
        with self.unless('members are on several hosts'):
            self.assertEqual('ERROR', failing['status'])
        self.assert_ledger_matches_servers()

    def test_a_lone_affinity_member_may_move_on(self):
        self.fail_each_first_spawn()
        server = self.boot(hints=self.make_group('affinity'))
        self.assertEqual('ACTIVE', server['status'])

    def test_siblings_hosts_are_no_alternates_under_anti_affinity(self):
        self.fail_spawns(lambda host, uuid: host == 'host1')
        self.ask_to_boot(count=3, hints=self.make_group('anti-affinity'))
        self.assertEqual({'host0': 1, 'host2': 1}, self.servers_by_host())


class GroupPolicyInACell(GroupPolicy):
    """The conductor that reschedules has no API database."""

    def setUp(self):
        super().setUp()
        self.stub_out(
            f'{alternates.__name__}.schema',
            types.SimpleNamespace(is_available=lambda: False),
        )

    @base.as_on_stock
    def test_servers_of_no_group_bar_no_alternate(self):
        def fill_the_hosts_meanwhile(host, uuid):
            if failures and failures.pop():
                for each in self.hosts:
                    self.boot(host=each)
                return True

        for host in self.hosts:
            self.boot(host=host)
        failures = [True]
        self.fail_spawns(fill_the_hosts_meanwhile)
        server = self.boot(hints=self.make_group('anti-affinity'))
        self.assertEqual('ACTIVE', server['status'])

    def test_max_server_per_host_outlives_two_reschedules(self):
        group = self.make_group('anti-affinity', max_server_per_host=2)
        for host in self.hosts:
            self.boot(hints=group, host=host)
        failures = [True, True]
        self.fail_spawns(lambda host, uuid: failures and failures.pop())
        self.assertEqual('ACTIVE', self.boot(hints=group)['status'])

    def test_a_conductor_that_has_lost_its_api_database_checks_alone(self):
        def unreachable():
            raise db_exc.DBConnectionError()

        alternates.schema.is_available = unreachable
        self.fail_each_first_spawn()
        server = self.boot(hints=self.make_group('anti-affinity'))
        self.assertEqual('ACTIVE', server['status'])
