"""What the stock services of a rolling run account for."""

from __future__ import annotations

from lab.faults import history as hist
from lab.faults.checker import finding
from lab.faults.checker.finding import Finding

# Nova keeps an operation's next step only in the memory of the process at
# work, so a restart of these cuts it short.
CUTS = {'api': {finding.FINISHES}, 'conductor': finding.INTERRUPTED}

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


def was_cut(found: Finding, history: hist.History) -> bool:
    """Say whether a rolling run's restart struck the last operation."""
    operations = history.of_server(found.subject)
    if not history.rolling or not operations:
        return False
    # The workload leaves a server alone once anything is wrong with it, so
    # the cause lies in its last operation.
    last = operations[-1]
    end = last.ended
    if end is None:
        end = max(last.started, last.progressed) + LONGEST_SILENCE
    elif last.reason.startswith('No valid host'):
        # A conductor lived to wind it up, so nothing cut it short.
        return False
    return any(
        found.rule in CUTS.get(fault.role, ())
        and fault.started <= end
        and (fault.ended is None or last.started <= fault.ended)
        for fault in history.faults
    )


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
