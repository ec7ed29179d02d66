"""Our client on a real socket, which Nova's placement fixture bypasses."""

from http import server
import json
import threading

import fixtures
from keystoneauth1 import loading
from keystoneauth1 import session
import nova.conf
from nova.scheduler.client import report
from oslo_config import fixture as config_fixture
import testtools

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.cloud import placement

DROP, HANG = 'drop', 'hang'
METHODS = ('get', 'post', 'put', 'delete')
OWN_STATE = {'auth', 'session', '_session', '_json', '_rate_semaphore'}


class Scripted(server.BaseHTTPRequestHandler):
    """Tells its versions, and answers other calls as the test has listed."""

    def answer(self):
        self.rfile.read(int(self.headers.get('Content-Length', 0)))
        status = 200
        if self.path != '/':
            self.server.calls.append(self.command)
            status = self.server.script.pop(0)
        if status == HANG:
            self.server.hang_up.wait(60)
        if status in (DROP, HANG):
            return
        version = {
            'id': 'v1.0',
            'status': 'CURRENT',
            'min_version': '1.0',
            'max_version': '1.39',
            'links': [{'rel': 'self', 'href': ''}],
        }
        self.send_response(status)
        self.end_headers()
        if status != 204:
            self.wfile.write(json.dumps({'versions': [version]}).encode())

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *args):
        pass


class ClientTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.calls, self.script, self.hang_up = [], [], threading.Event()
        self.serve(0)
        self.addCleanup(self.stop)
        self.addCleanup(self.hang_up.set)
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
            connect_retries=5,
            status_code_retries=5,
        )
        self.useFixture(
            fixtures.MonkeyPatch(
                'nova.scheduler.client.report.PLACEMENTCLIENT', None
            )
        )
        placement.Client().get('/')
        # What happens in each of keystoneauth's pauses before a retry.
        self.pauses = []
        clock = self.useFixture(fixtures.MockPatchObject(session, 'time')).mock
        clock.sleep = lambda _: self.pauses and self.pauses.pop(0)()
        self.useFixture(fixtures.MockPatchObject(placement, '_PATIENCE', 0))

    def serve(self, port):
        self.server = server.ThreadingHTTPServer(('127.0.0.1', port), Scripted)
        self.server.calls, self.server.script = self.calls, self.script
        self.server.hang_up = self.hang_up
        threading.Thread(
            target=self.server.serve_forever, args=[0.01], daemon=True
        ).start()

    def stop(self):
        self.server.shutdown()
        self.server.server_close()

    def send(self, method, *script, **options):
        """The status, or None if unavailable; and how often it was sent."""
        self.calls.clear()
        self.script[:] = script
        call = getattr(placement.Client(**options), method)
        body = [{}] if method in ('post', 'put') else []
        try:
            return call('/allocations', *body).status_code, len(self.calls)
        except errors.PlacementUnavailable:
            return None, len(self.calls)

    def test_every_call_rides_out_a_restart(self):
        port = self.server.server_port
        for method in METHODS:
            self.stop()
            self.pauses += [lambda: None] * 4 + [lambda: self.serve(port)]
            # No earlier try was heard, so this refusal can be believed.
            self.assertEqual((409, 1), self.send(method, 409))

    def test_every_call_rides_out_a_proxy_that_has_no_backend(self):
        for method in METHODS:
            self.assertEqual((200, 3), self.send(method, 503, 503, 200))

    def test_retries_end_where_the_operator_says(self):
        self.assertEqual((None, 6), self.send('get', *[DROP] * 9))
        self.assertEqual((None, 6), self.send('post', *[503] * 9))

    def test_a_post_whose_connection_drops_is_sent_once(self):
        self.assertEqual((None, 1), self.send('post', DROP, 204))

    def test_unless_its_outcome_is_read_back(self):
        self.assertEqual(
            (204, 2), self.send('post', DROP, 204, reads_back=True)
        )

    def test_a_write_that_may_have_landed_never_looks_refused(self):
        for method in ('post', 'put'):
            for first in (DROP, 503):
                self.assertEqual(
                    (None, 2), self.send(method, first, 409, reads_back=True)
                )
        self.assertEqual((404, 2), self.send('delete', DROP, 404))

    def test_a_write_that_may_still_be_running_is_not_sent_again(self):
        self.config.config(group='saferaces', placement_timeout=2)
        self.assertEqual(
            (None, 1), self.send('post', HANG, 204, reads_back=True)
        )
        report.report_client_singleton()._client.retriable_status_codes = [504]
        self.assertEqual((None, 1), self.send('delete', 504, 204))
        self.assertEqual((200, 2), self.send('get', 504, 200))

    def test_the_session_has_the_operators_options(self):
        self.config.config(
            group='placement',
            cafile='ca.pem',
            certfile='cert.pem',
            keyfile='key.pem',
            collect_timing=True,
        )
        for timeout in (5, 500):
            self.config.config(group='placement', timeout=timeout)
            ours = placement.Client()._client.session
            novas = loading.load_session_from_conf_options(
                nova.conf.CONF, 'placement'
            )
            for name in vars(novas).keys() - OWN_STATE:
                self.assertEqual(vars(novas)[name], vars(ours)[name], name)
        self.assertEqual(500, placement.longest_wait())
