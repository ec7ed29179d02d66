"""The record of what happened to each server's scheduling requests.

Nothing depends on it. A thread writes it a moment later, so it can neither
slow a request nor fail one.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
import json
import threading
import time
from typing import Any, NamedTuple
import uuid

from oslo_config import cfg
from oslo_db import exception as db_exc
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import error_messages
from nova_saferaces.db import engine
from nova_saferaces.db import outages
from nova_saferaces.db.tables import DECISIONS

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

#: The kinds of record. All but the first have only a `text` in their details.
DECISION, RESEND, UNANSWERED, RECOVERY, COMPARISON = KINDS = (
    'decision',
    'resend',
    'unanswered',
    'recovery',
    'shadow',
)

_PAUSE = 1
_MOST_WAITING = 10000
_BATCH = 200
_DAY = 86400


class Record(NamedTuple):
    id: str
    kind: str
    created_at: int
    request_id: str
    instance_uuid: str
    verdict: str | None
    details: dict[str, Any]


_waiting: collections.deque[Record] = collections.deque(maxlen=_MOST_WAITING)
_flushing = threading.Lock()
_has_writer = threading.Lock()
_last_failure: str | None = None


def add(
    kind: str,
    request_id: str,
    instance_uuid: str,
    details: dict[str, Any],
    verdict: str | None = None,
) -> None:
    if not (CONF.saferaces.decision_days and engine.is_configured()):
        return
    now = engine.milliseconds(time.time())
    details = {**details, 'service': CONF.host}
    _waiting.append(
        Record(
            uuid.uuid4().hex,
            kind,
            now,
            request_id[:64],
            instance_uuid,
            verdict and verdict[:191],
            details,
        )
    )
    _start_writer()


def tell(kind: str, request_id: str, uuids: Iterable[str], text: str) -> None:
    for instance_uuid in uuids:
        add(kind, request_id, instance_uuid, {'text': text})


def flush() -> None:
    """Never raises. What an outage holds up stays for the next time."""
    global _last_failure
    with _flushing, outages.not_waiting():
        while _waiting:
            count = min(len(_waiting), _BATCH)
            batch = [_waiting.popleft() for _ in range(count)]
            try:
                _write(batch)
                _last_failure = None
            except Exception as error:
                failure = error_messages.describe(error)
                if failure != _last_failure:
                    LOG.warning('Cannot record decisions: %s', failure)
                _last_failure = failure
                if isinstance(
                    error, (db_exc.DBConnectionError, db_exc.DBDeadlock)
                ):
                    _waiting.extendleft(reversed(batch))
                    return


def forget() -> None:
    """For the end of a test, whose databases go away."""
    with _flushing:
        _waiting.clear()


def _write(batch: list[Record]) -> None:
    ids = DECISIONS.c.id.in_([each.id for each in batch])

    def insert(conn: sa.Connection, written: Iterable[str] = ()) -> None:
        rows = [
            {**each._asdict(), 'details': json.dumps(each.details)}
            for each in batch
            if each.id not in written
        ]
        if rows:
            conn.execute(DECISIONS.insert(), rows)

    try:
        engine.write(insert)
    except db_exc.DBDuplicateEntry:  # An earlier try lost its reply.
        found = {
            r.id for r in engine.rows(sa.select(DECISIONS.c.id).where(ids))
        }
        engine.write(lambda conn: insert(conn, found))


def _start_writer() -> None:
    if _waiting and _has_writer.acquire(blocking=False):
        try:
            threading.Thread(target=_write_soon, daemon=True).start()
        except RuntimeError:  # The process has no thread to spare.
            _has_writer.release()


def _write_soon() -> None:
    try:
        time.sleep(_PAUSE)
        flush()
    finally:
        _has_writer.release()
    _start_writer()


def newest(count: int, **equal: str) -> list[Record]:
    """Those whose columns have these values, oldest first."""
    query = sa.select(DECISIONS).filter_by(**equal)
    query = query.order_by(DECISIONS.c.created_at.desc()).limit(count)
    return [
        Record(**{**row._mapping, 'details': json.loads(row.details)})
        for row in reversed(engine.rows(query))
    ]


def count_verdicts() -> list[sa.Row]:
    """Each verdict, how often it was given, and when first."""
    c = DECISIONS.c
    query = sa.select(c.verdict, sa.func.count(), sa.func.min(c.created_at))
    return engine.rows(query.where(c.kind == COMPARISON).group_by(c.verdict))


def purge() -> None:
    """Each kind has its own limit, so that none crowds the others out."""
    at = DECISIONS.c.created_at
    too_old = engine.milliseconds(
        time.time() - CONF.saferaces.decision_days * _DAY
    )
    for kind in KINDS:
        its = sa.select(DECISIONS.c.id).filter_by(kind=kind)
        surplus = its.with_only_columns(at).order_by(at.desc()).limit(1)
        surplus = surplus.offset(CONF.saferaces.max_decisions)
        cutoff = max([too_old, *(row[0] for row in engine.rows(surplus))])
        while rows := engine.rows(its.where(at <= cutoff).limit(_BATCH)):
            ids = DECISIONS.c.id.in_([row.id for row in rows])
            engine.change(DECISIONS.delete().where(ids))
