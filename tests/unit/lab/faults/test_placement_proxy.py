import http.server
import threading
import time

import requests
import testtools

from lab.faults import placement_proxy
from lab.faults.history import Fault
from lab.faults.history import History

CONSUMER = '11111111-2222-4333-8444-555555555555'


class Placement(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        body = self.rfile.read(int(self.headers.get('Content-Length', 0)))
        self.server.seen.append((self.path, self.headers['X-Test'], body))
        self.send_response_only(200)
        self.send_header('X-Reply', 'yes')
        self.end_headers()
        self.wfile.write(b'done')

    do_GET = do_PUT


class PlacementProxyTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        upstream = http.server.HTTPServer(('127.0.0.1', 0), Placement)
        self.seen = upstream.seen = []
        threading.Thread(target=upstream.serve_forever, args=[0.01]).start()
        self.addCleanup(upstream.server_close)
        self.addCleanup(upstream.shutdown)
        self.history = History()
        self.proxy = placement_proxy.PlacementProxy(self.history, 0.5)
        self.addCleanup(self.proxy.close)
        self.proxy.upstream = f'http://127.0.0.1:{upstream.server_port}'
        self.url = f'{self.proxy.listen("compute")}/allocations/{CONSUMER}'

    def call(self, method='PUT', timeout=10):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                method,
                self.url,
                data=b'x',
                headers={'X-Test': '1', 'X-OpenStack-Request-Id': 'req-1'},
                timeout=timeout,
            )

    def test_passes_everything_on_once_the_fault_is_over(self):
        with self.proxy.inflicting(Fault('down', 0)):
            pass
        reply = self.call()
        self.assertEqual([(f'/allocations/{CONSUMER}', '1', b'x')], self.seen)
        self.assertEqual(
            (200, 'yes', 'done'),
            (reply.status_code, reply.headers['X-Reply'], reply.text),
        )
        self.assertEqual([], self.history.failed_calls)

    def test_down_writes_nothing_and_records_whom_it_failed(self):
        with self.proxy.inflicting(Fault('down', 0)):
            self.assertRaises(requests.ConnectionError, self.call)
        self.assertEqual([], self.seen)
        [failed] = self.history.failed_calls
        self.assertEqual(
            ('compute', [CONSUMER], 'req-1'),
            (failed.caller, failed.uuids, failed.request_id),
        )

    def test_drops_the_reply_of_a_write_after_it_is_made(self):
        fault = Fault('drop-reply', 0)
        with self.proxy.inflicting(fault):
            self.assertEqual(200, self.call('GET').status_code)
            self.assertRaises(requests.ConnectionError, self.call)
        self.assertEqual((2, 1), (len(self.seen), fault.hits))

    def test_5xx_fails_some_calls_without_forwarding_them(self):
        fault = Fault('5xx', 0)
        with self.proxy.inflicting(fault):
            errors = sum(self.call().status_code >= 500 for _ in range(20))
        self.assertIn(errors, range(1, 20))
        self.assertEqual((errors, 20 - errors), (fault.hits, len(self.seen)))

    def test_a_slow_write_lands_after_its_caller_gave_up(self):
        with self.proxy.inflicting(Fault('slow', 0)):
            self.assertRaises(requests.Timeout, self.call, timeout=0.1)
        deadline = time.monotonic() + 10
        while not self.seen and time.monotonic() < deadline:
            time.sleep(0.05)
        self.assertEqual(1, len(self.seen))
