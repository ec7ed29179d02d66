import functools

import fixtures
from nova import objects
from nova.scheduler import rpcapi

from nova_saferaces.cloud import cells
from nova_saferaces.coordination import aggregate_sync
from nova_saferaces.db import leases
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave


class AggregateTestCase(base.Cloud):
    def add(self, aggregate, host):
        return self.change_aggregate(aggregate, add_host={'host': host})

    def remove(self, aggregate, host):
        return self.change_aggregate(aggregate, remove_host={'host': host})

    def show(self, aggregate):
        path = f'/os-aggregates/{aggregate}'
        return self.call('GET', path).json()['aggregate']

    def make(self, name, zone=None):
        body = {'name': name, 'availability_zone': zone}
        return self.api.post_aggregate({'aggregate': body})['id']

    def in_placement(self, aggregate):
        url = f'/resource_providers?member_of={self.show(aggregate)["uuid"]}'
        found = self.placement.get(url, version='1.20').body
        return sorted(p['name'] for p in found['resource_providers'])

    def assert_members(self, hosts, aggregate):
        self.assertEqual(hosts, sorted(self.show(aggregate)['hosts']))
        with self.unless("placement's members differ from Nova's"):
            self.assertEqual(hosts, self.in_placement(aggregate))


class Serialised(AggregateTestCase):
    @base.race
    def test_a_host_joins_only_one_of_two_zones(self):
        zones = [self.make('a', 'zone-a'), self.make('b', 'zone-b')]
        self.wrap(objects.Aggregate, 'add_host', self.meeting(2).before)

        responses = interleave.at_once(
            *(functools.partial(self.add, zone, 'host0') for zone in zones)
        )

        with self.unless('the host is in two zones'):
            self.assertEqual(
                [200, 409], sorted(r.status_code for r in responses)
            )
        for zone, response in zip(zones, responses):
            self.assert_members(['host0'] if response.ok else [], zone)
            if not response.ok:
                self.assertIn('already in availability zone', response.text)

    @base.race
    def test_setting_a_zone_cannot_overtake_an_added_host(self):
        zone, plain = self.make('a', 'zone-a'), self.make('b')
        self.add(plain, 'host0')
        meeting = self.meeting(2)
        self.wrap(objects.Aggregate, 'add_host', meeting.before)
        self.wrap(objects.Aggregate, 'update_metadata', meeting.before)
        metadata = {'metadata': {'availability_zone': 'zone-b'}}

        responses = interleave.at_once(
            lambda: self.add(zone, 'host0'),
            lambda: self.change_aggregate(plain, set_metadata=metadata),
        )

        with self.unless('the host is in two zones'):
            self.assertEqual(1, sum(response.ok for response in responses))

    @base.race
    def test_an_aggregate_is_not_deleted_from_under_a_new_host(self):
        aggregate = self.make('a')
        meeting = self.meeting(2)
        self.wrap(objects.Aggregate, 'add_host', meeting.after)
        self.wrap(objects.Aggregate, 'destroy', meeting.before)
        deleting = interleave.Gate()
        self.wrap(objects.Aggregate, 'destroy', deleting.before)

        delete = interleave.start(
            lambda: self.call('DELETE', f'/os-aggregates/{aggregate}')
        )
        deleting.wait_until_reached()
        deleting.open()
        added = self.add(aggregate, 'host0')

        with self.unless('a host joins an aggregate that is being deleted'):
            self.assertEqual(
                (True, 404), (delete.result(60).ok, added.status_code)
            )

    @base.race
    def test_a_remove_cannot_overtake_the_mirror_of_an_add(self):
        aggregate = self.make('a')
        meeting, added = self.meeting(2), interleave.Gate()

        def hold_back_mirror(real, *args, **kwargs):
            real(*args, **kwargs)
            added.stop_here()
            meeting.arrive()

        self.wrap(objects.Aggregate, 'add_host', hold_back_mirror)
        self.wrap(objects.Aggregate, 'delete_host', meeting.after)
        add = interleave.start(lambda: self.add(aggregate, 'host0'))
        added.wait_until_reached()
        added.open()
        self.remove(aggregate, 'host0')
        add.result(60)

        self.assert_members([], aggregate)

    def test_a_waiter_that_times_out_gets_503_from_every_operation(self):
        aggregate = self.make('a')
        path = f'/os-aggregates/{aggregate}'
        self.options(lease_wait=0)
        with leases.hold(aggregate_sync.LEASE):
            responses = [
                self.add(aggregate, 'host0'),
                self.remove(aggregate, 'host0'),
                self.change_aggregate(
                    aggregate, set_metadata={'metadata': {'k': 'v'}}
                ),
                self.call('PUT', path, {'aggregate': {'name': 'b'}}),
                self.call('DELETE', path),
            ]

        self.assertEqual([503] * 5, [r.status_code for r in responses])
        for response in responses:
            self.assertIn('other aggregate changes', response.text)
        self.assertEqual(200, self.add(aggregate, 'host0').status_code)

    def test_a_holder_that_stalls_past_its_term_cannot_commit(self):
        first, second = self.make('a', 'zone-a'), self.make('b', 'zone-b')
        stall = interleave.Gate()
        self.wrap(objects.Aggregate, 'add_host', stall.before)
        stalled = interleave.start(lambda: self.add(first, 'host0'))
        stall.wait_until_reached()
        interleave.expire_leases(aggregate_sync.LEASE)

        self.assertEqual(200, self.add(second, 'host0').status_code)
        stall.open()

        self.assertEqual(503, stalled.result(60).status_code)
        self.assert_members([], first)
        self.assert_members(['host0'], second)

    def test_a_dead_broker_does_not_hold_the_lease(self):
        aggregate = self.make('a')
        broker = interleave.Gate()
        self.addCleanup(broker.open)
        self.stub_out('nova_saferaces.api.aggregates._FANOUT_DEADLINE', 0.01)
        self.wrap(
            rpcapi.SchedulerAPI,
            'update_aggregates',
            lambda *args: broker.stop_here(),
        )

        self.assertEqual(200, self.add(aggregate, 'host0').status_code)
        self.assert_members(['host0'], aggregate)


