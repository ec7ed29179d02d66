"""Code that a site has edited or monkey-patched is noticed, and named."""

import functools
import importlib.util
import json
import os
import pathlib
import subprocess
import sys
from unittest import mock

import fixtures
from nova import weights as base_weights
from nova.conductor import manager as conductor_manager
from nova.scheduler import filters
from nova.scheduler import manager as scheduler_manager
from nova.scheduler import weights
from nova.scheduler.filters import compute_filter
from nova.scheduler.filters import utils as filter_utils
from nova.scheduler.weights import ram
from nova.servicegroup.drivers import db as db_driver
import testtools

from nova_saferaces.compat import checks
from nova_saferaces.compat import fingerprints
from nova_saferaces.compat import table
from tests.functional import base
from tests.functional import commands
from tests.functional import test_loading

UNKNOWN = 'not as in any supported release'


def disguised(stock):
    @functools.wraps(stock)
    def wrapper(*args, **kwargs):
        return stock(*args, **kwargs)

    return wrapper


def unknown(*actions):
    rows = [row for row in table.ROWS if row.action in actions]
    return {
        result.row.dotted
        for result in checks.compare(rows)
        if result.state != checks.KNOWN
    }


class Plugins(testtools.TestCase):
    def test_all_of_novas_own_are_known(self):
        classes = [*filters.all_filters(), *weights.all_weighers()]
        self.assertEqual(
            [], [c for c in classes if not fingerprints.is_known_plugin(c)]
        )

    def test_a_sites_class_is_not_even_under_novas_name(self):
        stock = compute_filter.ComputeFilter
        for module in (__name__, stock.__module__):
            cls = type('ComputeFilter', (stock,), {'__module__': module})
            self.assertFalse(fingerprints.is_known_plugin(cls))
            with mock.patch.object(compute_filter, 'ComputeFilter', cls):
                self.assertFalse(fingerprints.is_known_plugin(cls))

    def test_a_monkey_patch_is_noticed_however_it_is_disguised(self):
        a_filter, a_weigher = compute_filter.ComputeFilter, ram.RAMWeigher
        for cls, owner, name in (
            (a_filter, a_filter, 'host_passes'),
            (a_filter, a_filter, 'filter_all'),  # Inherited.
            (a_filter, filters.BaseHostFilter, '_filter_one'),
            (a_filter, filter_utils, 'aggregate_metadata_get_by_host'),
            (a_filter, db_driver.DbDriver, 'is_up'),
            (a_weigher, a_weigher, '_weigh_object'),
            (a_weigher, weights.BaseHostWeigher, 'weigh_objects'),
            (a_weigher, base_weights, 'normalize'),
        ):
            stock = getattr(owner, name)
            for patch in (lambda *_: 1, disguised(stock), mock.Mock(stock)):
                with mock.patch.object(owner, name, patch):
                    self.assertFalse(fingerprints.is_known_plugin(cls), name)
            self.assertTrue(fingerprints.is_known_plugin(cls), name)

    def test_a_patched_filter_leaves_the_others_known(self):
        with mock.patch.object(compute_filter.ComputeFilter, 'host_passes'):
            self.assertEqual(
                {'nova.scheduler.filters.compute_filter.ComputeFilter'},
                unknown(table.PURE),
            )


class OtherBodies(testtools.TestCase):
    def test_tracing_is_no_change_but_another_function_is(self):
        owner = scheduler_manager.SchedulerManager
        for name in ('_schedule', 'select_destinations'):
            stock = getattr(owner, name)
            with mock.patch.object(owner, name, disguised(stock)):
                self.assertEqual(set(), unknown('bypass') | self.overrides())
            with mock.patch.object(owner, name, lambda *args, **kwargs: 0):
                self.assertEqual(
                    {f'nova.scheduler.manager.SchedulerManager.{name}'},
                    unknown('bypass') | self.overrides(),
                )

    def overrides(self):
        return {name for name in unknown('override') if '.manager.S' in name}

    def test_a_nova_without_its_source_is_unknown(self):
        fingerprints._installed.cache_clear()
        self.addCleanup(fingerprints._installed.cache_clear)
        with mock.patch.object(ram, '__file__', '/nonexistent/ram.py'):
            self.assertFalse(fingerprints.is_known_plugin(ram.RAMWeigher))


