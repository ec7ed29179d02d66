"""The aggregates as the API database has them now, whatever fanouts said."""

from __future__ import annotations

import collections
import dataclasses
import hashlib

from nova import context as nova_context
from nova import objects
from nova.db.api import models
import sqlalchemy as sa

from nova_saferaces import metrics
from nova_saferaces.db import engine
from nova_saferaces.db.tables import MIRRORS

_AGGREGATES = models.Aggregate.__table__
_HOSTS = models.AggregateHost.__table__
_METADATA = models.AggregateMetadata.__table__

_ALL = sa.select(_AGGREGATES).order_by(_AGGREGATES.c.id)
_ALL_METADATA = sa.select(
    _METADATA.c.aggregate_id, _METADATA.c.key, _METADATA.c.value
).order_by(_METADATA.c.id)
_UNSYNCED = sa.select(MIRRORS.c.id).order_by(MIRRORS.c.id)
_MEMBERS = sa.select(_HOSTS.c.aggregate_id, _HOSTS.c.host).order_by(
    _HOSTS.c.id
)
# Membership is by far the longest table. Its rows are never updated and MySQL
# does not reuse ids while it runs; the checksum covers a restart.
_MEMBERS_DIGEST = sa.select(
    sa.func.count(),
    sa.func.sum(_HOSTS.c.id),
    sa.func.sum(
        sa.func.crc32(
            sa.func.concat_ws(':', _HOSTS.c.aggregate_id, _HOSTS.c.host)
        )
    ),
)


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """Never changed once made; the same object for as long as it is true."""

    #: What was read. Timestamps would miss a second change in one second.
    rows: object
    #: Of `rows`, for other processes to compare.
    digest: str
    by_id: dict[int, objects.Aggregate]
    #: Hosts that are in the same aggregates share one tuple.
    by_host: dict[str, tuple[objects.Aggregate, ...]]


class Watcher:
    def __init__(self) -> None:
        self._view = View(None, '', {}, {})

    def current(self) -> View:
        # Unlocked: a thread may store an older view over a newer one, but
        # each caller gets a view that it checked itself.
        known = self._view
        self._view = view = engine.read(lambda conn: _verified(conn, known))
        if view is not known and known.rows is not None:
            metrics.count(metrics.STALE_VIEW_CORRECTED)
        return view


def _verified(conn: sa.engine.Connection, known: View) -> View:
    def read(query: sa.Select) -> list[sa.Row]:
        return conn.execute(query).all()

    can_digest = engine.can_digest(conn)
    aggregates, metadata = read(_ALL), read(_ALL_METADATA)
    members = read(_MEMBERS_DIGEST if can_digest else _MEMBERS)
    # When placement's copy of a change is written, a new view is made too.
    # That ends the use of a provider index from before the change.
    unsynced = read(_UNSYNCED)
    rows = (aggregates, metadata, members, unsynced)
    if rows == known.rows:
        return known
    if can_digest:
        members = read(_MEMBERS)
    return _build(rows, aggregates, metadata, members)


def _build(
    rows: object,
    aggregates: list[sa.Row],
    metadata: list[sa.Row],
    members: list[sa.Row],
) -> View:
    hosts_of = collections.defaultdict(list)
    ids_of = collections.defaultdict(list)
    for aggregate_id, host in members:
        hosts_of[aggregate_id].append(host)
        ids_of[host].append(aggregate_id)
    metadata_of: dict[int, dict[str, str]] = collections.defaultdict(dict)
    for aggregate_id, key, value in metadata:
        metadata_of[aggregate_id][key] = value

    context = nova_context.get_admin_context()
    by_id = {}
    for row in aggregates:
        by_id[row.id] = objects.Aggregate._from_db_object(
            context,
            objects.Aggregate(),
            {
                **row._mapping,
                'hosts': hosts_of[row.id],
                'metadetails': metadata_of[row.id],
            },
        )
    shared: dict[tuple[int, ...], tuple[objects.Aggregate, ...]] = {}
    by_host = {}
    for host, ids in ids_of.items():
        key = tuple(sorted(set(ids) & by_id.keys()))
        if key not in shared:
            shared[key] = tuple(by_id[each] for each in key)
        by_host[host] = shared[key]
    digest = hashlib.sha256(repr(rows).encode()).hexdigest()
    return View(rows, digest, by_id, by_host)
