"""Serves the totals. Whichever process gets the port serves for all."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
import fcntl
import itertools
import pathlib
import socket
import time
from typing import TextIO

import prometheus_client
from prometheus_client import core

from nova_saferaces import metrics
from nova_saferaces.metrics import totals

_CLIENT_TIMEOUT = 5
_COUNTERS = {
    metrics.CONFLICT: (
        'saferaces_conflicts',
        'Choices given up because another request came first.',
    ),
    metrics.DUPLICATE_ABSORBED: (
        'saferaces_duplicates_absorbed',
        'Repeated requests that were answered without a second claim.',
    ),
    metrics.STALE_VIEW_CORRECTED: (
        'saferaces_stale_views_corrected',
        'Cached aggregates or candidates that a check found out of date.',
    ),
}
_HISTOGRAMS = {
    'phases': ('saferaces_phase_seconds', 'Time spent scheduling.', 'phase'),
    'lease_waits': (
        'saferaces_lease_wait_seconds',
        'Time spent getting a lease, or failing to.',
        'kind',
    ),
}


class Collector:
    def __init__(self, file: totals.File, findings_ttl: float) -> None:
        self._file = file
        self._findings_ttl = findings_ttl

    def collect(self) -> Iterator[core.Metric]:
        now = self._file.read()
        for event, (name, text) in _COUNTERS.items():
            counter = core.CounterMetricFamily(name, text, labels=['service'])
            for service, events in now.get('events', {}).items():
                counter.add_metric([service], events.get(event, [0])[0])
            yield counter
        for family, (name, text, label) in _HISTOGRAMS.items():
            yield _histogram(name, text, label, now.get(family, {}))
        when, counts = now.get('findings', (0, {}))
        # The file keeps old findings after the audit has stopped running.
        if time.time() - when < self._findings_ttl:
            yield _findings(counts)


def _histogram(
    name: str, text: str, label: str, services: totals.Totals
) -> core.Metric:
    family = core.HistogramMetricFamily(name, text, labels=['service', label])
    bounds = [*(str(float(bound)) for bound in totals.BUCKETS), '+Inf']
    for service, series in services.items():
        for value, (total, *counts) in series.items():
            buckets = list(zip(bounds, itertools.accumulate(counts)))
            family.add_metric([service, value], buckets, total)
    return family


def _findings(counts: dict[str, int]) -> core.Metric:
    findings = core.GaugeMetricFamily(
        'saferaces_audit_findings',
        'Findings of the last periodic audit.',
        labels=['kind'],
    )
    for kind, count in counts.items():
        findings.add_metric([kind], count)
    return findings


class Endpoint:
    def __init__(
        self, host: str, port: int, lock: pathlib.Path, collector: Collector
    ) -> None:
        self._address = (host, port)
        self._lock_path = lock
        self._lock: TextIO | None = None
        self._listener: socket.socket | None = None
        registry = prometheus_client.CollectorRegistry()
        registry.register(collector)
        self._handler = prometheus_client.MetricsHandler.factory(registry)

    def take_port(self) -> bool:
        """False if a process that shares our totals has it.

        Raises OSError if anything else stands in the way.
        """
        self._lock = self._lock or self._lock_path.open('a')
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        is_v6 = ':' in self._address[0]
        try:
            # A forked worker has its parent's socket already.
            self._listener = self._listener or socket.create_server(
                self._address,
                family=socket.AF_INET6 if is_v6 else socket.AF_INET,
            )
        except OSError:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)
            raise
        return True

    def serve(self) -> None:
        """Answer scrapes, one at a time, once the port is ours."""
        while self._listener:
            connection, client = self._listener.accept()
            with contextlib.suppress(OSError), connection:
                connection.settimeout(_CLIENT_TIMEOUT)
                self._handler(connection, client, None)
