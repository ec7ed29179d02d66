"""Rules about who holds what in placement."""

from __future__ import annotations

from collections.abc import Iterator

from lab.faults.checker import finding
from lab.faults.checker.finding import Finding
from lab.faults.snapshot import MOVING
from lab.faults.snapshot import Server
from lab.faults.snapshot import Snapshot

# How a conductor words the end of a build that it will send to no host.
_GIVEN_UP = ('No valid host', 'Exceeded maximum number of retries', 'Quota')


def servers_hold_their_own(snapshot: Snapshot) -> Iterator[Finding]:
    for server in snapshot.servers:
        yield from _check_server(snapshot, server)


def _check_server(snapshot: Snapshot, server: Server) -> Iterator[Finding]:
    evacuations = [
        m for m in snapshot.moves_of(server.uuid) if m.kind == 'evacuation'
    ]
    # The source of an evacuation stays claimed until that host restarts.
    sources = {
        m.source for m in evacuations if m.status in MOVING | {'done'}
    } - {server.host}
    held = {
        host: resources
        for host, resources in snapshot.holdings.get(server.uuid, {}).items()
        if host not in sources
    }
    state = f'{server.vm_state} on {server.host or "no host"}, holds {held}'

    evacuating = any(m.status in MOVING for m in evacuations)
    if len(held) > (2 if evacuating else 1):
        # A failed evacuation leaves a second host without claiming twice.
        rule = finding.HOLDS_OWN if evacuations else finding.DOUBLED
        yield Finding(rule, state, server.uuid)
    elif server.uuid in snapshot.busy:
        return
    elif server.host:
        if held != {server.host: server.resources}:
            twice = {name: 2 * n for name, n in server.resources.items()}
            doubled = held == {server.host: twice}
            rule = finding.DOUBLED if doubled else finding.HOLDS_OWN
            yield Finding(rule, state, server.uuid)
    elif held:
        given_up = server.buried or (
            server.vm_state == 'error' and server.fault.startswith(_GIVEN_UP)
        )
        rule = finding.NEVER_BUILT if given_up else finding.LEFT_BEHIND
        yield Finding(rule, state, server.uuid)


def migrations_hold_their_source(snapshot: Snapshot) -> Iterator[Finding]:
    for migration in snapshot.migrations:
        server = snapshot.by_uuid.get(migration.server)
        if server is None or server.uuid in snapshot.busy:
            continue
        held = snapshot.holdings.get(migration.uuid, {})
        state = f'its {migration.status} {migration.kind} holds {held}'
        if migration.status == 'finished':
            if migration.source not in held:
                yield Finding(finding.HOLDS_OWN, state, server.uuid)
        elif held:
            yield Finding(finding.LEFT_BEHIND, state, server.uuid)


def the_deleted_hold_nothing(snapshot: Snapshot) -> Iterator[Finding]:
    known = set(snapshot.by_uuid)
    known.update(m.uuid for m in snapshot.migrations if m.server in known)
    for consumer, held in snapshot.holdings.items():
        if consumer not in known:
            yield Finding(
                finding.LEFT_BEHIND, f'is gone, holds {held}', consumer
            )


def usage_has_a_consumer(snapshot: Snapshot) -> Iterator[Finding]:
    for allocation in snapshot.allocations:
        if not allocation.consumer_exists:
            yield Finding(
                finding.NO_CONSUMER,
                f'uses {allocation.host} but has no consumer record',
                allocation.consumer,
            )


def no_host_is_overcommitted(snapshot: Snapshot) -> Iterator[Finding]:
    for host, free in snapshot.free.items():
        for name, amount in free.items():
            if amount < 0:
                yield Finding(
                    finding.OVERCOMMIT, f'{host} is {-amount} {name} short'
                )


def check(snapshot: Snapshot) -> Iterator[Finding]:
    yield from servers_hold_their_own(snapshot)
    yield from migrations_hold_their_source(snapshot)
    yield from the_deleted_hold_nothing(snapshot)
    yield from usage_has_a_consumer(snapshot)
    yield from no_host_is_overcommitted(snapshot)
