"""nova-saferaces probe, when it never gets as far as Nova."""

import io
import json
import logging
import os
import socket

import fixtures
import testtools

from nova_saferaces.cmd import main
from nova_saferaces.tools.demo import gateway


class CannotStartTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        for name in list(os.environ):
            if name.startswith('OS_') or name.lower().endswith('_proxy'):
                self.useFixture(fixtures.EnvironmentVariable(name))
        self.path = self.useFixture(fixtures.TempDir()).join('clouds.yaml')
        self.useFixture(
            fixtures.EnvironmentVariable('OS_CLIENT_CONFIG_FILE', self.path)
        )
        self.keystone = self.useFixture(gateway.Gateway(None, None, {}))
        self.settings = self.keystone.settings()
        # cliff adds a handler of its own to the root logger.
        root = logging.getLogger()
        self.patch(root, 'handlers', [])
        self.addCleanup(root.setLevel, root.level)

    def probe(self, *arguments, text=None):
        with open(self.path, 'w') as file:
            file.write(text or json.dumps({'clouds': {'a': self.settings}}))
        out, err = io.StringIO(), io.StringIO()
        with fixtures.MonkeyPatch('sys.stdout', out):
            with fixtures.MonkeyPatch('sys.stderr', err):
                try:
                    code = main.main(['probe', '--yes', *arguments])
                except SystemExit as error:
                    code = error.code
        self.assertEqual((2, ''), (code, out.getvalue()))
        self.assertNotIn(self.settings['auth']['password'], err.getvalue())
        return err.getvalue()

    def assert_one_line(self, cause, said):
        self.assertEqual(1, len(said.splitlines()), said)
        self.assertIn(cause, said)

    def test_wrong_password(self):
        self.settings['auth']['password'] = 'not-the-password'
        self.assert_one_line('HTTP 401', self.probe('--os-cloud', 'a'))

    def test_unreachable_cloud(self):
        closed = socket.socket()
        self.addCleanup(closed.close)
        closed.bind(('127.0.0.1', 0))
        address = f'127.0.0.1:{closed.getsockname()[1]}'
        self.settings['auth']['auth_url'] = f'http://{address}/v3'
        self.assert_one_line(address, self.probe('--os-cloud', 'a'))

    def test_unknown_cloud(self):
        self.assert_one_line(
            'elsewhere was not found', self.probe('--os-cloud', 'elsewhere')
        )

    def test_broken_clouds_yaml(self):
        text = f'password: "{self.settings["auth"]["password"]}\n'
        said = self.probe('--os-cloud', 'a', text=text)
        self.assert_one_line('cannot load the cloud settings', said)

    def test_bad_options(self):
        for option, value in [
            ('--trials', '0'),
            ('--timeout', 'soon'),
            ('--probe', 'everything'),
            ('--format', 'csv'),
        ]:
            self.assertIn(f'argument {option}', self.probe(option, value))