class SwitchedOff(AggregateTestCase):
    def configure(self):
        super().configure()
        self.options(serialize_aggregates=False, lease_wait=0)

    def test_it_takes_no_lease(self):
        aggregate = self.make('a')
        with leases.hold(aggregate_sync.LEASE):
            self.assertEqual(200, self.add(aggregate, 'host0').status_code)
        self.assert_members(['host0'], aggregate)


class Mirror(AggregateTestCase):
    @base.race
    def test_an_add_during_an_outage_reaches_placement_later(self):
        aggregate = self.make('a')
        self.wire.on(faults.anything, faults.down)
        self.add(aggregate, 'host0')
        self.wire.heal()

        self.sweep()

        self.assert_members(['host0'], aggregate)

    def remove_while_writes_meet(self, fault):
        aggregate = self.make('a')
        self.add(aggregate, 'host0')
        self.wire.on(lambda method, url: method == 'put', fault)
        response = self.remove(aggregate, 'host0')
        self.wire.heal()
        self.sweep()
        return aggregate, response.status_code

    @base.race
    def test_a_remove_whose_write_is_lost_keeps_the_host_in_both(self):
        aggregate, code = self.remove_while_writes_meet(faults.down)

        self.assertEqual(['host0'], self.in_placement(aggregate))
        with self.unless('the host leaves Nova and stays in placement'):
            self.assertEqual(['host0'], self.show(aggregate)['hosts'])
        self.assertEqual(503, code)

    @base.as_on_stock
    def test_a_remove_whose_reply_is_lost_succeeds(self):
        aggregate, code = self.remove_while_writes_meet(faults.lose_reply)

        self.assertEqual(200, code)
        self.assert_members([], aggregate)

    @base.race
    def test_every_node_of_a_host_is_mirrored(self):
        manager = self.computes['host0'].manager
        manager.driver._set_nodes(['host0', 'host0-b'])
        self._run_periodics()
        aggregate = self.make('a')

        self.add(aggregate, 'host0')
        with self.unless('a node is missing from placement'):
            self.assertEqual(
                ['host0', 'host0-b'], self.in_placement(aggregate)
            )
        self.remove(aggregate, 'host0')
        self.assertEqual([], self.in_placement(aggregate))

    def test_a_name_in_the_wrong_case_removes_no_member(self):
        aggregate = self.make('a')
        self.add(aggregate, 'host0')
        uuid = self.show(aggregate)['uuid']

        # As after a refused call on MySQL, which finds the nodes of host0.
        aggregate_sync.copy_membership(
            self.new_context(), uuid, 'HOST0', ['host0']
        )

        self.assert_members(['host0'], aggregate)

    def test_a_host_in_a_cell_that_is_down_is_left_for_later(self):
        aggregate = self.make('a')
        with fixtures.MockPatchObject(cells, 'in_cell', side_effect=OSError):
            self.add(aggregate, 'host0')
            self.sweep()
        self.assertEqual([], self.in_placement(aggregate))

        self.sweep()

        self.assert_members(['host0'], aggregate)
