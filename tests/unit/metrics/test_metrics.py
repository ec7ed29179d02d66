"""Metrics across real processes that share a port."""

import contextlib
import http.client
import importlib.util
import os
import pathlib
import signal
import socket
import subprocess
import sys
import time

import fixtures
from prometheus_client import parser
import testtools

SERVICE = pathlib.Path(__file__).with_name('service.py')
ODD_KIND = 'a "kind"\\'


class MetricsTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.state_path = self.useFixture(fixtures.TempDir()).path
        with socket.create_server(('127.0.0.1', 0)) as free:
            self.port = free.getsockname()[1]

    def start(self, name, concurrency, workers):
        service = subprocess.Popen(
            [sys.executable, SERVICE, concurrency, name]
            + [str(self.port), self.state_path],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.addCleanup(self.kill, service)
        service.stdin.write(f'{ODD_KIND}\n' * workers)
        service.stdin.flush()
        return service

    def kill(self, service):
        if service.returncode is None:
            os.killpg(service.pid, signal.SIGKILL)
            service.communicate()

    def scrape(self):
        client = http.client.HTTPConnection('127.0.0.1', self.port, timeout=60)
        with contextlib.closing(client):
            client.request('GET', '/metrics')
            text = client.getresponse().read().decode()
        return {
            (
                sample.name[len('saferaces_') :],
                *sorted(sample.labels.values()),
            ): sample.value
            for family in parser.text_string_to_metric_families(text)
            for sample in family.samples
        }

    def conflicts_become(self, **expected):
        give_up = time.monotonic() + 120
        seen = None
        while seen != expected and time.monotonic() < give_up:
            time.sleep(0.3)
            with contextlib.suppress(OSError):
                now = self.scrape()
                seen = {n: now.get(('conflicts_total', n)) for n in expected}
        self.assertEqual(expected, seen)

    def check_totals(self, concurrency):
        first = self.start('api', concurrency, workers=3)
        self.conflicts_become(api=103)
        self.start('scheduler', concurrency, workers=2)
        self.conflicts_become(api=103, scheduler=102)

        # The survivor takes the port over, and nothing is forgotten.
        self.kill(first)
        self.conflicts_become(api=103, scheduler=102)
        self.start('api', concurrency, workers=1)
        self.conflicts_become(api=204, scheduler=102)

        samples = self.scrape()
        waits = 'lease_wait_seconds'
        self.assertEqual(4, samples['phase_seconds_count', 'api', 'total'])
        self.assertEqual(0, samples[f'{waits}_bucket', '0.25', 'api', 'group'])
        self.assertEqual(4, samples[f'{waits}_bucket', '0.5', 'api', 'group'])
        self.assertAlmostEqual(1.2, samples[f'{waits}_sum', 'api', 'group'])
        self.assertEqual(0, samples['duplicates_absorbed_total', 'api'])
        self.assertEqual(2, samples['audit_findings', ODD_KIND])

    def test_totals_under_threads(self):
        self.check_totals('threads')

    @testtools.skipUnless(importlib.util.find_spec('eventlet'), 'no eventlet')
    def test_totals_under_eventlet(self):
        self.check_totals('eventlet')

    def test_a_port_in_use_is_logged_and_taken_once_free(self):
        with socket.create_server(('127.0.0.1', self.port)):
            service = self.start('api', 'threads', workers=0)
            warning = service.stderr.readline()
        self.assertIn(f'Cannot serve metrics on port {self.port}', warning)
        self.conflicts_become(api=100)
