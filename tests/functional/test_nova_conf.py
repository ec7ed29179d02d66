"""What Nova's own programs do with the plugin's settings in nova.conf."""

import os
import pathlib
import subprocess
import sys
import sysconfig

import fixtures
import testtools

from nova_saferaces import conf

SCRIPTS = pathlib.Path(sysconfig.get_path('scripts'))
BASE = """
[DEFAULT]
my_ip = 127.0.0.1
transport_url = fake:/
state_path = {directory}
[api_database]
connection = sqlite:///{directory}/api.db
[database]
connection = sqlite:///{directory}/cell.db
[placement]
auth_type = admin_token
token = admin
endpoint = http://127.0.0.1:1
"""
ON = '[DEFAULT]\nconfig_source = saferaces\n[saferaces]\ndriver = saferaces\n'


class NovaConfTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = pathlib.Path(self.useFixture(fixtures.TempDir()).path)

    def run_program(self, *command, **environment):
        return subprocess.run(
            command,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )

    def nova_conf(self, text):
        path = self.directory / 'nova.conf'
        path.write_text(BASE.format(directory=self.directory) + text)
        return f'--config-file={path}'

    def assert_refuses(self, program, text, cause):
        done = self.run_program(SCRIPTS / program, self.nova_conf(text))
        self.assertEqual(1, done.returncode, done.stdout)
        self.assertEqual(1, done.stdout.count('refusing to'), done.stdout)
        self.assertIn(cause, done.stdout)
        self.assertNotIn('Traceback', done.stdout)

    def test_a_bad_value_stops_the_scheduler(self):
        self.assert_refuses(
            'nova-scheduler', ON + 'lease_term = soon', 'lease_term'
        )

    def test_a_missing_driver_line_stops_the_conductor(self):
        self.assert_refuses(
            'nova-conductor',
            '[DEFAULT]\nconfig_source = saferaces',
            'does not say "driver = saferaces"',
        )

    def test_nova_manage_is_unaffected_by_a_bad_value(self):
        done = self.run_program(
            SCRIPTS / 'nova-manage',
            self.nova_conf(ON + 'lease_term = soon'),
            'api_db',
            'version',
        )
        self.assertEqual(0, done.returncode, done.stdout)
        self.assertNotIn('saferaces', done.stdout)

    def test_the_tripwire_lets_nova_through_only_with_the_package(self):
        # SQLite takes no connection_parameters, so they go in the URL.
        wired = f'[api_database]\nconnection = sqlite:///{self.directory}/a?'
        codes = {}
        for name in ('saferaces', 'not_installed'):
            done = self.run_program(
                SCRIPTS / 'nova-manage',
                self.nova_conf(f'{wired}plugin={name}'),
                'api_db',
                'version',
            )
            codes[name] = done.returncode == 0
        self.assertEqual({'saferaces': True, 'not_installed': False}, codes)
        self.assertIn('sqlalchemy.plugins:not_installed', done.stdout)

    def test_the_config_generator_lists_every_option(self):
        done = self.run_program(
            SCRIPTS / 'oslo-config-generator', '--namespace=nova_saferaces'
        )
        self.assertIn('[saferaces]', done.stdout)
        for option in conf.OPTIONS:
            self.assertIn(f'\n#{option.name} = ', done.stdout)

    def test_a_default_conf_d_loads_it_and_none_of_novas_modules(self):
        drop_ins = self.directory / '.nova' / 'nova.conf.d'
        drop_ins.mkdir(parents=True)
        (drop_ins / 'saferaces.conf').write_text(ON)
        done = self.run_program(
            sys.executable,
            '-c',
            'import sys; from oslo_config import cfg; '
            'cfg.CONF([], project="nova"); '
            'print("nova_saferaces.plugin" in sys.modules, '
            '"nova" in sys.modules)',
            HOME=str(self.directory),
        )
        self.assertEqual('True False', done.stdout.strip())
