"""The claim journal: what each request decided, written before placement.

Placement says what a server holds. The journal adds what placement cannot:
which request claimed it, the answer that request was given, and that the
compute host has not reported the claim yet.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
import dataclasses
import json
from typing import Any

import sqlalchemy as sa

from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db.tables import CLAIMS
from nova_saferaces.db.tables import LEASES

#: About to be written to placement, or written with an unknown outcome.
#: No caller has been told.
PENDING = 'pending'
#: Written and checked; the compute host has not taken it up.
CLAIMED = 'claimed'
#: Taken up, or over. Kept to answer duplicates.
SETTLED = 'settled'
#: Nobody waits for the request any more; whatever it claims is to be freed.
ABANDONED = 'abandoned'


@dataclasses.dataclass(frozen=True)
class Facts:
    """Stored as JSON. New fields need defaults; unknown ones are ignored."""

    #: Names the request. See `claims.request`.
    key: str
    shape: str
    is_move: bool
    #: Whether Nova had a record of the server.
    tracked: bool
    #: The server's host and newest migration when the request was made.
    source: str | None = None
    epoch: str | None = None
    #: Providers that the server or its migration held before the request.
    kept: Sequence[str] = ()
    #: The entry is about a failed migration that may still hold its source.
    hand_back: bool = False
    host: str | None = None
    nodename: str | None = None
    node_uuid: str | None = None
    #: Amounts by provider and resource class.
    claim: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    group: str | None = None
    #: What the server takes from a host state. See `claims.demand`.
    demand: dict[str, Any] = dataclasses.field(default_factory=dict)


_FACT_NAMES = {field.name for field in dataclasses.fields(Facts)}


@dataclasses.dataclass(frozen=True)
class Entry:
    write_id: str
    instance_uuid: str
    state: str
    facts: Facts
    #: The Selection objects of the reply, as JSON.
    answer: str | None = None
    age: float = 0
    writer_is_alive: bool = True

    @property
    def id(self) -> tuple[str, str]:
        return self.write_id, self.instance_uuid


def add(entries: Sequence[Entry], held: Sequence[leases.Lease] = ()) -> None:
    """Record one write's entries, provided that the leases are still ours."""
    values = [
        {
            'write_id': entry.write_id,
            'instance_uuid': entry.instance_uuid,
            'state': entry.state,
            'lease_name': held[0].name if held else '',
            'lease_owner': held[0].owner if held else '',
            'facts': json.dumps(vars(entry.facts)),
            'answer': entry.answer,
        }
        for entry in entries
    ]

    def insert(conn: sa.engine.Connection) -> None:
        for lease in held:
            lease.check(conn)
        written = sa.select(CLAIMS.c.write_id).where(
            CLAIMS.c.write_id == entries[0].write_id
        )
        # There already if a commit's reply was lost.
        if conn.execute(written.limit(1)).first() is None:
            now = conn.execute(sa.select(engine.Now())).scalar()
            times = {'created_at': now, 'swept_at': now}
            conn.execute(CLAIMS.insert(), [{**v, **times} for v in values])

    engine.write(insert)


def confirm(entries: Iterable[Entry], held: Sequence[leases.Lease]) -> None:
    """Mark entries claimed, provided that the leases are still ours."""
    matches = _matches(entries)

    def update(conn: sa.engine.Connection) -> None:
        for lease in held:
            lease.check(conn)
        for match in matches:
            conn.execute(CLAIMS.update().where(match).values(state=CLAIMED))

    engine.write(update)


def set_state(entries: Iterable[Entry], state: str) -> None:
    for match in _matches(entries):
        engine.change(CLAIMS.update().where(match).values(state=state))


def mark_swept(entries: Iterable[Entry]) -> None:
    for match in _matches(entries):
        update = CLAIMS.update().where(match)
        engine.change(update.values(swept_at=engine.Now()))


def remove(entries: Iterable[Entry]) -> None:
    for match in _matches(entries):
        engine.change(CLAIMS.delete().where(match))


def of_servers(instance_uuids: Collection[str]) -> list[Entry]:
    return [
        entry
        for chunk in engine.chunks(instance_uuids)
        for entry in _select(CLAIMS.c.instance_uuid.in_(chunk), answers=True)
    ]


def open_or_newer_than(seconds: float) -> list[Entry]:
    cutoff = engine.Now() - engine.milliseconds(seconds)
    # Two queries, so that each can use its index.
    ids = sa.union(
        _ids().where(CLAIMS.c.state.in_((PENDING, CLAIMED))),
        _ids().where(CLAIMS.c.created_at > cutoff),
    ).subquery()
    return _select(
        sa.and_(
            CLAIMS.c.write_id == ids.c.write_id,
            CLAIMS.c.instance_uuid == ids.c.instance_uuid,
        )
    )


def due_for_sweep() -> list[Entry]:
    """Entries that may hide a dead claim, less often as they age."""
    waited = engine.Now() - CLAIMS.c.swept_at
    age_when_swept = CLAIMS.c.swept_at - CLAIMS.c.created_at
    return _select(
        sa.and_(
            CLAIMS.c.state.in_((PENDING, ABANDONED)),
            waited * 4 >= age_when_swept,
        )
    )


def purge(older_than: float, claimed_older_than: float) -> None:
    def older(seconds: float) -> Any:
        cutoff = engine.Now() - engine.milliseconds(seconds)
        return CLAIMS.c.created_at < cutoff

    remove(
        _select(
            sa.and_(
                older(older_than),
                sa.or_(CLAIMS.c.state != CLAIMED, older(claimed_older_than)),
            )
        )
    )


def _ids() -> Any:
    return sa.select(CLAIMS.c.write_id, CLAIMS.c.instance_uuid)


def _matches(entries: Iterable[Entry]) -> list[Any]:
    by_write: dict[str, list[str]] = {}
    for entry in entries:
        by_write.setdefault(entry.write_id, []).append(entry.instance_uuid)
    return [
        sa.and_(
            CLAIMS.c.write_id == write_id, CLAIMS.c.instance_uuid.in_(chunk)
        )
        for write_id, instance_uuids in by_write.items()
        for chunk in engine.chunks(instance_uuids)
    ]


def _select(condition: Any, answers: bool = False) -> list[Entry]:
    writer = sa.and_(
        LEASES.c.name == CLAIMS.c.lease_name,
        LEASES.c.owner == CLAIMS.c.lease_owner,
        LEASES.c.expires_at > engine.Now(),
    )
    query = (
        sa.select(
            CLAIMS.c.write_id,
            CLAIMS.c.instance_uuid,
            CLAIMS.c.state,
            CLAIMS.c.facts,
            CLAIMS.c.answer if answers else sa.null().label('answer'),
            (engine.Now() - CLAIMS.c.created_at).label('age'),
            LEASES.c.name.label('lease'),
        )
        .select_from(CLAIMS.outerjoin(LEASES, writer))
        .where(condition)
        .order_by(CLAIMS.c.created_at)
    )
    return [
        Entry(
            row.write_id,
            row.instance_uuid,
            row.state,
            _facts(row.facts),
            row.answer,
            row.age / 1000,
            row.lease is not None,
        )
        for row in engine.rows(query)
    ]


def _facts(text: str) -> Facts:
    stored = json.loads(text)
    return Facts(**{name: stored[name] for name in _FACT_NAMES & set(stored)})
