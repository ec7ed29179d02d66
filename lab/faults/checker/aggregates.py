"""Rules about aggregates and zones."""

from __future__ import annotations

import collections
from collections.abc import Iterator
import itertools

from lab.faults import history as hist
from lab.faults.checker import finding
from lab.faults.checker.finding import Finding
from lab.faults.snapshot import Snapshot


def schedulers_see_the_database(snapshot: Snapshot) -> Iterator[Finding]:
    for answer in snapshot.answers:
        right = snapshot.hosts_with(answer.key, answer.value)
        right &= set(answer.asked)
        if answer.offered in right or not (answer.offered or right):
            continue
        yield Finding(
            finding.VIEW,
            f'{answer.scheduler} offered {answer.offered or "no host"} for '
            f'{answer.key}={answer.value}; the database has {sorted(right)}',
            during=(snapshot.at, snapshot.at),
        )


def no_host_is_in_two_zones(snapshot: Snapshot) -> Iterator[Finding]:
    zones = collections.defaultdict(set)
    for aggregate in snapshot.aggregates:
        zone = aggregate.metadata.get('availability_zone')
        for host in aggregate.hosts if zone else ():
            zones[host].add(zone)
    for host, names in zones.items():
        if len(names) > 1:
            yield Finding(finding.ZONES, f'{host} is in {len(names)} zones')


def no_host_was_in_two_zones(history: hist.History) -> Iterator[Finding]:
    """Find a host that two zones accepted at once, though it left later."""
    joins = [
        op
        for op in history.operations
        if op.kind == 'join-zone' and op.outcome == hist.SUCCEEDED
    ]
    for one, other in itertools.combinations(joins, 2):
        start = min(one.started, other.started)
        end = max(one.ended or start, other.ended or start)
        # A removal that reported a failure may still have happened.
        left = any(
            op.kind == 'leave-zone'
            and op.host == one.host
            and op.started <= end
            and (op.ended is None or op.ended >= start)
            for op in history.operations
        )
        if one.host == other.host and one.aggregate != other.aggregate:
            if not left:
                yield Finding(
                    finding.ZONES,
                    f'{one.aggregate} and {other.aggregate} both accepted '
                    f'{one.host} {one.request_ids + other.request_ids}',
                    during=(start, end),
                )


def placement_mirrors_membership(snapshot: Snapshot) -> Iterator[Finding]:
    for aggregate in snapshot.aggregates:
        mirrored = {
            host.name
            for host in snapshot.hosts
            if aggregate.uuid in host.placement_aggregates
        }
        for host in sorted(mirrored ^ set(aggregate.hosts)):
            side = 'placement' if host in mirrored else 'Nova'
            yield Finding(
                finding.MIRROR, f'only {side} has {host} in {aggregate.name}'
            )
