"""A service starts protected, or stops with one message."""

from importlib import metadata
import importlib.util
import os
import pathlib
import subprocess
import sys

import fixtures
from nova.api.openstack.compute import routes
from nova.compute import api as compute_api
from nova.conductor import manager as conductor_manager
from nova.conductor.tasks import migrate
from nova.scheduler import manager as scheduler_manager
from oslo_db import exception as db_exc
from stevedore import extension
import testtools

from nova_saferaces import conf
from nova_saferaces.compat import patches
from nova_saferaces.compat import releases
from nova_saferaces.db import schema
from nova_saferaces.scheduler import driver
from nova_saferaces.scheduler import host_manager
from tests.functional import base

# Last: up to Nova 31 it relies on others to have imported webob.dec.
from nova import service  # isort: skip


class SiteDriver(driver.Driver):
    served = 0

    def select_destinations(self, *args, **kwargs):
        self.served += 1
        return super().select_destinations(*args, **kwargs)


class SiteHostManager(host_manager.HostManager):
    def get_host_states_by_uuids(self, *args):
        states = super().get_host_states_by_uuids(*args)
        return (state for state in states if state.host == 'host2')


class LoadingTestCase(base.Cloud):
    def install_site_package(self):
        root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        info = root / 'site_plugins-1.dist-info'
        info.mkdir()
        (info / 'METADATA').write_text('Name: site-plugins\nVersion: 1\n')
        (info / 'entry_points.txt').write_text(
            f'[nova.scheduler.driver]\n'
            f'site = {__name__}:SiteDriver\n'
            f'broken = no_such_module:Driver\n'
            f'stranger = builtins:dict\n'
            f'[nova.scheduler.host_manager]\n'
            f'site = {__name__}:SiteHostManager\n'
        )
        self.useFixture(
            fixtures.MonkeyPatch('sys.path', [*sys.path, str(root)])
        )
        self.useFixture(
            fixtures.EnvironmentVariable('XDG_CACHE_HOME', str(root))
        )
        # stevedore remembers what it has found.
        for name, value in (
            ('stevedore._cache.get_group_all', _entry_points),
            (f'{extension.__name__}.ExtensionManager.ENTRY_POINT_CACHE', {}),
        ):
            self.useFixture(fixtures.MonkeyPatch(name, value))

    def refusal(self, binary):
        def start():
            if binary == 'nova-api':
                patches.protected.discard('api')
                routes.APIRouterV21()
            else:
                service.Service.create(binary=binary)

        message = str(self.assertRaises(SystemExit, start))
        self.assertTrue(message.startswith('nova-saferaces: refusing to'))
        self.assertNotIn('\n', message)
        return message

    def logged(self, text):
        lines = self.stdlog.logger.output.splitlines()
        return [line for line in lines if text in line]


def _entry_points(group, path=None):
    return [
        entry_point
        for distribution in metadata.distributions()
        for entry_point in distribution.entry_points
        if entry_point.group == group
    ]


class SitePlugins(LoadingTestCase):
    def configure(self):
        self.install_site_package()
        self.options(scheduler_driver='site', host_manager='site')

    def test_a_sites_own_subclasses_are_used(self):
        self.assertEqual('host2', self.boot()[base.HOST])
        self.assertEqual(1, self.schedulers[0].manager._driver.served)

    def test_one_that_cannot_be_used_stops_the_scheduler(self):
        for name, cause in (
            ('nonesuch', 'is not in nova.scheduler.driver (installed: broken'),
            ('broken', 'cannot be imported: ModuleNotFoundError'),
            ('stranger', 'is not a subclass of'),
        ):
            self.options(scheduler_driver=name)
            self.assertIn(f'{name!r} {cause}', self.refusal('nova-scheduler'))


