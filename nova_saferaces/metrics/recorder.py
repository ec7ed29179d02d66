"""Takes a process's measurements, and saves them once a second.

Whichever process gets the port serves the totals of all.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import functools
import os
import pathlib
import socket
from typing import Any, TextIO

from oslo_config import cfg
from oslo_log import log as logging
import prometheus_client

from nova_saferaces import metrics
from nova_saferaces import threads
from nova_saferaces.metrics import totals

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_PAUSE = 1
_CLIENT_TIMEOUT = 5
_AUDITS_MISSED = 3
# The queue grows this long only if state_path hangs.
_MOST_UNSAVED = 100_000


class Recorder:
    def __init__(self, service: str) -> None:
        options = CONF.saferaces
        host, port = options.metrics_listen, options.metrics_port
        self._service = service
        # One for each machine, since state_path may be shared storage.
        self._directory = pathlib.Path(
            CONF.state_path,
            'saferaces-metrics',
            f'{socket.gethostname()}-{host}-{port}',
        )
        findings_ttl = _AUDITS_MISSED * options.audit_interval
        self._file = totals.File(self._directory / 'totals.json', findings_ttl)
        registry = prometheus_client.CollectorRegistry()
        registry.register(self._file)
        self._handler = prometheus_client.MetricsHandler.factory(registry)
        self._host = host
        self._ports = range(port, port + options.metrics_port_count)
        ports = '-'.join(map(str, sorted({port, self._ports[-1]})))
        self._serving = f'serve metrics on port {ports} of {host}'
        self._lock: TextIO | None = None
        self._listener: socket.socket | None = None
        self._queues: dict[int, collections.deque[Any]] = {}
        # Native threads leave these for a request's thread to log.
        self._errors: dict[str, Exception] = {}
        self._logged: set[str] = set()
        try:
            self._take_port()
        except OSError as error:
            self._errors[self._serving] = error
        # A counter must be seen at zero for its first rise to count.
        self.record('events', metrics.CONFLICT, 0)

    def record(self, family: str, label: str, value: totals.Sample) -> None:
        queue = self._queues.get(os.getpid())
        if queue is None:
            queue = self._start_in_this_process()
        queue.append((family, label, value))
        if len(self._errors) > len(self._logged):
            for what, error in self._errors.copy().items():
                if what not in self._logged:
                    self._logged.add(what)
                    LOG.warning('Cannot %s, and keeps trying: %s', what, error)

    def _start_in_this_process(self) -> collections.deque[Any]:
        # No lock, which a fork could copy while it is held.
        new: collections.deque[Any] = collections.deque(maxlen=_MOST_UNSAVED)
        queue = self._queues.setdefault(os.getpid(), new)
        if queue is new:
            threads.repeat_natively(
                functools.partial(self._save, queue, {}), _PAUSE
            )
            threads.repeat_natively(self._serve, _PAUSE)
        return queue

    def _save(
        self, queue: collections.deque[Any], unsaved: totals.Totals
    ) -> None:
        try:
            for _ in range(len(queue)):
                totals.add_sample(unsaved, self._service, *queue.popleft())
            if unsaved:
                self._directory.mkdir(parents=True, exist_ok=True)
                self._file.add(unsaved)
                unsaved.clear()
        except BlockingIOError:
            pass  # Another process is saving; ours keep until next time.
        except Exception as error:
            self._errors[f'save metrics in {self._directory}'] = error

    def _take_port(self) -> socket.socket | None:
        """None if a process that shares our totals has it."""
        self._directory.mkdir(parents=True, exist_ok=True)
        self._lock = self._lock or (self._directory / 'port.lock').open('a')
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return None
        try:
            # A forked worker has its parent's socket already.
            self._listener = self._listener or self._listen()
        except OSError:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)
            raise
        return self._listener

    def _listen(self) -> socket.socket:
        """On the first port that no service with other totals has taken."""
        family = socket.AF_INET6 if ':' in self._host else socket.AF_INET
        *others, last = self._ports
        for port in others:
            with contextlib.suppress(OSError):
                return socket.create_server((self._host, port), family=family)
        return socket.create_server((self._host, last), family=family)

    def _serve(self) -> None:
        """Answer scrapes, one at a time, once the port is ours."""
        try:
            listener = self._take_port()
            while listener:
                connection, client = listener.accept()
                with contextlib.suppress(OSError), connection:
                    connection.settimeout(_CLIENT_TIMEOUT)
                    self._handler(connection, client, None)
        except Exception as error:
            self._errors[self._serving] = error
