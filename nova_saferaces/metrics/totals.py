"""The totals of one machine's services, in a file that all add to.

prometheus-client's own multiprocess mode needs a variable set before it is
imported and a directory emptied between runs, which stock Nova does not do.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
import dataclasses
import fcntl
import itertools
import json
import pathlib
import time
from typing import Any, Dict, Tuple, Union

from prometheus_client import core

from nova_saferaces import metrics

BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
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
    metrics.RECOVERY: (
        'saferaces_recoveries',
        'Operations ended or sent again, and allocations mended after one.',
    ),
    metrics.LATE_MESSAGE_REFUSED: (
        'saferaces_late_messages_refused',
        'Steps that were refused because recovery had ended their request.',
    ),
}
# Each has a name, a text, its labels, and their values for each event.
_LABELLED_COUNTERS = (
    (
        'saferaces_requests',
        'Scheduling requests, by what became of them.',
        ['outcome', 'reason'],
        {
            f'request:{r}': [outcome, r]
            for r, outcome in metrics.OUTCOMES.items()
        },
    ),
    (
        'saferaces_request_paths',
        'Scheduling requests, by where their candidates came from.',
        ['path'],
        {f'path:{path}': [path] for path in metrics.PATHS},
    ),
    (
        'saferaces_shadow_comparisons',
        "Sampled requests, by how the plugin's answer compares with Nova's.",
        ['verdict'],
        {f'shadow:{verdict}': [verdict] for verdict in metrics.VERDICTS},
    ),
)
_GAUGES = {
    'last_audit': (
        'saferaces_last_audit_timestamp_seconds',
        'When the last periodic audit ended.',
        [],
    ),
    'oldest_stuck': (
        'saferaces_oldest_stuck_operation_seconds',
        'The longest that a stuck operation has stood still.',
        [],
    ),
    'services': (
        'saferaces_services',
        "Nova's API, conductor and scheduler services.",
        ['kind', 'state'],
    ),
    'stuck': (
        'saferaces_stuck_operations',
        'Operations that recovery has not ended in its time.',
        ['operation'],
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

#: {family: {service: {label: numbers}}}. A counter has one number; a
#: histogram has its sum and then a count for each bucket. The family
#: 'findings' is [time, {kind: count}] instead, and 'gauge:NAME' is
#: [expiry, {labels: value}].
Totals = Dict[str, Any]
#: A count or seconds; for 'findings' and gauges, that pair.
Sample = Union[float, Tuple[float, Dict[str, int]]]


def add_sample(
    totals: Totals, service: str, family: str, label: str, value: Sample
) -> None:
    if isinstance(value, tuple):
        totals[family] = list(value)
        return
    numbers = [value]
    if family != 'events':
        numbers += [0] * (len(BUCKETS) + 1)
        numbers[1 + bisect.bisect_left(BUCKETS, value)] = 1
    _add(totals, {family: {service: {label: numbers}}})


@dataclasses.dataclass(frozen=True)
class File:
    """It is also the collector that a scrape reads."""

    path: pathlib.Path
    findings_ttl: float

    def read(self) -> Totals:
        try:
            return json.loads(self.path.read_text())
        except (FileNotFoundError, ValueError):
            # Cut short by a power failure. Prometheus expects resets.
            return {}

    def add(self, more: Totals) -> None:
        # lockf, since a forked worker would inherit flock's lock.
        with self.path.with_suffix('.lock').open('a') as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            totals = self.read()
            _add(totals, more)
            # Readers take no lock, and the writer may be killed.
            draft = self.path.with_suffix('.new')
            draft.write_text(json.dumps(totals))
            draft.replace(self.path)

    def collect(self) -> Iterator[core.Metric]:
        now = self.read()
        for event, (name, text) in _COUNTERS.items():
            counter = core.CounterMetricFamily(name, text, labels=['service'])
            for service, events in now.get('events', {}).items():
                counter.add_metric([service], events.get(event, [0])[0])
            yield counter
        for name, text, labels, series in _LABELLED_COUNTERS:
            counter = core.CounterMetricFamily(
                name, text, labels=['service', *labels]
            )
            for service, events in now.get('events', {}).items():
                for event, values in (
                    series.items() if service != 'api' else ()
                ):
                    counter.add_metric(
                        [service, *values], events.get(event, [0])[0]
                    )
            yield counter
        for key, (name, text, labels) in _GAUGES.items():
            expiry, series = now.get(f'gauge:{key}', (0, {}))
            if time.time() < expiry:
                gauge = core.GaugeMetricFamily(name, text, labels=labels)
                for joined, value in series.items():
                    gauge.add_metric(joined.split(','), value)
                yield gauge
        for family, (name, text, label) in _HISTOGRAMS.items():
            yield _histogram(name, text, label, now.get(family, {}))
        when, counts = now.get('findings', (0, {}))
        # The file keeps old findings after the audit has stopped running.
        if time.time() - when < self.findings_ttl:
            gauge = core.GaugeMetricFamily(
                'saferaces_audit_findings',
                'Findings of the last periodic audit.',
                labels=['kind'],
            )
            for kind, count in counts.items():
                gauge.add_metric([kind], count)
            yield gauge


def _histogram(
    name: str, text: str, label: str, services: Totals
) -> core.Metric:
    family = core.HistogramMetricFamily(name, text, labels=['service', label])
    bounds = [*(str(float(bound)) for bound in BUCKETS), '+Inf']
    for service, series in services.items():
        for value, (total, *counts) in series.items():
            buckets = list(zip(bounds, itertools.accumulate(counts)))
            family.add_metric([service, value], buckets, total)
    return family


def _add(totals: Totals, more: Totals) -> None:
    for key, value in more.items():
        if key == 'findings' or key.startswith('gauge:'):
            totals[key] = value
        elif isinstance(value, dict):
            _add(totals.setdefault(key, {}), value)
        else:
            pairs = itertools.zip_longest(
                totals.get(key, ()), value, fillvalue=0
            )
            totals[key] = [sum(pair) for pair in pairs]
