"""Two cells whose conductors have no API database, and the API in uWSGI."""

import psutil

from lab import ini
from lab.trials import aggregates
from lab.trials import builds
from lab.trials import stage
from tests.cloud import base


class TwoTierTest(base.CloudTest):
    lab_name = 'two-tier'

    def test_every_control_service_says_that_it_is_protected(self):
        api = psutil.Process(self.lab.pids('api')[0])
        self.assertEqual('uwsgi', api.name())
        self.assert_says_it_is_protected()

    def test_cell_conductors_reschedule_without_the_api_database(self):
        for name in ('conductor-cell1', 'conductor-cell2'):
            for path in self.lab.config_files(name):
                self.assertIsNone(ini.read(path, 'api_database', 'connection'))

        self.assert_holds(builds.failing_first_spawns)

        for name in ('conductor-cell1', 'conductor-cell2'):
            self.assertNotIn('CantStartEngineError', self.log(name))

    def test_one_request_builds_in_both_cells(self):
        with stage.Stage(self.lab) as new_stage:
            servers = new_stage.built(new_stage.boot(6), 6)

        self.assertEqual({'ACTIVE'}, {server['status'] for server in servers})
        hosts = {server['OS-EXT-SRV-ATTR:host'] for server in servers}
        cells = {self.lab.services[host].cell for host in hosts}
        self.assertEqual({'cell1', 'cell2'}, cells)

    @base.long_form_only
    def test_a_change_whose_fanout_is_lost_is_seen(self):
        self.assert_holds(aggregates.lost_fanout)

    @base.long_form_only
    def test_fifty_servers_outlive_a_killed_scheduler(self):
        self.assert_holds(builds.killed_scheduler, trials=1)

    @base.long_form_only
    def test_the_probes_hold(self):
        self.assert_probes_hold()
