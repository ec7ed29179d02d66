"""What the cloud's databases and schedulers say at one moment."""

from __future__ import annotations

import collections
import dataclasses
import functools
from typing import Dict

Resources = Dict[str, int]

MOVING = frozenset(
    'accepted queued preparing running pre-migrating migrating '
    'post-migrating confirming reverting'.split()
)


@dataclasses.dataclass
class Host:
    name: str
    capacity: Resources
    # Whether its service is enabled and not forced down.
    usable: bool = True
    placement_aggregates: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Server:
    """A server that is not deleted, or a build request for one."""

    uuid: str
    vm_state: str
    host: str | None
    resources: Resources
    task_state: str | None = None
    name: str = ''
    buried: bool = False
    # The message of its last fault, or the name of that exception.
    fault: str = ''
    fault_id: int | None = None


@dataclasses.dataclass
class Migration:
    uuid: str
    server: str
    kind: str
    status: str
    source: str | None


@dataclasses.dataclass
class Event:
    """An event of a server's latest action."""

    server: str
    name: str
    finished: bool


@dataclasses.dataclass
class Allocation:
    consumer: str
    host: str
    resources: Resources
    consumer_exists: bool = True


@dataclasses.dataclass
class Aggregate:
    uuid: str
    name: str
    hosts: list[str]
    metadata: dict[str, str]


@dataclasses.dataclass
class Answer:
    """The host a scheduler chose among ``asked`` for one metadata item."""

    scheduler: str
    key: str
    value: str
    asked: list[str]
    offered: str | None


@dataclasses.dataclass
class Snapshot:
    at: float = 0.0
    hosts: list[Host] = dataclasses.field(default_factory=list)
    servers: list[Server] = dataclasses.field(default_factory=list)
    migrations: list[Migration] = dataclasses.field(default_factory=list)
    allocations: list[Allocation] = dataclasses.field(default_factory=list)
    aggregates: list[Aggregate] = dataclasses.field(default_factory=list)
    # The rest is known only of a cloud at rest.
    events: list[Event] = dataclasses.field(default_factory=list)
    answers: list[Answer] = dataclasses.field(default_factory=list)
    # The subjects that the audit reported with no grace, and with its own.
    audited: list[str] = dataclasses.field(default_factory=list)
    audited_by_default: list[str] = dataclasses.field(default_factory=list)
    # Whether every conductor and some scheduler is protected.
    recovering: bool = False
    # When what is wrong with it last changed.
    changed: float = 0.0

    @functools.cached_property
    def by_uuid(self) -> dict[str, Server]:
        return {server.uuid: server for server in self.servers}

    @functools.cached_property
    def _moves(self) -> dict[str | None, list[Migration]]:
        moves: dict[str | None, list[Migration]] = {}
        for migration in self.migrations:
            moves.setdefault(migration.server, []).append(migration)
        return moves

    def moves_of(self, server: str | None) -> list[Migration]:
        """Its migrations, oldest first."""
        return self._moves.get(server, [])

    @functools.cached_property
    def holdings(self) -> dict[str, dict[str, Resources]]:
        """What each consumer holds on each host."""
        held: dict[str, dict[str, Resources]] = {}
        for each in self.allocations:
            held.setdefault(each.consumer, {})[each.host] = each.resources
        return held

    @functools.cached_property
    def busy(self) -> set[str]:
        """The servers that Nova has not finished working on."""
        moving = {m.server for m in self.migrations if m.status in MOVING}
        waiting = {m.server for m in self.migrations if m.status == 'finished'}
        return {
            server.uuid
            for server in self.servers
            if server.task_state
            or server.vm_state in ('building', 'deleted')
            or server.uuid in moving
            # An offload and a confirmation each end in two writes.
            or (server.vm_state == 'shelved_offloaded' and server.host)
            or (server.vm_state == 'resized' and server.uuid not in waiting)
        }

    @functools.cached_property
    def free(self) -> dict[str, Resources]:
        """What is left on each host; below zero if overcommitted."""
        left = {h.name: collections.Counter(h.capacity) for h in self.hosts}
        for allocation in self.allocations:
            left[allocation.host].subtract(allocation.resources)
        return {name: dict(amounts) for name, amounts in left.items()}

    def hosts_with_room(self, wanted: Resources) -> list[str]:
        return [
            host.name
            for host in self.hosts
            if host.usable
            and all(
                self.free[host.name].get(name, 0) >= amount
                for name, amount in wanted.items()
            )
        ]

    def hosts_with(self, key: str, value: str) -> set[str]:
        return {
            host
            for aggregate in self.aggregates
            if aggregate.metadata.get(key) == value
            for host in aggregate.hosts
        }
