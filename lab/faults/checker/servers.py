"""Rules about what became of requests: groups, quota and refusals."""

from __future__ import annotations

import collections
from collections.abc import Iterator
import dataclasses
import itertools
import math

from lab.faults import history as hist
from lab.faults.checker import finding
from lab.faults.checker.finding import Finding
from lab.faults.snapshot import Snapshot

# Seconds that a fault can be felt after its victim is back: clients
# reconnect with a back-off, and a dead holder's lease has to run out.
AFTERMATH = 10.0


@dataclasses.dataclass
class Stay:
    """A time in which a server was certainly running on a host."""

    server: str | None
    host: str
    requested: float
    start: float
    end: float


def _boots(history: hist.History) -> list[hist.Operation]:
    return [op for op in history.operations if op.kind == 'boot' and op.server]


def _stays(history: hist.History, server: str | None) -> Iterator[Stay]:
    operations = history.of_server(server)
    ends = [op.started for op in operations[1:]] + [math.inf]
    for op, end in zip(operations, ends):
        if op.host and op.ended is not None and op.ended < end:
            yield Stay(server, op.host, op.started, op.ended, end)


def operations_finish(snapshot: Snapshot) -> Iterator[Finding]:
    for uuid in sorted(snapshot.busy):
        server = snapshot.by_uuid[uuid]
        state = f'is stuck in {server.vm_state}/{server.task_state}'
        yield Finding(finding.FINISHES, state, uuid)


def group_policies_held(history: hist.History) -> Iterator[Finding]:
    groups: dict[tuple, list[Stay]] = collections.defaultdict(list)
    for boot in _boots(history):
        if boot.group:
            groups[boot.group, boot.policy] += _stays(history, boot.server)
    for (group, policy), stays in groups.items():
        for one, other in itertools.combinations(stays, 2):
            start = max(one.start, other.start)
            overlap = start < min(one.end, other.end)
            together = one.host == other.host
            if overlap and together != (policy == 'affinity'):
                yield Finding(
                    finding.GROUP,
                    f'{policy} group {group} had {one.server} on {one.host} '
                    f'and {other.server} on {other.host}',
                    during=(min(one.requested, other.requested), start),
                )


def quota_held(history: hist.History) -> Iterator[Finding]:
    """Count each server from when it ran until its deletion was asked for."""
    lives = []
    for boot in _boots(history):
        if boot.quota is not None and boot.outcome == hist.SUCCEEDED:
            deletions = [
                op.started
                for op in history.of_server(boot.server)
                if op.kind in ('delete', 'soft-delete')
            ]
            lives.append((boot, min(deletions, default=math.inf)))
    for boot, _ in lives:
        at = boot.ended or 0
        alive = [
            other
            for other, end in lives
            if other.project == boot.project and (other.ended or 0) <= at < end
        ]
        if len(alive) > (boot.quota or 0):
            yield Finding(
                finding.QUOTA,
                f'{len(alive)} servers ran on a quota of {boot.quota} once '
                f'{boot.server} was built',
                during=(min(b.started for b in alive), at),
            )


def plainly_fitting_boots(history: hist.History) -> list[hist.Operation]:
    """Select the boots that had room to spare and met no fault."""
    members = collections.Counter(op.group for op in _boots(history))
    selected = []
    for boot in _boots(history):
        # One host can fill up, and a quota refuses by design.
        if boot.policy == 'affinity' or boot.quota is not None:
            continue
        if boot.ended is None:
            continue
        needed = members[boot.group] if boot.group else boot.count
        disturbed = any(
            fault.started <= boot.ended
            and (
                fault.ended is None or boot.started <= fault.ended + AFTERMATH
            )
            for fault in history.faults
        )
        room = history.least_room(boot.started, boot.ended)
        if room > needed and not disturbed:
            selected.append(boot)
    return selected


def fitting_boots_were_placed(history: hist.History) -> Iterator[Finding]:
    for boot in plainly_fitting_boots(history):
        if boot.outcome == hist.FAILED:
            yield Finding(
                finding.GROUP_PLACED if boot.group else finding.PLACED,
                f'failed with room to spare and no fault: {boot.reason}',
                boot.server,
                (boot.started, boot.ended or boot.started),
            )
