"""One lab at a time, shared by consecutive tests that want the same one."""

import atexit
import contextlib
import dataclasses
import logging
import os
import random
import re
import unittest

import lab
from lab import services
from lab import site
from lab.trials import stage
from nova_saferaces.probes import catalog
from tests.cloud import programs

LONG = os.environ.get('CLOUD_TESTS') == 'long'
TRIALS = 5 if LONG else 1
# A virtual environment that holds another release of Nova.
NOVA_ENV = os.environ.get('NOVA_ENV', '')
ROOT = site.CHECKOUT / '.lab-tests'

long_form_only = unittest.skipUnless(LONG, 'runs with CLOUD_TESTS=long')

# So that a killed scheduler is noticed, and its lease freed, in seconds.
_SETTINGS = {
    'DEFAULT': {'rpc_response_timeout': 25},
    'saferaces': {'lease_term': 15},
}
SPECS = {
    'single': lab.Spec(settings=_SETTINGS),
    'two-tier': lab.Spec(
        layout='two-tier', api_server='uwsgi', settings=_SETTINGS
    ),
    'ha': lab.Spec(ha=True, settings=_SETTINGS),
    'eventlet': lab.Spec(concurrency='eventlet', settings=_SETTINGS),
    'another-nova': lab.Spec(
        concurrency='eventlet', settings=_SETTINGS, nova_env=NOVA_ENV
    ),
}
_FERNET_TOKEN = re.compile(r'gAAAAA[\w-]{50}')

# It warns about its own defaults at each connection.
logging.getLogger('oslo.messaging').setLevel(logging.ERROR)

_running = {}
_exit_stack = contextlib.ExitStack()


def shared_lab(name, protected):
    if name not in _running:
        stop_shared_lab()
        spec = dataclasses.replace(SPECS[name], protected=protected)
        new = lab.Lab.create(ROOT / name, spec)
        _running[name] = _exit_stack.enter_context(new)
    return _running[name]


@atexit.register
def stop_shared_lab():
    """For a test that is about to start a whole lab of its own."""
    _running.clear()
    _exit_stack.close()


def fault_seed():
    seed = int(os.environ.get('FAULT_SEED', random.randrange(10**6)))
    print(f'FAULT_SEED={seed}')
    return seed


class CloudTest(unittest.TestCase):
    """Starts with every service up, whatever an earlier test did to them."""

    lab_name = 'single'
    protected = True

    def setUp(self):
        self.lab = shared_lab(self.lab_name, self.protected)
        self.control = self.lab.names(*services.CONTROL_KINDS)
        if any(
            self.lab.is_protected(n) != self.protected for n in self.control
        ):
            self.lab.kill(*self.control)
            self.lab.set_protected(*self.control, protected=self.protected)
        self.lab.start(*self.lab.services)
        self._log_starts = {}
        self.forget_logs()
        self.addCleanup(self._assert_no_secret_was_logged)

    def override(self, settings, *names):
        """Kill services and change their settings, for this test only."""
        self.lab.kill(*names)
        self.addCleanup(self.lab.kill, *names)
        for name in names:
            self.lab.override(name, settings)
            self.addCleanup(self.lab.override, name, {})

    def forget_logs(self):
        for name in self.lab.services:
            self._log_starts[name] = self.lab.log_path(name).stat().st_size

    def log(self, name):
        """What a service has logged during this test."""
        with self.lab.log_path(name).open(errors='replace') as file:
            file.seek(self._log_starts[name])
            return file.read()

    def play(self, scenario, **arguments):
        with stage.Stage(self.lab) as new_stage:
            return scenario(new_stage, **arguments)

    def assert_holds(self, scenario, trials=TRIALS, **arguments):
        for _ in range(trials):
            right, text = self.play(scenario, **arguments)
            self.assertTrue(right, text)

    def assert_probes_hold(self, names=catalog.DEFAULT, trials=1):
        status, results = programs.probe(self.lab, names, trials)
        self.assertEqual(set(names), set(results))
        self.assertEqual(
            [], [r for r in results.values() if r['verdict'] != 'held']
        )
        self.assertEqual(0, status)

    def assert_says_it_is_protected(self):
        for name in self.control:
            kind = self.lab.services[name].kind
            log = self.lab.log_path(name).read_text()
            self.assertIn(f'protects this {kind}', log, name)

    def assert_builds(self, count=2):
        with stage.Stage(self.lab) as new_stage:
            servers = new_stage.built(new_stage.boot(count), count)
        self.assertEqual(['ACTIVE'] * count, [s['status'] for s in servers])

    def _assert_no_secret_was_logged(self):
        for name in self.lab.services:
            text = self.lab.log_path(name).read_text(errors='replace')
            # Not assertNotIn, whose message would show the secret.
            leaked = self.lab.site.password in text or _FERNET_TOKEN.search(
                text
            )
            self.assertFalse(bool(leaked), f'{name} logged a secret')
