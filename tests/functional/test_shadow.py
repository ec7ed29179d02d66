"""In shadow mode Nova decides, and the plugin counts what it would do."""

import threading
from unittest import mock

from nova import exception
from nova import objects
from nova.compute import rpcapi as compute_rpcapi
from nova.conductor import rpcapi as conductor_rpcapi
from nova.scheduler import host_manager

from nova_saferaces import mode
from nova_saferaces import threads
from nova_saferaces.cloud import cells
from nova_saferaces.coordination import resend_topic
from nova_saferaces.db import claim_journal
from nova_saferaces.db import decisions
from nova_saferaces.db import leases
from nova_saferaces.recovery import conductors
from nova_saferaces.recovery import recoverer
from nova_saferaces.scheduler.shadow import comparison
from nova_saferaces.scheduler.shadow import stock
from tests.functional import base
from tests.functional import commands
from tests.functional import faults
from tests.functional import interleave


class Shadow(base.Cloud):
    EXTRA_FILTERS = ['AggregateInstanceExtraSpecsFilter']

    def configure(self):
        self.options(mode='shadow')
        # Every request is sampled, and compared when the test says so.
        self.stub_out(f'{stock.__name__}._PAUSE', 0)
        self.stub_out(f'{stock.__name__}._SHARE', float('inf'))
        self.samples = []

        def hold_back(real, thread, work):
            is_shadow = thread._name == 'shadow'
            return (
                self.samples.append(work) if is_shadow else real(thread, work)
            )

        self.wrap(threads.OneAtATime, 'start', hold_back)

    def switch(self, to):
        """As SIGHUP does."""
        self.options(mode=to)
        for service in (self.conductor, *self.schedulers):
            service.manager.reset()

    def verdict(self):
        self.samples.pop()()
        decisions.flush()
        return decisions.newest(1, kind=decisions.COMPARISON)[0].verdict

    def select_one(self, spec=None, uuids=None):
        answer = self.select(spec or self.spec(), uuids or base.new_uuids(1))
        return base.first_hosts(answer)[0]


class ModeTest(Shadow):
    def test_no_request_waits_for_a_lease_or_writes_our_tables(self):
        self.flags(instances=5, group='quota')
        self.wrap(leases.Lease, 'try_acquire', lambda *_: self.fail('a lease'))

        aggregate = self._create_aggregate('new')
        added = self.change_aggregate(aggregate, add_host={'host': 'host0'})
        server = self.boot(hints=self.make_group('anti-affinity'))
        self.act(server, 'migrate')

        self.assertEqual(200, added.status_code)
        self.assertEqual('VERIFY_RESIZE', self.settled(server)['status'])
        self.assertEqual([], claim_journal.of_servers([server['id']]))

    def test_each_switch_takes_effect_and_loses_no_boot_under_way(self):
        for begun, ended in (('shadow', 'enforce'), ('enforce', 'shadow')):
            gate = interleave.Gate()
            self.wire.on(faults.is_claim, gate.before)
            first = self.ask_to_boot().json()['server']
            gate.wait_until_reached()
            self.switch(ended)
            gate.open()
            self.settled(first)
            self.until(
                lambda on=ended: (
                    bool(resend_topic.announced()) == (on == 'enforce')
                )
            )
            second = self.boot()
            for server, its_mode in ((first, begun), (second, ended)):
                entries = claim_journal.of_servers([server['id']])
                self.assertEqual(its_mode == 'enforce', bool(entries))
        self.assertEqual({'ACTIVE': 4}, self.statuses())
        self.assert_ledger_matches_servers()

    def test_a_mistyped_mode_changes_nothing(self):
        self.assertTrue(mode.is_shadow())
        self.switch('enforced')
        self.assertTrue(mode.is_shadow())
        self.assertEqual('ACTIVE', self.boot()['status'])
        self.switch(' Enforce')
        self.assertFalse(mode.is_shadow())

    def test_a_fanout_during_the_switch_is_not_lost(self):
        self.switch('enforce')
        manager = self.schedulers[0].manager
        flavor = self.make_flavor(**{'aggregate_instance_extra_specs:a': 'b'})
        aggregate = objects.Aggregate(
            self.new_context(), name='kept', metadata={'a': 'b'}
        )
        aggregate.create()
        gate, is_sent = interleave.Gate(), threading.Event()
        self.wrap(stock.HostManager, '_init_aggregates', gate.after)
        switching = interleave.start(lambda: self.switch('shadow'))
        gate.wait_until_reached()

        def send():
            is_sent.set()
            manager.update_aggregates(None, [aggregate])

        aggregate.add_host('host1')
        fanout = interleave.start(send)
        is_sent.wait(base.DEADLINE)
        gate.open()
        switching.result(base.DEADLINE)
        fanout.result(base.DEADLINE)

        self.assertEqual(['host1'], self.hosts_offered(flavor))

    def test_recovery_ends_nothing(self):
        with mock.patch.object(
            conductor_rpcapi.ComputeTaskAPI, 'schedule_and_build_instances'
        ):
            server = self.ask_to_boot().json()['server']
        recovery = self.schedulers[0].manager._recoverer
        for to, status in (('shadow', 'BUILD'), ('enforce', 'ERROR')):
            self.switch(to)
            with mock.patch.object(recoverer, '_wait_for', return_value=0):
                recovery.run(self.new_context())
            self.assertEqual(
                status, self.api.get_server(server['id'])['status']
            )

    def test_work_begun_in_shadow_holds_recovery_back_until_it_ends(self):
        def doubt():
            every = cells.AllCells(self.new_context())
            cell = self.cell_mappings['cell1'].uuid
            return conductors.RollCall(every).about(cell).doubt

        gate = interleave.Gate()
        self.wire.on(faults.is_claim, gate.before)
        server = self.ask_to_boot().json()['server']
        gate.wait_until_reached()
        self.switch('enforce')

        self.assertIn('is stock', doubt())
        gate.open()
        self.settled(server)
        self.until(lambda: not doubt())


