"""A verdict, and how much was put to the test, as text."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

import prettytable

from lab.faults import history as hist
from lab.faults.checker import finding
from lab.faults.checker import servers
from lab.faults.checker.finding import Finding
from lab.faults.checker.verdict import Verdict
from lab.faults.record import Record

OUTCOMES = [hist.SUCCEEDED, hist.REJECTED, hist.FAILED, hist.UNFINISHED]


def text(record: Record, verdict: Verdict) -> str:
    history = record.history
    answers = sum(len(snapshot.answers) for snapshot in record.snapshots)
    calm = len(servers.plainly_fitting_boots(history))
    lines = [
        _operations(history),
        _faults(history),
        *([_casts(history)] if history.casts else []),
        f'Judged {answers} answers of schedulers, {calm} boots that had '
        f'room and met no fault, and {len(history.guest_starts)} spawns and '
        'live migrations.',
        *(f'STOCK RACE {_line(found)}' for found in verdict.stock_races),
        *(f'CUT ON STOCK {_line(found)}' for found in verdict.cut),
        *(
            f'FOR A PERSON ({case}) {_line(found)}'
            for found, case in verdict.for_a_person.items()
        ),
        *(f'VIOLATION {_line(found)}' for found in verdict.violations),
        _failures(history),
        *_recoveries(record),
        *_for_a_person(record, verdict),
        _summary(history, verdict),
    ]
    return '\n'.join(lines)


def _summary(history: hist.History, verdict: Verdict) -> str:
    struck = sum(bool(fault.hits) for fault in history.faults)
    rules = [found.rule for found in verdict.violations]
    stuck = rules.count(finding.FINISHES)
    drift = sum(rule in finding.ALLOCATION_RULES for rule in rules)
    left = {found.subject for found in verdict.for_a_person}
    rolling = f', {len(verdict.stock_races)} stock races, '
    rolling += f'{len(verdict.cut)} cut on stock'
    return (
        f'Seed {history.seed}: {struck} faults struck, {len(rules)} '
        f'violations ({stuck} stuck operations, {drift} leaked or missing '
        f'allocations, {len(rules) - stuck - drift} others), '
        f'{len(left)} servers for a person{rolling * history.rolling}'
    )


def _failures(history: hist.History) -> str:
    """A refusal for quota, or of a second zone, is no failure."""
    operations = history.operations
    failed = sum(
        op.outcome != hist.SUCCEEDED and not 400 <= (op.status or 0) < 500
        for op in operations
    )
    return f'{failed} of {len(operations)} requests failed or never ended.'


def _recoveries(record: Record) -> Iterator[str]:
    history = record.history
    yield f'Recoveries: {_tally(fence.action for fence in history.fences)}.'
    if history.rolling or not history.faults:
        return
    end = max(fault.ended or fault.started for fault in history.faults)
    if history.fences:
        last = max(fence.at for fence in history.fences) - end
        side = 'before' if last < 0 else 'after'
        yield f'The last came {abs(last):.0f} s {side} the last fault ended.'
        refused = {refusal.request for refusal in history.refusals}
        yield f'Fences refused the handlers of {len(refused)} requests.'
    rest = max(0, record.snapshots[-1].changed - end)
    yield f'The cloud came to rest {rest:.0f} s after the last fault ended.'


def _for_a_person(record: Record, verdict: Verdict) -> Iterator[str]:
    cases = {f.subject: case for f, case in verdict.for_a_person.items()}
    shown = {s for each in record.snapshots for s in each.audited_by_default}
    if cases:
        yield (
            f'For a person: {_tally(cases.values())}. With its default grace '
            f'the audit showed {len(shown.intersection(cases))} of them.'
        )


def _tally(names: Iterable[str]) -> str:
    counts = collections.Counter(names)
    parts = ', '.join(f'{name} {n}' for name, n in sorted(counts.items()))
    return f'{sum(counts.values())} ({parts})' if counts else '0'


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


def _casts(history: hist.History) -> str:
    counts = collections.Counter((c.name, c.fate) for c in history.casts)
    fates = [hist.LOSE, hist.DELAY, hist.LATE]
    table = prettytable.PrettyTable(['cast', *fates], align='r')
    for name in sorted({name for name, _ in counts}):
        table.add_row([name, *(counts[name, fate] for fate in fates)])
    return table.get_string()


def _faults(history: hist.History) -> str:
    kinds = collections.defaultdict(list)
    for fault in history.faults:
        holder = ' holding a lease' if 'holding' in fault.detail else ''
        busy = ' at work' if 'at work' in fault.detail else ''
        kinds[f'{fault.role}{holder}{busy}: {fault.kind}'].append(fault.hits)
    table = prettytable.PrettyTable(['fault', 'times', 'hits'], align='r')
    for name, hits in sorted(kinds.items()):
        table.add_row([name, len(hits), sum(hits)])
    return table.get_string()
