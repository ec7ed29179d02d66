"""The claim journal: what each request decided, written before placement.

Placement says what a server holds. The journal adds what placement cannot:
which request claimed it, the answer that request was given, and that the
compute host has not reported the claim yet.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
import dataclasses
import functools
import json
import operator
from typing import Any

import sqlalchemy as sa

from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db.tables import CLAIMS
from nova_saferaces.db.tables import LEASES

#: About to be written to placement, or written with an unknown outcome.
#: No caller has been told.
PENDING = 'pending'
#: Written and checked; the compute host has not reported it.
CLAIMED = 'claimed'
#: Reported, or over. Kept to answer duplicates.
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
    #: The lease without which its writer cannot confirm it.
    lease_name: str = ''

    @property
    def id(self) -> tuple[str, str]:
        return self.write_id, self.instance_uuid


def _query(condition: sa.ColumnElement, answers: bool = False) -> sa.Select:
    writer = sa.and_(
        LEASES.c.name == CLAIMS.c.lease_name,
        LEASES.c.owner == CLAIMS.c.lease_owner,
        LEASES.c.expires_at > engine.Now(),
    )
    return (
        sa.select(
            CLAIMS.c.write_id,
            CLAIMS.c.instance_uuid,
            CLAIMS.c.state,
            CLAIMS.c.facts,
            CLAIMS.c.answer if answers else sa.null().label('answer'),
            (engine.Now() - CLAIMS.c.created_at).label('age'),
            LEASES.c.name.label('live_lease'),
            CLAIMS.c.lease_name,
            CLAIMS.c.created_at,
        )
        .select_from(CLAIMS.outerjoin(LEASES, writer))
        .where(condition)
    )


def _is_open_or_new() -> sa.ColumnElement:
    cutoff = engine.Now() - sa.bindparam('max_age', type_=sa.BigInteger)
    is_open = sa.or_(CLAIMS.c.state == PENDING, CLAIMS.c.state == CLAIMED)
    ids = sa.select(CLAIMS.c.write_id, CLAIMS.c.instance_uuid)
    # Two queries, so that each can use its index.
    found = sa.union(
        ids.where(is_open), ids.where(CLAIMS.c.created_at > cutoff)
    ).subquery()
    return sa.and_(
        CLAIMS.c.write_id == found.c.write_id,
        CLAIMS.c.instance_uuid == found.c.instance_uuid,
    )


_OF_WRITE = CLAIMS.c.write_id == sa.bindparam('write')
_OF_SERVERS = CLAIMS.c.instance_uuid.in_(engine.many('servers'))
_BY_SERVER = _query(_OF_SERVERS, answers=True)
_OPEN_OR_NEW = _query(_is_open_or_new())
_NOW_AND_WRITTEN = sa.select(engine.Now(), sa.exists().where(_OF_WRITE))
_INSERT = CLAIMS.insert()
_UPDATE = CLAIMS.update().where(_OF_WRITE, _OF_SERVERS)
_DELETE = CLAIMS.delete().where(_OF_WRITE, _OF_SERVERS)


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
        write = {'write': entries[0].write_id}
        now, is_written = conn.execute(_NOW_AND_WRITTEN, write).one()
        # The rows exist if an earlier try committed but lost its reply.
        if not is_written:
            times = {'created_at': now, 'swept_at': now}
            conn.execute(_INSERT, [{**v, **times} for v in values])

    engine.write(insert)


def set_state(
    entries: Iterable[Entry], state: str, held: Sequence[leases.Lease] = ()
) -> None:
    """Change the entries' state, provided that the leases are still ours."""
    # In one order, so that two callers cannot deadlock.
    matches = _matches(sorted(entries, key=lambda entry: entry.id))

    def update(conn: sa.engine.Connection) -> None:
        for lease in held:
            lease.check(conn)
        for match in matches:
            conn.execute(_UPDATE, {**match, 'state': state})

    if matches:
        engine.write(update)


def mark_swept(entries: Iterable[Entry]) -> None:
    for match in _matches(entries):
        engine.change(_UPDATE.values(swept_at=engine.Now()), **match)


def remove(entries: Iterable[Entry]) -> None:
    for match in _matches(entries):
        engine.change(_DELETE, **match)


def of_servers(instance_uuids: Collection[str]) -> list[Entry]:
    return [
        entry
        for chunk in engine.chunks(instance_uuids)
        for entry in _entries(_BY_SERVER, servers=chunk)
    ]


def open_or_newer_than(seconds: float) -> list[Entry]:
    return _entries(_OPEN_OR_NEW, max_age=engine.milliseconds(seconds))


def due_for_sweep() -> list[Entry]:
    """Entries that may hide a dead claim, less often as they age."""
    waited = engine.Now() - CLAIMS.c.swept_at
    age_when_swept = CLAIMS.c.swept_at - CLAIMS.c.created_at
    return _select(
        CLAIMS.c.state.in_((PENDING, ABANDONED)), waited * 4 >= age_when_swept
    )


def purge(older_than: float, claimed_older_than: float) -> None:
    def older(seconds: float) -> sa.ColumnElement:
        cutoff = engine.Now() - engine.milliseconds(seconds)
        return CLAIMS.c.created_at < cutoff

    is_over = sa.or_(CLAIMS.c.state != CLAIMED, older(claimed_older_than))
    remove(_select(older(older_than), is_over))


def _matches(entries: Iterable[Entry]) -> list[dict[str, object]]:
    by_write: dict[str, list[str]] = {}
    for entry in entries:
        by_write.setdefault(entry.write_id, []).append(entry.instance_uuid)
    return [
        {'write': write_id, 'servers': chunk}
        for write_id, instance_uuids in by_write.items()
        for chunk in engine.chunks(instance_uuids)
    ]


def _select(*conditions: sa.ColumnElement) -> list[Entry]:
    return _entries(_query(sa.and_(*conditions)))


def _entries(query: sa.Select, **values: object) -> list[Entry]:
    """Oldest first. Sorted here, as MariaDB would use a table on disk."""
    rows = sorted(engine.rows(query, **values), key=operator.itemgetter(-1))
    return [
        Entry(
            write,
            uuid,
            state,
            _facts(facts),
            answer,
            age / 1000,
            bool(live),
            lease,
        )
        for write, uuid, state, facts, answer, age, live, lease, _ in rows
    ]


# Every request reads each recent entry several times.
@functools.lru_cache(maxsize=2048)
def _facts(text: str) -> Facts:
    stored = json.loads(text)
    return Facts(**{name: stored[name] for name in _FACT_NAMES & set(stored)})
