"""Apply every rule and sort what they find."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
import dataclasses

from lab.faults.checker import aggregates
from lab.faults.checker import allocations
from lab.faults.checker import excuses
from lab.faults.checker import servers
from lab.faults.checker.finding import Finding
from lab.faults.history import History
from lab.faults.snapshot import Snapshot


@dataclasses.dataclass
class Verdict:
    violations: list[Finding] = dataclasses.field(default_factory=list)
    # Each with the event that explains it.
    for_audit: dict[Finding, str] = dataclasses.field(default_factory=dict)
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


def check(snapshots: Sequence[Snapshot], history: History) -> Verdict:
    """Judge snapshots of a cloud at rest, and the history behind them."""
    findings = [found for each in snapshots for found in of_state(each)]
    findings += of_history(history)
    verdict = Verdict()
    for found in dict.fromkeys(findings):
        if excuses.is_stock_race(found, history):
            verdict.stock_races.append(found)
        elif cause := excuses.needs_audit(found, history):
            verdict.for_audit[found] = cause
        else:
            verdict.violations.append(found)
    return verdict
