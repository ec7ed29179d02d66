"""Apply every rule and sort what they find."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
import dataclasses

from lab.faults.checker import aggregates
from lab.faults.checker import allocations
from lab.faults.checker import excuses
from lab.faults.checker import fences
from lab.faults.checker import last_row
from lab.faults.checker import servers
from lab.faults.checker.finding import Finding
from lab.faults.history import History
from lab.faults.snapshot import Snapshot


@dataclasses.dataclass
class Verdict:
    violations: list[Finding] = dataclasses.field(default_factory=list)
    # Each with its class.
    for_a_person: dict[Finding, str] = dataclasses.field(default_factory=dict)
    # The rest is for rolling runs.
    cut: list[Finding] = dataclasses.field(default_factory=list)
    stock_races: list[Finding] = dataclasses.field(default_factory=list)


def of_state(snapshot: Snapshot) -> Iterator[Finding]:
    yield from aggregates.schedulers_see_the_database(snapshot)
    yield from aggregates.no_host_is_in_two_zones(snapshot)
    yield from aggregates.placement_mirrors_membership(snapshot)
    yield from allocations.check(snapshot)
    yield from servers.operations_finish(snapshot)


def of_history(history: History) -> Iterator[Finding]:
    yield from aggregates.no_host_was_in_two_zones(history)
    yield from servers.group_policies_held(history)
    yield from servers.quota_held(history)
    yield from servers.fitting_boots_were_placed(history)
    yield from fences.no_guest_follows_a_fence(history)
    yield from fences.no_live_operation_was_ended(history)


def check(snapshots: Sequence[Snapshot], history: History) -> Verdict:
    """Judge snapshots of a cloud at rest, and the history behind them."""
    # Each is judged by the first snapshot that has it.
    findings: dict[Finding, Snapshot] = {}
    for snapshot in snapshots:
        for found in of_state(snapshot):
            findings.setdefault(found, snapshot)
    findings.update(dict.fromkeys(of_history(history), Snapshot()))
    verdict = Verdict()
    for found, snapshot in findings.items():
        case = last_row.case_of(found, snapshot)
        if excuses.is_stock_race(found, history):
            verdict.stock_races.append(found)
        elif case and found.subject in snapshot.audited:
            verdict.for_a_person[found] = case
        elif not snapshot.recovering and excuses.was_cut(found, history):
            verdict.cut.append(found)
        elif case:
            detail = f'{found.detail} ({case}, which the audit missed)'
            verdict.violations.append(
                dataclasses.replace(found, detail=detail)
            )
        else:
            verdict.violations.append(found)
    return verdict
