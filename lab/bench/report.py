"""The results as Markdown tables and as JSON."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
import dataclasses
import importlib.metadata
import json
import os
import platform
import statistics

import psutil

from lab.bench.plan import CASES
from lab.bench.results import Result
from lab.bench.results import Verdict
from lab.bench.results import p99

_HEADINGS = (
    'Hosts',
    'Case',
    'Who',
    'Requests',
    'p50 ms',
    'p99 ms',
    'Servers/s',
    'CPU ms',
    'Worker MB',
    'SQL',
    'Placement calls',
    'Refused',
)


def rows(result: Result) -> list[list[str]]:
    """The result's own, and one for the single boots beside it, if any."""
    times = result.streamed_ms
    if result.case == 'idle':
        return []
    if not times:
        return [_cells(result)]
    streamed = [
        f'{result.hosts:,}',
        'The single boots beside it',
        result.contender,
        str(len(times)),
        f'{statistics.median(times):,.0f}',
        f'{p99(times):,.0f}',
    ]
    blanks = [''] * (len(_HEADINGS) - len(streamed))
    return [_cells(result), streamed + blanks]


def _cells(result: Result) -> list[str]:
    used = result.per_request
    own = ['', '', '']
    if result.worker_mb:
        own = [
            f'{used["scheduler_cpu_ms"]:,.0f}',
            f'{max(result.worker_mb):,.0f}',
            f'{used["sql_statements"]:,.0f}',
        ]
    return [
        f'{result.hosts:,}',
        CASES[result.case].title,
        result.contender,
        str(len(result.times_ms)),
        f'{result.p50:,.0f}',
        f'{result.p99:,.0f}',
        f'{result.throughput:,.2f}',
        *own,
        f'{used["placement_calls"]:,.1f}',
        str(result.refused),
    ]


def results_table(results: Iterable[Result]) -> str:
    return _table(_HEADINGS, (row for r in results for row in rows(r)))


def verdicts_table(verdicts: Iterable[Verdict]) -> str:
    def row(verdict: Verdict) -> list[str]:
        limit = 'at most' if verdict.is_ceiling else 'at least'
        digits = {'x': 2, '%': 1}.get(verdict.unit, 0)
        return [
            verdict.title,
            f'{limit} {verdict.bound:g}{verdict.unit}',
            f'{verdict.measured:.{digits}f}{verdict.unit}',
            'met' if verdict.is_met else '**missed**',
        ]

    headings = ('Measure', 'Target', 'Measured', 'Verdict')
    return _table(headings, map(row, verdicts))


def as_json(
    results: Iterable[Result],
    verdicts: Iterable[Verdict],
) -> str:
    document = {
        'machine': {
            'cores': len(os.sched_getaffinity(0)),
            'memory_gb': round(psutil.virtual_memory().total / 2**30),
            'python': platform.python_version(),
            'nova': importlib.metadata.version('nova'),
        },
        'results': [
            {
                'p50_ms': result.p50,
                'p99_ms': result.p99,
                'servers_per_second': result.throughput,
                **dataclasses.asdict(result),
            }
            for result in results
        ],
        'targets': [{**v._asdict(), 'is_met': v.is_met} for v in verdicts],
    }
    return json.dumps(document, indent=1)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ['---'] * len(headings), *rows]
    return '\n'.join(f'| {" | ".join(line)} |' for line in lines)
