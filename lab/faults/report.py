"""A verdict, and how much was put to the test, as text."""

from __future__ import annotations

import collections

import prettytable

from lab.faults import history as hist
from lab.faults.checker import servers
from lab.faults.checker.finding import Finding
from lab.faults.checker.verdict import Verdict
from lab.faults.record import Record

OUTCOMES = [hist.SUCCEEDED, hist.REJECTED, hist.FAILED, hist.UNFINISHED]


def text(record: Record, verdict: Verdict) -> str:
    history = record.history
    answers = sum(len(snapshot.answers) for snapshot in record.snapshots)
    calm = len(servers.plainly_fitting_boots(history))
    struck = sum(bool(fault.hits) for fault in history.faults)
    lines = [
        _operations(history),
        _faults(history),
        f'Judged {answers} answers of schedulers, and {calm} boots that had '
        'room and met no fault.',
        *(f'STOCK RACE {_line(found)}' for found in verdict.stock_races),
        *(
            f'FOR AUDIT {_line(found)} ({cause})'
            for found, cause in verdict.for_audit.items()
        ),
        *(f'VIOLATION {_line(found)}' for found in verdict.violations),
        f'Seed {history.seed}: {struck} faults struck, '
        f'{len(verdict.violations)} violations, '
        f'{len(verdict.for_audit)} left for an audit'
        + (f', {len(verdict.stock_races)} stock races' * history.rolling),
    ]
    return '\n'.join(lines)


def _line(found: Finding) -> str:
    subject = f'{found.subject} ' if found.subject else ''
    return f'{found.rule}: {subject}{found.detail}'


def _operations(history: hist.History) -> str:
    counts = collections.Counter(
        (op.kind, op.outcome) for op in history.operations
    )
    table = prettytable.PrettyTable(['operation', *OUTCOMES], align='r')
    for kind in sorted({kind for kind, _ in counts}):
        table.add_row([kind, *(counts[kind, each] for each in OUTCOMES)])
    return table.get_string()


def _faults(history: hist.History) -> str:
    kinds = collections.defaultdict(list)
    for fault in history.faults:
        holder = ' holding a lease' if 'holding' in fault.detail else ''
        kinds[f'{fault.role}{holder}: {fault.kind}'].append(fault.hits)
    table = prettytable.PrettyTable(['fault', 'times', 'hits'], align='r')
    for name, hits in sorted(kinds.items()):
        table.add_row([name, len(hits), sum(hits)])
    return table.get_string()