class ComparisonTest(Shadow):
    def test_the_same_answer_and_what_status_says(self):
        self.select_one()
        self.assertEqual('same: the same host, or one as good', self.verdict())
        self.assertEqual([], self.hosts_offered(self.make_flavor(vcpus=99)))
        self.assertEqual('same: no host for either', self.verdict())

        result = commands.run('status')

        self.assertEqual(1, result.code)
        self.assertEqual(
            [
                ('service', 'conductor', 'shadow', None),
                ('service', 'scheduler', 'shadow', None),
                ('shadow', 'same', 'counted', 1),
                ('shadow', 'same', 'counted', 1),
            ],
            [
                (row['Kind'], row['Name'], row['State'], row['Times'])
                for row in result.rows
                if 'shadow' in (row['Kind'], row['State'])
            ],
        )

    def test_a_repeated_request(self):
        spec, uuids = self.spec(), base.new_uuids(1)
        taken = self.select_one(spec, uuids)
        self.select_one(
            self.spec(force_hosts=[min({*self.hosts} - {taken})]), uuids
        )
        self.assertIn('prevented: a repeated request', self.verdict())

    def test_a_lost_fanout_and_one_that_arrives(self):
        flavor = self.make_flavor(**{'aggregate_instance_extra_specs:a': 'b'})
        aggregate = objects.Aggregate(
            self.new_context(), name='unannounced', metadata={'a': 'b'}
        )
        aggregate.create()
        aggregate.add_host('host1')

        self.assertEqual([], self.hosts_offered(flavor))
        self.assertIn("prevented: Nova's scheduler had stale", self.verdict())

        self.schedulers[0].manager.update_aggregates(None, [aggregate])
        self.assertEqual('host1', self.select_one(self.spec(flavor)))
        self.assertIn('same', self.verdict())

    def test_members_that_have_only_claimed(self):
        hints = self.make_group('anti-affinity')
        with mock.patch.object(
            compute_rpcapi.ComputeAPI, 'build_and_run_instance'
        ) as cast:
            for count, verdict in enumerate(('same', "group's policy"), 1):
                self.ask_to_boot(hints=hints, host='host0')
                self.until(lambda n=count: cast.call_count == n)
                self.assertIn(verdict, self.verdict())

    def test_a_search_that_was_cut_short(self):
        self.flags(max_placement_results=1, group='scheduler')
        spec = self.spec(ignore_hosts=[self.select_one()])
        self.assertRaises(exception.NoValidHost, self.select_one, spec)
        self.assertIn('prevented: max_placement_results', self.verdict())

    def test_a_disagreement_and_a_cloud_that_has_changed(self):
        self.boot(self.make_flavor(vcpus=5), host='host0')

        def worst_first(real, manager, *args):
            weighed = real(manager, *args)
            return (
                weighed[::-1]
                if type(manager) is stock.HostManager
                else weighed
            )

        self.wrap(host_manager.HostManager, 'get_weighed_hosts', worst_first)
        self.assertEqual('host0', self.select_one())
        self.assertEqual('different: another host weighs more', self.verdict())

        self.select_one()
        self.boot(host='host1')
        self.samples.pop()
        self.assertIn('unclear: the hosts changed', self.verdict())

    def test_a_comparison_that_fails_is_counted_and_samples_are_few(self):
        self.stub_out(f'{stock.__name__}._PAUSE', 3600)
        self.stub_out(f'{comparison.__name__}.judge', lambda *_: 1 / 0)
        for _ in range(3):
            self.select_one()
        self.assertEqual(1, len(self.samples))
        self.assertEqual('unclear: the comparison failed', self.verdict())


class DownCellTest(Shadow):
    NUMBER_OF_CELLS = 2

    def test_a_request_that_the_plugin_would_refuse_is_a_difference(self):
        self._start_compute('far', cell_name='cell2')
        hints = self.make_group('affinity')
        self.boot(hints=hints, host='far')
        group = objects.InstanceGroup.get_by_uuid(
            self.new_context(), hints['group']
        )
        group.hosts = []  # As the conductor finds them with the cell down.

        def without_cell2(real, *args):
            answers = real(*args)
            answers.pop(self.cell_mappings['cell2'].uuid, None)
            return answers

        self.wrap(cells, 'scatter', without_cell2)
        self.select_one(self.spec(instance_group=group))

        self.assertEqual(
            'different: the plugin would refuse, for cell_down', self.verdict()
        )
