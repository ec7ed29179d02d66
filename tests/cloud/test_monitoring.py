"""The rules and the dashboard, against a Prometheus that scrapes the lab."""

import json
import re
import shutil
import subprocess
import unittest

import requests
import yaml

from lab import processes
from lab import site
from lab import waiting
from lab.spec import LOOPBACK
from lab.trials import stage
from tests.cloud import base
from tests.cloud import programs

MONITORING = site.CHECKOUT / 'monitoring'
# The periodic audit would not come for five minutes.
AUDIT = (
    'import sys; from nova_saferaces.cmd import base; '
    'base.load_config(sys.argv[1:]); from nova import context; '
    'from nova_saferaces.tools.audit import periodic; '
    'periodic.run(context.get_admin_context())'
)

needs_prometheus = unittest.skipUnless(
    shutil.which('prometheus'), 'needs the package prometheus'
)


@needs_prometheus
class RulesTest(unittest.TestCase):
    def test_each_alert_fires_and_has_a_row_in_the_runbook(self):
        tests = MONITORING / 'alerts_test.yml'
        subprocess.check_call(['promtool', 'test', 'rules', tests])
        alerts, *others = (
            set(re.findall(r'Saferaces\w+', path.read_text()))
            for path in (
                MONITORING / 'alerts.yml',
                tests,
                site.CHECKOUT / 'docs/runbook.md',
            )
        )
        self.assertEqual([alerts, alerts], others)


@needs_prometheus
@base.long_form_only
class ScrapeTest(base.CloudTest):
    def start_prometheus(self, ports):
        (port,) = site.free_ports(1)
        home = self.lab.site.data('prometheus')
        targets = [f'{LOOPBACK}:{each}' for each in ports]
        config = {
            'global': {'scrape_interval': '2s', 'evaluation_interval': '2s'},
            'rule_files': [str(MONITORING / 'alerts.yml')],
            'scrape_configs': [
                {'job_name': 'nova', 'static_configs': [{'targets': targets}]}
            ],
        }
        (home / 'config.yml').write_text(yaml.safe_dump(config))
        tree = processes.Tree(self.lab.directory, 'prometheus')
        argv = [
            'prometheus',
            f'--config.file={home}/config.yml',
            f'--storage.tsdb.path={home}',
            f'--web.listen-address={LOOPBACK}:{port}',
        ]
        tree.spawn(processes.Command(argv))
        self.addCleanup(processes.kill, [tree])
        self.url = f'http://{LOOPBACK}:{port}/api/v1/query'
        self.http = self.enterContext(requests.Session())
        self.http.trust_env = False

    def query(self, expression):
        expression = re.sub(r'\$__\w+', '10m', expression)
        try:
            response = self.http.get(self.url, params={'query': expression})
        except requests.ConnectionError:
            return []
        if response.status_code == 503:  # It is starting.
            return []
        response.raise_for_status()
        values = (
            each['value'][1] for each in response.json()['data']['result']
        )
        return [float(value) for value in values if value != 'NaN']

    def until_answered(self, expression):
        return waiting.until(
            lambda: self.query(expression), expression, 200, 1
        )

    def test_services_with_one_conf_and_no_shared_state_fill_the_dashboard(
        self,
    ):
        count = len(self.control)
        (first,) = site.free_ports(1)
        for name in self.control:
            settings = {
                'DEFAULT': {
                    'state_path': self.lab.site.data(f'state-{name}'),
                    'periodic_fuzzy_delay': 0,
                },
                'saferaces': {
                    'metrics_port': first,
                    'metrics_port_count': count,
                    'sweep_interval': 3,
                },
            }
            self.override(settings, name)
        self.lab.start(*self.control)
        self.start_prometheus(range(first, first + count))
        self.until_answered(f'sum(up) == {count}')
        config = f'--config-file={self.lab.nova_conf}'
        programs.run(
            self.lab, 'python', '-c', AUDIT, config
        ).check_returncode()
        for _ in range(5):
            self.assert_builds(1)

        dashboard = json.loads((MONITORING / 'dashboard.json').read_text())
        for panel in dashboard['panels']:
            for target in panel['targets']:
                self.until_answered(target['expr'])
        protected = (
            'sum(max by (kind) (saferaces_services{state="protected"}))'
        )
        self.assertEqual([count], self.query(protected))
        placed = 'sum(saferaces_requests_total{outcome="placed"})'
        self.assertEqual([5], self.query(placed))
        self.assertEqual([], self.query('ALERTS{alertstate="firing"}'))

        self.lab.kill('placement')
        self.addCleanup(self.lab.start, 'placement')
        with stage.Stage(self.lab) as new_stage:
            new_stage.built(new_stage.boot(1, requests=4), 4)
            self.lab.start('placement')
        self.until_answered(
            'ALERTS{alertstate="firing",reason="placement_down"}'
        )