class Starting(LoadingTestCase):
    HOSTS = 1
    BINARIES = ('nova-api', 'nova-conductor', 'nova-scheduler')

    def configure(self):
        self.options(admit_quota=False, private_snapshots=False)

    def test_each_service_says_once_what_is_active(self):
        (api,), (conductor,), (scheduler,) = (
            self.logged(f'protects this {kind}.')
            for kind in ('api', 'conductor', 'scheduler')
        )
        self.assertIn('On: serialize_aggregates. Off: admit_quota.', api)
        self.assertIn('Off: none.', conductor)
        # The second builds on the first.
        self.assertIn('Off: private_snapshots, cache_hosts.', scheduler)

    def test_a_periodic_tick_during_shutdown_still_gives_an_interval(self):
        for each in (self.conductor, *self.schedulers):
            if hasattr(each.manager, '_shutdown_in_progress'):
                each.manager.set_shutdown_in_progress()
            self.assertGreaterEqual(each.periodic_tasks(), 0)

    def test_with_every_switch_off_a_server_is_still_built(self):
        switches = [s.name for of in conf.SWITCHES.values() for s in of]
        self.options(**dict.fromkeys(switches, False))
        self.assertEqual('ACTIVE', self.boot()['status'])
        self.assert_ledger_matches_servers()

    def test_settings_that_contradict_each_other_stop_every_service(self):
        self.options(lease_term=60, lease_max_hold=30)
        for binary in self.BINARIES:
            self.assertIn('less than lease_term', self.refusal(binary))

    def test_tables_that_cannot_be_made_stop_every_service(self):
        schema._ready.clear()
        with fixtures.MockPatchObject(
            schema, 'version', side_effect=db_exc.DBError('denied')
        ):
            for binary in self.BINARIES:
                self.assertIn('nova-saferaces db sync', self.refusal(binary))

    def test_a_nova_that_differs_stops_the_service_that_relies_on_it(self):
        for binary, owner, name in (
            ('nova-api', compute_api.API, '_provision_instances'),
            (
                'nova-conductor',
                conductor_manager.ComputeTaskManager,
                '_bury_in_cell0',
            ),
            (
                'nova-scheduler',
                scheduler_manager.SchedulerManager,
                '_get_sorted_hosts',
            ),
        ):
            with fixtures.MockPatchObject(owner, name, lambda self, new: 0):
                message = self.refusal(binary)
            self.assertIn(f'{name} takes (self, new)', message)

        self.useFixture(
            fixtures.MonkeyPatch(
                'nova.weights.normalize', fixtures.MonkeyPatch.delete
            )
        )
        self.assertIn('normalize is missing', self.refusal('nova-scheduler'))

    def test_so_does_one_that_renames_an_attribute_that_we_replace(self):
        def init(task):
            task.host_list = task.request_spec = task.report_client = None

        with fixtures.MockPatchObject(migrate.MigrationTask, '__init__', init):
            message = self.refusal('nova-conductor')
        self.assertIn('MigrationTask.reportclient is missing', message)

    def test_a_nova_that_is_too_old_stops_every_service(self):
        with fixtures.MockPatchObject(releases, 'OLDEST_SUPPORTED', 99):
            for binary in self.BINARIES:
                self.assertIn('older than Nova 99', self.refusal(binary))

    def test_a_newer_nova_that_still_matches_starts_with_a_warning(self):
        self.assertEqual([], self.logged('is tested up to Nova'))
        self.useFixture(
            fixtures.MockPatchObject(releases, 'NEWEST_TESTED', 27)
        )

        self.start_scheduler('newer')

        (line,) = self.logged('is tested up to Nova 27')
        self.assertIn('WARNING', line)


class StartingTheApi(testtools.TestCase):
    """In a new process, where the order of Nova's imports is the real one."""

    def assert_loads_under(self, module):
        program = (
            f'import {module}; from nova import config, objects; '
            f'config.parse_args(["api"], [], configure_db=False, '
            f'init_rpc=False); objects.register_all(); '
            f'from nova.api.openstack.compute import routes; '
            f'routes.APIRouterV21()'
        )
        done = subprocess.run(
            [sys.executable, '-c', program],
            env={
                **os.environ,
                'OS_DEFAULT__CONFIG_SOURCE': 'saferaces',
                'OS_DEFAULT__MY_IP': '127.0.0.1',
                'OS_SAFERACES__DRIVER': 'saferaces',
                'OS_SAFERACES__LEASE_TERM': 'soon',
            },
            capture_output=True,
            text=True,
            timeout=300,
        )
        self.assertIn('refusing to start: bad value', done.stderr)

    def test_under_a_wsgi_server(self):
        self.assert_loads_under('nova.api.openstack.wsgi_app')

    def test_as_a_program(self):
        if not importlib.util.find_spec('nova.cmd.api'):
            self.skipTest('Nova 32 removed it')
        self.assert_loads_under('nova.cmd.api')
