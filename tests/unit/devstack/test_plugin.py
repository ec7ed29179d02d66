"""Every phase of the DevStack plugin.

Set DEVSTACK_DIR to a DevStack checkout to use its functions.
"""

import ddt
from oslo_config import cfg
import testtools

from tests.unit.devstack import fixture

SOURCES = ('DEFAULT', cfg.ListOpt('config_source'))
DRIVER = ('saferaces', cfg.StrOpt('driver'))
FILTERS = ('filter_scheduler', cfg.ListOpt('enabled_filters'))
QUOTA_DRIVER = ('quota', cfg.StrOpt('driver'))

POST_CONFIG = 'run_phase stack post-config'
TEST_CONFIG = 'run_phase stack test-config'


class PhaseTestCase(testtools.TestCase):
    def devstack(self, nova_conf=None, **settings):
        stack = self.useFixture(fixture.DevStack(**settings))
        if nova_conf is not None:
            (stack.etc / 'nova.conf').write_bytes(nova_conf.encode())
        return stack

    def files(self, stack):
        return {path.name: path.read_bytes() for path in stack.etc.iterdir()}


@ddt.ddt
class InstallTest(PhaseTestCase):
    @ddt.data(('False', 'venv'), ('True', 'nova.venv'))
    @ddt.unpack
    def test_goes_into_the_environment_that_holds_nova(self, use_venv, venv):
        stack = self.devstack(USE_VENV=use_venv)
        stack.check('run_phase stack pre-install', 'run_phase stack install')
        [call] = stack.calls(f'{venv}/bin/pip')
        self.assertEqual('install', call[0])
        self.assertEqual(['-e', str(fixture.REPOSITORY)], call[-2:])

    def test_a_compute_node_is_left_alone(self):
        stack = self.devstack('[DEFAULT]\n', ENABLED_SERVICES='n-cpu,mysql')
        stack.check('run_phase stack install', POST_CONFIG, TEST_CONFIG)
        self.assertEqual([], stack.calls('venv/bin/pip'))
        self.assertEqual([], stack.calls('bin/nova-saferaces'))
        self.assertEqual({'nova.conf': b'[DEFAULT]\n'}, self.files(stack))


@ddt.ddt
class ConfigureTest(PhaseTestCase):
    def test_the_sample_protects_nova_conf_and_every_cell(self):
        stack = self.devstack(NOVA_NUM_CELLS=2)
        stack.configure()
        for name in 'nova.conf', 'nova_cell1.conf', 'nova_cell2.conf':
            self.assertEqual(['saferaces'], stack.option(name, *SOURCES))
            self.assertEqual('saferaces', stack.option(name, *DRIVER))
        self.assertIn(
            'AggregateInstanceExtraSpecsFilter',
            stack.option('nova.conf', *FILTERS),
        )
        self.assertEqual(
            'nova.quota.DbQuotaDriver',
            stack.option('nova.conf', *QUOTA_DRIVER),
        )

    @ddt.data(
        ('config_source =\n', ['saferaces']),
        ('#config_source = vault\n', ['saferaces']),
        ('config_source = vault\n', ['vault', 'saferaces']),
        ('config_source=vault\r\n', ['vault', 'saferaces']),
        ('config_source = vault,\n', ['vault', 'saferaces']),
        ('config_source =  a ,\tb  \n', ['a', 'b', 'saferaces']),
        ('config_source = "a,b"\n', ['a', 'b', 'saferaces']),
        ('config_source = saferaces2\n', ['saferaces2', 'saferaces']),
        ('config_source = saferaces , vault\n', ['saferaces', 'vault']),
        ('config_source = vault,saferaces\r\n', ['vault', 'saferaces']),
    )
    @ddt.unpack
    def test_adds_to_config_source(self, line, expected):
        stack = self.devstack('[DEFAULT]\n' + line)
        stack.check(POST_CONFIG)
        self.assertEqual(expected, stack.option('nova.conf', *SOURCES))

    def test_a_second_run_changes_nothing(self):
        stack = self.devstack('[DEFAULT]\nconfig_source = vault\n')
        stack.check(POST_CONFIG)
        first = self.files(stack)
        stack.check(POST_CONFIG)
        self.assertEqual(first, self.files(stack))

    def test_makes_no_file_for_a_conductor_that_runs_elsewhere(self):
        stack = self.devstack('[DEFAULT]\n', ENABLED_SERVICES='n-sch,mysql')
        stack.check(POST_CONFIG)
        self.assertEqual(['nova.conf'], list(self.files(stack)))
        self.assertEqual('saferaces', stack.option('nova.conf', *DRIVER))

    def test_nova_can_be_left_stock(self):
        stack = self.devstack(SAFERACES_PROTECT='false')
        stack.configure()
        self.assertIsNone(stack.option('nova.conf', *SOURCES))
        self.assertIsNone(stack.option('nova_cell1.conf', *DRIVER))

    def test_stops_if_something_later_replaces_the_list(self):
        stack = self.devstack('[DEFAULT]\n')
        result = stack.run(
            POST_CONFIG,
            'iniset $NOVA_CONF DEFAULT config_source vault',
            'run_phase stack extra',
        )
        self.assertNotEqual(0, result.returncode)
        self.assertIn('no longer lists saferaces', result.stdout)


