from lab.trials import aggregates
from tests.cloud import base


class AggregatesTest(base.CloudTest):
    def test_a_change_whose_fanout_is_lost_is_seen(self):
        self.assert_holds(aggregates.lost_fanout)

    def test_respawned_workers_see_a_new_aggregate(self):
        self.assert_holds(aggregates.respawned_workers)

    def test_200_simultaneous_add_hosts_all_succeed(self):
        self.assert_holds(aggregates.many_add_hosts, trials=1)
