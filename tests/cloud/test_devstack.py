"""Boot the lab from the files that DevStack and the plugin write."""

import unittest

import psutil

import lab
from lab import ini
from lab import services
from lab.trials import aggregates
from lab.trials import builds
from lab.trials import stage
from tests.cloud import base
from tests.unit.devstack import fixture

FILES = ('nova.conf', 'nova_cell1.conf', 'nova_cell2.conf')


@unittest.skipUnless(fixture.CHECKOUT, 'needs DEVSTACK_DIR')
class DevStackSettingsTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        base.stop_shared_lab()
        with fixture.DevStack(NOVA_NUM_CELLS=2) as devstack:
            devstack.configure()
            # The lab would put its own filters over the sample's.
            filters = ini.read(
                devstack.etc / 'nova.conf',
                'filter_scheduler',
                'enabled_filters',
            )
            spec = lab.Spec(
                layout='two-tier',
                api_server='uwsgi',
                config_files=[str(devstack.etc / name) for name in FILES],
                settings={'filter_scheduler': {'enabled_filters': filters}},
            )
            cls.lab = lab.Lab.create(base.ROOT / 'devstack', spec)
        cls.lab.__enter__()
        cls.addClassCleanup(cls.lab.__exit__)

    def assert_holds(self, scenario):
        with stage.Stage(self.lab) as new_stage:
            self.assertTrue(*scenario(new_stage))

    def test_every_control_service_says_that_it_is_protected(self):
        api = psutil.Process(self.lab.pids('api')[0])
        self.assertEqual('uwsgi', api.name())
        for name in self.lab.names(*services.CONTROL_KINDS):
            kind = self.lab.services[name].kind
            log = self.lab.log_path(name).read_text()
            self.assertIn(f'protects this {kind}', log, name)

    def test_a_change_whose_fanout_is_lost_is_seen(self):
        self.assert_holds(aggregates.lost_fanout)

    def test_failed_builds_are_rescheduled_in_their_cells(self):
        self.assert_holds(builds.failing_first_spawns)
