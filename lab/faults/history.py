"""What a run asked of the cloud, and what it did to it meanwhile."""

from __future__ import annotations

import dataclasses

SUCCEEDED = 'succeeded'
# The API said no, or gave no answer and started nothing.
REJECTED = 'rejected'
FAILED = 'failed'
UNFINISHED = 'unfinished'

# What a fault can do to a cast.
LOSE = 'lose'
DELAY = 'delay'
LATE = 'late'


@dataclasses.dataclass
class Operation:
    """One request's effect on one server, or on one aggregate."""

    kind: str
    started: float
    server: str | None = None
    ended: float | None = None
    # When the server was last seen to change.
    progressed: float = 0.0
    outcome: str = UNFINISHED
    status: int | None = None
    # Of each request for it that got an answer.
    request_ids: list[str] = dataclasses.field(default_factory=list)
    reason: str = ''
    # Where the server ran afterwards, or the host that was added or removed.
    host: str | None = None
    aggregate: str | None = None
    migrations: list[str] = dataclasses.field(default_factory=list)
    # The rest is for boots.
    count: int = 1
    group: str | None = None
    policy: str | None = None
    project: str | None = None
    quota: int | None = None


@dataclasses.dataclass
class Fault:
    kind: str
    started: float
    # When its victim was back in service.
    ended: float | None = None
    # The victim's role, and which one it was.
    role: str = ''
    detail: str = ''
    # How many processes, calls or messages it struck.
    hits: int = 0


@dataclasses.dataclass
class FailedCall:
    """A placement call whose caller saw a server error or no reply."""

    at: float
    caller: str
    request: str
    uuids: list[str]
    # Of the API request on whose behalf it was made.
    request_id: str = ''


@dataclasses.dataclass
class Cast:
    """A message that carried an operation, and that a fault struck."""

    at: float
    fate: str
    name: str
    request: str
    released: float | None = None

    def is_held(self, now: float) -> bool:
        """Or released so lately that its effects may be yet to come."""
        if self.fate == LOSE:
            return False
        return self.released is None or now < self.released + 5


@dataclasses.dataclass
class Fence:
    """The recovery ended this request's action on this server."""

    at: float
    server: str
    request: str
    action: str


@dataclasses.dataclass
class Refusal:
    """A conductor did not let a handler begin, because of a fence."""

    event: str
    server: str
    request: str


@dataclasses.dataclass
class GuestStart:
    at: float
    kind: str
    host: str
    server: str
    request: str


@dataclasses.dataclass
class Room:
    """From ``at`` on, this many hosts had ample room for any flavor."""

    at: float
    hosts: int


@dataclasses.dataclass
class Phase:
    """From ``at`` on, the cloud was stock, mixed or protected."""

    at: float
    name: str


@dataclasses.dataclass
class History:
    seed: int = 0
    rolling: bool = False
    operations: list[Operation] = dataclasses.field(default_factory=list)
    faults: list[Fault] = dataclasses.field(default_factory=list)
    failed_calls: list[FailedCall] = dataclasses.field(default_factory=list)
    casts: list[Cast] = dataclasses.field(default_factory=list)
    fences: list[Fence] = dataclasses.field(default_factory=list)
    refusals: list[Refusal] = dataclasses.field(default_factory=list)
    guest_starts: list[GuestStart] = dataclasses.field(default_factory=list)
    room: list[Room] = dataclasses.field(default_factory=list)
    phases: list[Phase] = dataclasses.field(default_factory=list)

    def of_server(self, uuid: str | None) -> list[Operation]:
        """Find a server's operations by its UUID or a migration's."""
        found = (
            op
            for op in self.operations
            if uuid and (op.server == uuid or uuid in op.migrations)
        )
        return sorted(found, key=lambda op: op.started)

    def least_room(self, start: float, end: float) -> int:
        before = [r.hosts for r in self.room if r.at <= start][-1:] or [0]
        during = [r.hosts for r in self.room if start < r.at <= end]
        return min(before + during)

    def phases_between(self, start: float, end: float) -> set[str]:
        before = [p.name for p in self.phases if p.at <= start][-1:]
        during = [p.name for p in self.phases if start < p.at <= end]
        return set(before + during)
