"""What an audit reports."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, get_args

#: In the order of a report, which is also that of repair: what frees
#: capacity comes before what needs it.
Kind = Literal[
    'stuck-in-scheduling',
    'stuck-operation',
    'orphaned-allocation',
    'unbuilt-allocation',
    'unknown-consumer',
    'migration-allocation',
    'doubled-allocation',
    'wrong-size',
    'wrong-host',
    'missing-allocation',
    'usage-without-consumer',
    'member-only-in-nova',
    'member-only-in-placement',
    'two-zones',
    'group-policy',
]
KINDS = get_args(Kind)

#: As remedies quote it. A command adds the grace period that it was given.
REPAIR = 'nova-saferaces repair --apply'


class Finding(NamedTuple):
    kind: Kind
    #: The UUID of a server, consumer or group, or the name of a host or node.
    subject: str
    problem: str
    evidence: str
    remedy: str
    #: Whether repair mends it unasked.
    repairable: bool = False
    #: What repair reads again: a `Case` or a `Membership`.
    basis: Any = None


class Report(NamedTuple):
    findings: list[Finding]
    servers: int
    #: Servers and consumers that were busy, or changed too lately to judge.
    left_alone: int
    #: Those of them that would be findings, were it not for the grace period.
    hidden: int
