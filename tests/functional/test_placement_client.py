"""Our client on a real socket, which Nova's placement fixture bypasses."""

from http import server
import json
import threading

import fixtures
from keystoneauth1 import loading
import nova.conf
from oslo_config import fixture as config_fixture
import testtools

from nova_saferaces import conf
from nova_saferaces import placement


class Unanswering(server.BaseHTTPRequestHandler):
    """Tells its versions, and never answers a write."""

    def do_GET(self):
        version = {
            'id': 'v1.0',
            'status': 'CURRENT',
            'min_version': '1.0',
            'max_version': '1.39',
            'links': [{'rel': 'self', 'href': ''}],
        }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({'versions': [version]}).encode())

    def do_POST(self):
        self.server.writes.append(self.path)
        self.server.hang_up.wait(60)

    def log_message(self, *args):
        pass


class ClientTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.server = server.ThreadingHTTPServer(('127.0.0.1', 0), Unanswering)
        self.server.writes, self.server.hang_up = [], threading.Event()
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        self.addCleanup(self.server.server_close)
        self.addCleanup(self.server.shutdown)
        self.addCleanup(self.server.hang_up.set)
        url = f'http://127.0.0.1:{self.server.server_port}'

        conf.register(nova.conf.CONF)
        self.config = self.useFixture(config_fixture.Config(nova.conf.CONF))
        self.config.register_opts(
            loading.get_auth_plugin_conf_options('admin_token'), 'placement'
        )
        self.config.config(
            group='placement',
            auth_type='admin_token',
            token='admin',
            endpoint=url,
            endpoint_override=url,
            connect_retries=2,
        )
        self.useFixture(
            fixtures.MonkeyPatch(
                'nova.scheduler.client.report.PLACEMENTCLIENT', None
            )
        )

    def assert_sent_once(self):
        self.assertRaises(
            placement.Unavailable, placement.Client().post, '/allocations', {}
        )
        self.assertEqual(['/allocations'], self.server.writes)

    def test_a_write_whose_connection_drops_is_sent_once(self):
        self.server.hang_up.set()
        self.assert_sent_once()

    def test_a_write_that_gets_no_answer_has_a_deadline(self):
        self.config.config(group='saferaces', placement_timeout=2)
        self.assert_sent_once()
