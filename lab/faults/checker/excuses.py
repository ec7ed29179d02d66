"""Which findings are counted apart from violations, and on what evidence."""

from __future__ import annotations

from lab.faults import history as hist
from lab.faults.checker import finding
from lab.faults.checker.finding import Finding

DRIFT = {finding.HOLDS_OWN, finding.LEFT_BEHIND}

# Nova keeps an operation's next step only in the memory of the process at
# work or in a message, and does not retry a failed database call. The plugin
# does not change that, so these faults cut an operation short for good.
CUTS = {
    ('kill', 'api'): {finding.FINISHES},
    ('kill', 'conductor'): DRIFT | {finding.FINISHES},
    ('switch', 'api'): {finding.FINISHES},
    ('switch', 'conductor'): DRIFT | {finding.FINISHES},
    ('restart', 'broker'): DRIFT | {finding.FINISHES},
    ('restart', 'database'): DRIFT | {finding.FINISHES},
}

# Seconds that Nova can work on a server without visibly changing it: every
# scheduling attempt timing out. A later fault did not cause its standstill.
LONGEST_SILENCE = 30.0

# What stock Nova breaks with no help from a crash.
STOCK_RACES = {
    finding.VIEW,
    finding.ZONES,
    finding.MIRROR,
    finding.GROUP,
    finding.GROUP_PLACED,
    finding.QUOTA,
}


def needs_audit(found: Finding, history: hist.History) -> str | None:
    """Name the recorded event that only an audit can make up for."""
    operations = history.of_server(found.subject)
    if not operations:
        return None
    # The workload leaves a server alone once anything is wrong with it, so
    # the cause lies in its last operation.
    last = operations[-1]
    end = last.ended
    if end is None:
        end = max(last.started, last.progressed) + LONGEST_SILENCE

    if found.rule in DRIFT | {finding.FINISHES} and any(
        call.caller == 'compute' and _is_part_of(call, last)
        for call in history.failed_calls
    ):
        return f'placement failed a compute during {last.kind}'

    if last.ended is not None and last.reason.startswith('No valid host'):
        # A conductor lived to wind it up, so nothing cut it short.
        return None
    for fault in history.faults:
        if (
            found.rule in CUTS.get((fault.kind, fault.role), ())
            and fault.started <= end
            and (fault.ended is None or last.started <= fault.ended)
        ):
            return f'{fault.kind} {fault.role} during {last.kind}'
    return None


def _is_part_of(call: hist.FailedCall, op: hist.Operation) -> bool:
    """A host also reads a server's allocation while it works on others."""
    if call.at < op.started:
        return False
    names_it = bool({op.server, *op.migrations}.intersection(call.uuids))
    if not op.request_ids:
        return names_it and not call.request.startswith('GET')
    # The servers of a multi-create share its request ID.
    return call.request_id in op.request_ids and (op.count == 1 or names_it)


def is_stock_race(found: Finding, history: hist.History) -> bool:
    """Say whether a stock service in a rolling run accounts for it."""
    if not history.rolling:
        return False
    operations = history.of_server(found.subject)
    during = found.during
    if found.rule in {finding.LEFT_BEHIND, finding.NEVER_BUILT}:
        # Stock frees nothing when its quota recheck fails.
        boot = operations[0] if len(operations) == 1 else None
        if boot is None or boot.quota is None or 'Quota' not in boot.reason:
            return False
        during = (boot.started, boot.ended or boot.started)
    elif found.rule not in STOCK_RACES:
        return False
    return during is None or history.phases_between(*during) != {'protected'}