@ddt.ddt
class ProbeTest(PhaseTestCase):
    def test_maps_the_hosts_and_probes_them(self):
        stack = self.devstack(SAFERACES_PROBE_ARGS='--format  json')
        stack.check(TEST_CONFIG)
        [mapping] = stack.calls('bin/nova-manage')
        self.assertEqual(['cell_v2', 'discover_hosts'], mapping[-2:])
        self.assertEqual(
            ['probe --os-cloud devstack-admin --yes --format json'.split()],
            stack.calls('bin/nova-saferaces'),
        )

    def test_is_off_unless_asked_for(self):
        stack = self.devstack(SAFERACES_RUN_PROBES='')
        stack.check(TEST_CONFIG)
        self.assertEqual([], stack.calls('bin/nova-saferaces'))

    @ddt.data(
        (1, True, True, 'saw a race although'),
        (1, False, False, 'saw a race in stock'),
        (2, True, False, 'could not tell'),
        (127, False, True, 'exited with status 127'),
    )
    @ddt.unpack
    def test_outcomes(self, status, protect, stops, message):
        stack = self.devstack(SAFERACES_PROTECT=protect)
        stack.record('bin/nova-saferaces', status)
        result = stack.run(TEST_CONFIG)
        self.assertEqual(stops, bool(result.returncode), result.stdout)
        self.assertIn(message, result.stdout)


@ddt.ddt
class TearDownTest(PhaseTestCase):
    def test_unstack_keeps_the_settings_and_the_package(self):
        stack = self.devstack('[DEFAULT]\n')
        stack.check(POST_CONFIG, 'run_phase unstack')
        self.assertEqual(['saferaces'], stack.option('nova.conf', *SOURCES))
        self.assertEqual([], stack.calls('venv/bin/pip'))

    @ddt.data(('', None), ('config_source = a,b\n', ['a', 'b']))
    @ddt.unpack
    def test_clean_takes_out_only_what_is_ours(self, line, expected):
        stack = self.devstack('[DEFAULT]\n' + line)
        stack.check(POST_CONFIG, 'run_phase clean')
        self.assertEqual(expected, stack.option('nova.conf', *SOURCES))
        self.assertIsNone(stack.option('nova.conf', *DRIVER))
        self.assertEqual(
            [['uninstall', '-y', 'nova-saferaces']],
            stack.calls('venv/bin/pip'),
        )

    def test_clean_works_before_anything_was_configured(self):
        stack = self.devstack()
        stack.check('run_phase clean')
        self.assertEqual({}, self.files(stack))
