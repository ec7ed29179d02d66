"""The API, the schedulers and the conductors all under eventlet."""

from lab.trials import aggregates
from lab.trials import builds
from lab.trials import duplicates
from tests.cloud import base


@base.long_form_only
class EventletTest(base.CloudTest):
    lab_name = 'eventlet'

    def test_respawned_workers_see_a_new_aggregate(self):
        self.assert_holds(aggregates.respawned_workers)

    def test_simultaneous_duplicates_claim_once(self):
        self.assert_holds(duplicates.at_once)

    def test_fifty_servers_outlive_a_killed_scheduler(self):
        self.assert_holds(builds.killed_scheduler, trials=1)

    def test_the_probes_hold(self):
        self.assert_probes_hold()
