from lab.trials import aggregates
from lab.trials import changes
from tests.cloud import base


class AggregatesTest(base.CloudTest):
    def test_hosts_added_at_once_are_seen(self):
        self.assert_holds(changes.add_hosts)

    def test_hosts_removed_at_once_are_gone(self):
        self.assert_holds(changes.remove_hosts)

    def test_keys_set_at_once_are_seen(self):
        self.assert_holds(changes.set_metadata)

    def test_a_change_whose_fanout_is_lost_is_seen(self):
        self.assert_holds(aggregates.lost_fanout)

    def test_respawned_workers_see_a_new_aggregate(self):
        self.assert_holds(aggregates.respawned_workers)

    @base.long_form_only
    def test_200_simultaneous_add_hosts_all_succeed(self):
        self.assert_holds(aggregates.many_add_hosts, trials=1)
