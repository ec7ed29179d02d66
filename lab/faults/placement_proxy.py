"""A loopback proxy that makes placement fail in chosen ways."""

from __future__ import annotations

import contextlib
import http.client
import http.server
import json
import random
import re
import threading
import time
from typing import Any, List, Tuple
import urllib.parse

from lab.faults.history import FailedCall
from lab.faults.history import History
from lab.faults.proxy import Proxy

DOWN = 'down'
SLOW = 'slow'
ERRORS = '5xx'
DROP_REPLY = 'drop-reply'

UUID = re.compile(r'[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}')
HOP_HEADERS = {'connection', 'content-length', 'transfer-encoding'}
UPSTREAM_TIMEOUT = 60

Reply = Tuple[int, List[Tuple[str, str]], bytes]


class PlacementProxy(Proxy):
    """Listens on one port per kind of caller, to know whom it failed."""

    def __init__(self, history: History, longest_delay: float) -> None:
        self.upstream = ''
        self._history = history
        self._longest_delay = longest_delay
        self._random = random.Random(history.seed)
        self._servers: list[_Server] = []

    def listen(self, caller: str) -> str:
        server = _Server(self, caller)
        self._servers.append(server)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f'http://127.0.0.1:{server.server_port}'

    def close(self) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def exchange(
        self, caller: str, method: str, path: str, headers: Any, body: bytes
    ) -> Reply | None:
        """Return what the caller gets; None hangs up on it."""
        reply = self._tamper(method, path, headers, body)
        if reply is None or reply[0] >= 500:
            uuids = UUID.findall(path + body.decode(errors='replace'))
            self._history.failed_calls.append(
                FailedCall(
                    time.time(),
                    caller,
                    f'{method} {path}',
                    uuids,
                    headers.get('X-OpenStack-Request-Id', ''),
                )
            )
        return reply

    def _tamper(
        self, method: str, path: str, headers: Any, body: bytes
    ) -> Reply | None:
        fault = self._fault
        if fault is None:
            return self._forward(method, path, headers, body)
        if fault.kind == DOWN:
            fault.hits += 1
            return None
        if fault.kind == SLOW:
            # Before forwarding, so a write can land after its caller gave up.
            fault.hits += 1
            time.sleep(self._random.random() ** 2 * self._longest_delay)
        if fault.kind == ERRORS and self._random.random() < 0.5:
            fault.hits += 1
            status = self._random.choice([500, 502, 503, 504])
            error = {'status': status, 'code': 'injected', 'detail': ''}
            return (
                status,
                [('Content-Type', 'application/json')],
                json.dumps({'errors': [error]}).encode(),
            )
        reply = self._forward(method, path, headers, body)
        committed = method != 'GET' and reply is not None and reply[0] < 300
        if fault.kind == DROP_REPLY and committed:
            fault.hits += 1
            return None
        return reply

    def _forward(
        self, method: str, path: str, headers: Any, body: bytes
    ) -> Reply | None:
        upstream = urllib.parse.urlsplit(self.upstream)
        connection = http.client.HTTPConnection(
            upstream.netloc, timeout=UPSTREAM_TIMEOUT
        )
        try:
            connection.request(
                method,
                upstream.path.rstrip('/') + path,
                body or None,
                dict(_end_to_end(headers.items())),
            )
            response = connection.getresponse()
            kept = _end_to_end(response.getheaders())
            return response.status, kept, response.read()
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()


def _end_to_end(headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(k, v) for k, v in headers if k.lower() not in HOP_HEADERS]


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, proxy: PlacementProxy, caller: str) -> None:
        super().__init__(('127.0.0.1', 0), _Handler)
        self.proxy = proxy
        self.caller = caller


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server

    def relay(self) -> None:
        body = self.rfile.read(int(self.headers.get('Content-Length', 0)))
        reply = self.server.proxy.exchange(
            self.server.caller, self.command, self.path, self.headers, body
        )
        if reply is None:
            return
        status, headers, content = reply
        # The caller may have timed out or been killed.
        with contextlib.suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.send_header('Content-Length', str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = relay
