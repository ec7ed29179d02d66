from lab.trials import builds
from tests.cloud import base


class BuildsTest(base.CloudTest):
    def test_ten_servers_get_past_a_failing_host(self):
        self.assert_holds(builds.failing_host)

    @base.long_form_only
    def test_ten_servers_get_past_their_failing_first_spawns(self):
        self.assert_holds(builds.failing_first_spawns)

    def test_fifty_servers_outlive_a_killed_scheduler(self):
        self.assert_holds(builds.killed_scheduler)

    @base.long_form_only
    def test_80_requests_fill_ten_hosts_with_few_conflicts(self):
        self.assert_holds(builds.exact_fill, trials=1)