class Services(test_loading.LoadingTestCase):
    HOSTS = 1

    def test_an_unknown_body_is_a_warning_and_the_service_starts(self):
        # Nova's placement fixture replaces these, and nothing else differs.
        self.assertEqual(
            {'delete', 'get', 'post', 'put'},
            {name.rpartition('.')[2] for name in unknown(*table.ACTIONS)},
        )
        before = commands.run('status', '--preflight')
        owner = conductor_manager.ComputeTaskManager
        self.useFixture(
            fixtures.MockPatchObject(
                owner, '_bury_in_cell0', lambda *args, **kwargs: None
            )
        )

        self.start_service('conductor', 'another')
        after = commands.run('status', '--preflight')

        line = self.logged(UNKNOWN)[-1]
        self.assertIn('WARNING', line)
        (row,) = [row for row in after.rows if row['Name'] == 'patches']
        self.assertEqual((before.code, 'warning'), (after.code, row['State']))
        for text in (line, row['Detail']):
            self.assertIn('ComputeTaskManager._bury_in_cell0', text)
        self.assertEqual('ACTIVE', self.boot()['status'])


class PatchedFilter(test_loading.LoadingTestCase):
    def configure(self):
        def host_passes(stock, each, host, spec):
            return host.host == 'host2' and stock(each, host, spec)

        self.wrap(compute_filter.ComputeFilter, 'host_passes', host_passes)

    def test_it_is_named_and_asked_about_every_host(self):
        (line,) = self.logged('filters and weighers run on every host')
        self.assertIn(': ComputeFilter;', line)
        for _ in range(2):
            self.assertEqual('host2', self.boot()[base.HOST])


class Command(testtools.TestCase):
    """In a new process, with no database."""

    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)

    def edit(self, file, old, new):
        """Change one file in a copy of Nova that is otherwise links."""
        real = pathlib.Path(importlib.util.find_spec('nova').origin).parent
        copy = self.root / 'nova'
        for part in file.split('/'):
            if copy.is_symlink():
                copy.unlink()
            if not copy.exists():
                copy.mkdir()
                for each in real.iterdir():
                    (copy / each.name).symlink_to(each)
            real, copy = real / part, copy / part
        # Or Python would write the edited code into the real Nova's cache.
        (copy.parent / '__pycache__').unlink(missing_ok=True)
        copy.unlink()
        self.assertIn(old, real.read_text())
        copy.write_text(real.read_text().replace(old, new))

    def patches(self, *arguments):
        """The exit code, and each row that is not known."""
        program = pathlib.Path(sys.executable).with_name('nova-saferaces')
        path = f'{self.root}:{os.environ.get("PYTHONPATH", "")}'.rstrip(':')
        done = subprocess.run(
            [program, 'patches', '-f', 'json', *arguments],
            env={**os.environ, 'PYTHONPATH': path, 'HOME': str(self.root)},
            capture_output=True,
            timeout=300,
        )
        self.assertEqual(b'', done.stderr)
        return done.returncode, {
            row['Name'].rpartition('.')[2]: row['State']
            for row in json.loads(done.stdout)
            if row['State'] != 'known'
        }

    def test_a_released_nova_is_known_throughout(self):
        self.assertEqual((0, {}), self.patches())

    def test_it_names_edited_code_and_what_is_off(self):
        self.edit('scheduler/weights/ram.py', '.free_ram_mb', '.vcpus_used')
        self.edit('scheduler/weights/cpu.py', '# Copyright', '# Ours.\n\n#')
        self.edit('scheduler/manager.py', 'claimed_hosts', 'taken_hosts')
        settings = self.root / 'nova.conf'
        settings.write_text('[saferaces]\nensure_retry = false\n')

        code, rows = self.patches(f'--config-file={settings}')

        self.assertEqual(0, code)
        self.assertEqual(
            {
                'RAMWeigher': 'unknown body',
                '_schedule': 'unknown body',
                'build_and_run_instance': 'off',
            },
            rows,
        )

    def test_a_name_that_is_gone_exits_1(self):
        self.edit('scheduler/utils.py', 'self._limit =', 'self._most =')
        self.assertEqual((1, {'_limit': 'differs'}), self.patches())
