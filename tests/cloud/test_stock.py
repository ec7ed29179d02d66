"""The same checks must go wrong on stock Nova, or they prove nothing."""

from lab.trials import aggregates
from lab.trials import builds
from lab.trials import duplicates
from tests.cloud import base
from tests.cloud import programs


class StockTest(base.CloudTest):
    protected = False

    def assert_goes_wrong(self, scenario, symptom, tries=1):
        for _ in range(tries):
            right, text = self.play(scenario)
            if not right:
                break
        self.assertFalse(right, text)
        self.assertRegex(text, symptom)

    def assert_probe_sees_a_race(self, name, symptom, trials):
        # These races are likely, not certain.
        for _ in range(5):
            status, results = programs.probe(self.lab, [name], trials)
            if status != 0:
                break
        self.assertEqual('race', results[name]['verdict'], results)
        self.assertRegex(results[name]['detail'], symptom)
        self.assertEqual(1, status)

    def test_a_probe_sees_a_host_in_two_zones(self):
        self.assert_probe_sees_a_race('two-zones', 'in 2 of 2 zones', trials=3)

    @base.long_form_only
    def test_probes_see_aggregate_group_and_quota_races(self):
        symptoms = {
            'remove-hosts': r'; [1-9]\d* of \d+ servers still went',
            'anti-affinity': 'on one: [2-9]|rescheduled: [1-9]|alternates',
            # Fewer than the ten that are beyond the quota.
            'quota': r'^(?!.*\b\d\d refused)',
        }
        for name, symptom in symptoms.items():
            self.assert_probe_sees_a_race(name, symptom, trials=2)

    def test_a_change_whose_fanout_is_lost_is_not_seen(self):
        self.assert_goes_wrong(aggregates.lost_fanout, '4 saw compute-01')

    @base.long_form_only
    def test_respawned_workers_miss_a_new_aggregate(self):
        self.assert_goes_wrong(aggregates.respawned_workers, '4 saw no host')

    def test_a_repeated_request_claims_twice(self):
        self.assert_goes_wrong(duplicates.in_turn, '2 claimed for 1')

    @base.long_form_only
    def test_simultaneous_duplicates_collide(self):
        self.assert_goes_wrong(duplicates.at_once, 'claimed for 1', tries=20)

    @base.long_form_only
    def test_a_failing_host_costs_a_server(self):
        self.assert_goes_wrong(builds.failing_host, '9 ACTIVE, 1 ERROR')

    @base.long_form_only
    def test_failing_first_spawns_cost_every_server(self):
        self.assert_goes_wrong(builds.failing_first_spawns, '10 ERROR')

    @base.long_form_only
    def test_a_killed_scheduler_costs_every_server(self):
        self.assert_goes_wrong(builds.killed_scheduler, '50 ERROR')
