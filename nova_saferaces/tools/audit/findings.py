"""What an audit reports."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

ORPHANED = 'orphaned-allocation'
UNBUILT = 'unbuilt-allocation'
MIGRATION = 'migration-allocation'
DOUBLED = 'doubled-allocation'
MISSING = 'missing-allocation'
WRONG_HOST = 'wrong-host'
WRONG_SIZE = 'wrong-size'
UNKNOWN = 'unknown-consumer'
NO_CONSUMER = 'usage-without-consumer'
ONLY_IN_NOVA = 'member-only-in-nova'
ONLY_IN_PLACEMENT = 'member-only-in-placement'
TWO_ZONES = 'two-zones'
GROUP_POLICY = 'group-policy'
STUCK_SCHEDULING = 'stuck-in-scheduling'
STUCK_OPERATION = 'stuck-operation'

#: In the order of a report, which is also that of repair: what frees
#: capacity comes before what needs it.
KINDS = (
    STUCK_SCHEDULING,
    STUCK_OPERATION,
    ORPHANED,
    UNBUILT,
    UNKNOWN,
    MIGRATION,
    DOUBLED,
    WRONG_SIZE,
    WRONG_HOST,
    MISSING,
    NO_CONSUMER,
    ONLY_IN_NOVA,
    ONLY_IN_PLACEMENT,
    TWO_ZONES,
    GROUP_POLICY,
)


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str
    #: The UUID of a server, consumer or group, or the name of a host or node.
    subject: str
    problem: str
    evidence: str
    remedy: str
    #: Whether repair mends it unasked.
    repairable: bool = False
    #: What repair reads again: a `Case` or a `Membership`.
    basis: Any = None


@dataclasses.dataclass
class Report:
    findings: list[Finding]
    #: Why the result is partial, if it is.
    gaps: list[str]
    nodes: int
    servers: int
    #: Servers and consumers that were busy, or changed too lately to judge.
    left_alone: int

    def counts(self) -> dict[str, int]:
        found = collections.Counter(each.kind for each in self.findings)
        return {kind: found[kind] for kind in KINDS}
