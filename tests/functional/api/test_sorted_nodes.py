"""Operators put the bare metal nodes of one host in aggregates by hand."""

from nova.compute import api as compute_api

from nova_saferaces.cloud import placement
from tests.functional import base
from tests.functional import faults
from tests.functional.api import test_aggregates


class RefusedCalls(test_aggregates.AggregateTestCase):
    HOSTS = 1

    def setUp(self):
        super().setUp()
        self.computes['host0'].manager.driver._set_nodes(['host0', 'node'])
        self._run_periodics()
        self.aggregate = self.make('a', 'zone-a')

    def by_hand(self, change):
        uuid = self.show(self.aggregate)['uuid']
        change(placement.Client(), self.new_context(), uuid, 'node')

    def assert_refusal_keeps(self, nodes, code, call):
        self.assertEqual(code, call(self.aggregate, 'host0').status_code)
        self.sweep()
        self.assertEqual(nodes, self.in_placement(self.aggregate))

    @base.as_on_stock
    def test_removing_a_host_that_is_no_member(self):
        self.by_hand(placement.Client.aggregate_add_host)
        self.assert_refusal_keeps(['node'], 404, self.remove)

    @base.as_on_stock
    def test_adding_a_member_again(self):
        self.add(self.aggregate, 'host0')
        self.by_hand(placement.Client.aggregate_remove_host)
        self.assert_refusal_keeps(['host0'], 409, self.add)

    @base.as_on_stock
    def test_adding_a_host_that_is_in_another_zone(self):
        self.add(self.make('b', 'zone-b'), 'host0')
        self.by_hand(placement.Client.aggregate_add_host)
        self.assert_refusal_keeps(['node'], 409, self.add)

    def test_an_add_that_dies_before_it_writes(self):
        self.by_hand(placement.Client.aggregate_add_host)
        self.wrap(
            compute_api.AggregateAPI,
            'is_safe_to_update_az',
            lambda *a, **k: 1 / 0,
        )
        self.assert_refusal_keeps(['node'], 500, self.add)

    def test_a_remove_whose_reply_is_lost_is_not_refused(self):
        self.add(self.aggregate, 'host0')
        self.by_hand(placement.Client.aggregate_remove_host)
        self.wire.on(
            lambda method, url: method == 'put', faults.once(faults.lose_reply)
        )
        self.assertEqual(200, self.remove(self.aggregate, 'host0').status_code)
        self.assertEqual([], self.in_placement(self.aggregate))
