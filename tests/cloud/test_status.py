"""status, explain and metrics, on two cells of real processes."""

import contextlib
import json
import signal
import socket
import unittest

from prometheus_client import parser
import requests

import lab
from lab import ini
from lab import nova_config
from lab import rabbitmq
from lab import services
from lab import waiting
from lab.trials import duplicates
from lab.trials import stage
from tests.cloud import base
from tests.cloud import programs

WRONG = 'not-the-password'


@base.long_form_only
class StatusTest(unittest.TestCase):
    """The tests run in order, and the later ones take services down."""

    @classmethod
    def setUpClass(cls):
        base.stop_shared_lab()
        with socket.create_server(('127.0.0.1', 0)) as free:
            cls.port = free.getsockname()[1]
        settings = {'saferaces': {'metrics_port': cls.port}}
        spec = lab.Spec(layout='two-tier', settings=settings)
        stack = contextlib.ExitStack()
        cls.addClassCleanup(stack.close)
        cls.lab = stack.enter_context(
            lab.Lab.create(base.ROOT / 'status', spec)
        )

    def command(self, *arguments, settings=None):
        """The exit status, the rows, and the lines on standard error."""
        extra = self.lab.site.etc / 'command.conf'
        ini.write(extra, settings or {})
        done = programs.run(
            self.lab,
            'nova-saferaces',
            '--quiet',
            *arguments,
            '--format=json',
            *(
                f'--config-file={path}'
                for path in (*self.lab.config_files('scheduler-1'), extra)
            ),
        )
        for secret in (self.lab.site.password, WRONG):
            self.assertFalse(secret in done.stdout + done.stderr)
        rows = json.loads(done.stdout or '[]')
        return done.returncode, rows, done.stderr.splitlines()

    def assert_one_line(self, cause, *arguments, settings=None):
        code, _, errors = self.command(*arguments, settings=settings)
        self.assertEqual((2, 1), (code, len(errors)), errors)
        self.assertIn(cause, errors[0])

    def metric(self, name, **labels):
        with requests.Session() as session:
            session.trust_env = False
            try:
                url = f'http://127.0.0.1:{self.port}/metrics'
                text = session.get(url, timeout=30).text
            except requests.ConnectionError:
                return None
        return sum(
            sample.value
            for family in parser.text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f'saferaces_{name}'
            and labels.items() <= sample.labels.items()
        )

    def assert_metric(self, expected, name, **labels):
        waiting.until(
            lambda: (self.metric(name, **labels) or 0) >= expected, name, 60
        )
        self.assertEqual(expected, self.metric(name, **labels))

    def wait_for_workers(self, count, cell, queue):
        waiting.until(
            lambda: rabbitmq.consumers(self.lab.site, cell, queue) == count,
            queue,
        )

    def test_1_every_service_is_protected(self):
        code, rows, errors = self.command('status')

        self.assertEqual((0, []), (code, errors), rows)
        control = self.lab.names(*services.CONTROL_KINDS)
        self.assertEqual(dict.fromkeys(control, 'protected'), states(rows))

    def test_2_metrics_and_explain(self):
        with stage.Stage(self.lab) as new_stage:
            new_stage.built(new_stage.boot(1, requests=6), 6)
            self.assert_metric(6, 'phase_seconds_count', phase='total')
            self.assert_metric(
                6, 'lease_wait_seconds_count', service='api', kind='quota'
            )
            self.assertTrue(duplicates.in_turn(new_stage).right)
            self.assert_metric(1, 'duplicates_absorbed_total')

            flavor = new_stage.flavor({'capabilities:vcpus_total': '>= 99'})
            (failed,) = new_stage.built(new_stage.boot(1, flavor), 1)
            code, rows, errors = self.command(
                'explain', failed['id'], '--host=compute-02'
            )
        self.assertEqual((1, []), (code, errors))
        left = {r['Name']: r['Hosts'] for r in rows if r['Kind'] == 'step'}
        self.assertEqual(14, left['ComputeFilter'])
        self.assertEqual(0, left['ComputeCapabilitiesFilter'])
        self.assertIn('ComputeCapabilitiesFilter', rows[-1]['Detail'])

    def test_3_stock_services_among_protected_ones(self):
        before = self.metric('phase_seconds_count', phase='total')
        stock = ['api', 'conductor-cell1', 'scheduler-2']
        self.lab.kill(*stock)
        # As on DevStack, a cell's conductor and another share a host name.
        self.lab.override(
            'conductor-cell1', {'DEFAULT': {'host': 'conductor-1'}}
        )
        self.lab.override('scheduler-2', {'DEFAULT': {'host': 'scheduler-1'}})
        for name in stock:
            service = self.lab.services[name]
            nova_config.set_protected(self.lab.site, service, False)
        self.lab.start(*stock, wait=False)
        self.lab.wait_until_ready('api')
        self.wait_for_workers(2, 'cell1', 'conductor.conductor-1')
        self.wait_for_workers(4, None, 'scheduler.scheduler-1')

        _, rows, _ = self.command('status')

        found = {
            (row['Host'], row['Cell']): row['State']
            for row in rows
            if row['Kind'] == 'service'
        }
        self.assertEqual('unprotected', found['api', 'cell0'])
        self.assertEqual('unprotected', found['scheduler-1', 'cell0'])
        self.assertEqual('unprotected', found['conductor-1', 'cell1'])
        self.assertEqual('protected', found['conductor-1', 'cell0'])
        self.assertEqual('protected', found['conductor-cell2', 'cell2'])
        self.assertNotEqual('protected', found['scheduler-2', 'cell0'])
        self.assertNotIn('ERROR', self.lab.log_path('scheduler-2').read_text())
        self.assert_metric(before, 'phase_seconds_count', phase='total')

    def test_4_a_cell_is_down(self):
        never_cleared = stage.Stage(self.lab)
        (server,) = never_cleared.built(never_cleared.boot(1), 1)
        self.lab.sql(
            'nova_api',
            'UPDATE cell_mappings SET database_connection = '
            "CONCAT(database_connection, %s) WHERE name = 'cell2'",
            f'?unix_socket={self.lab.directory}/no-server',
        )

        code, rows, _ = self.command('status', '--timeout=5')
        self.assertEqual(2, code)
        (cell,) = [row for row in rows if row['Kind'] == 'cell']
        self.assertEqual(('cell2', 'unknown'), (cell['Name'], cell['State']))

        code, rows, errors = self.command('explain', server['id'])
        self.assertEqual((2, 1), (code, len(errors)))
        self.assertIn(
            'partial: the database of cell2 is unreachable', errors[0]
        )
        self.assertEqual(7, rows[1]['Hosts'])
        self.assertEqual(5, sum(row['Kind'] == 'best' for row in rows))

    def test_5_a_user_who_may_only_read(self):
        self.lab.sql(
            'mysql',
            "GRANT SELECT ON *.* TO reader@'127.0.0.1' IDENTIFIED BY 'r'",
        )
        address = self.lab.site.address('mariadb')
        self.lab.sql('mysql', 'CREATE DATABASE fresh')
        self.lab.sql('fresh', 'CREATE TABLE cell_mappings (id INT)')
        for database, words in (
            ('nova_api', 'INSERT command denied'),
            ('fresh', 'lacks CREATE, INDEX, INSERT, UPDATE, DELETE'),
        ):
            url = f'mysql+pymysql://reader:r@{address}/{database}'
            code, rows, _ = self.command(
                'status',
                '--preflight',
                settings={'api_database': {'connection': url}},
            )
            (row,) = [row for row in rows if row['Name'] == 'database']
            self.assertEqual((1, 'problem'), (code, row['State']))
            self.assertIn(words, row['Detail'])

        fresh = {
            'api_database': {'connection': self.lab.database_url('fresh')}
        }
        code, rows, _ = self.command('status', '--preflight', settings=fresh)
        self.assertEqual(0, code, rows)
        self.assertEqual(1, len(self.lab.sql('fresh', 'SHOW TABLES')))

    def test_6_wrong_credentials_and_outages_are_one_line(self):
        def wrong(url):
            return url.replace(self.lab.site.password, WRONG)

        check = ('status', '--preflight')
        for cause, settings in {
            'API database refused access': {
                'api_database': {
                    'connection': wrong(self.lab.database_url('nova_api'))
                }
            },
            'broker refused access': {
                'DEFAULT': {'transport_url': wrong(self.lab.transport_url())}
            },
            '[placement] credentials were refused': {
                'placement': {'password': WRONG}
            },
        }.items():
            self.assert_one_line(cause, *check, settings=settings)

        self.lab.kill(*self.lab.names(*services.NOVA_KINDS))
        frozen = ('mariadb', 'placement', 'rabbitmq')
        for name in frozen:
            self.lab.signal(name, signal.SIGSTOP)
        impatient = {'saferaces': {'placement_timeout': 3}}
        code, rows, _ = self.command(*check, '--timeout=3', settings=impatient)
        for name in frozen:
            self.lab.signal(name, signal.SIGCONT)
        unknown = [row['Name'] for row in rows if row['State'] == 'unknown']
        self.assertEqual(['database', 'placement', 'broker'], unknown)

        self.lab.kill('rabbitmq')
        self.assert_one_line('message broker is unreachable', *check)
        self.lab.kill('placement')
        self.assert_one_line('placement is unavailable', 'explain', 'any')
        self.lab.kill('mariadb')
        self.assert_one_line('API database is unreachable', 'status')


def states(rows):
    return {r['Host']: r['State'] for r in rows if r['Kind'] == 'service'}
