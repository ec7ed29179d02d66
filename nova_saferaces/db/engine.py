"""Short transactions on Nova's API database, and that database's clock."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, MutableMapping
import contextlib
import os
import threading
from typing import Any, TypeVar
import weakref

from nova.db.api import api as api_db
from oslo_config import cfg
from oslo_db.sqlalchemy import enginefacade
import sqlalchemy as sa
from sqlalchemy.ext import compiler

from nova_saferaces import threads
from nova_saferaces.db import outages

T = TypeVar('T')

# Within SQLite's oldest limit on bound parameters.
_CHUNK = 900
# After so many seconds a caller goes ahead, so that slow ones block nobody.
_SLOT_WAIT = 0.25

_shared: threads.Current[sa.Connection] = threads.Current()


@enginefacade.transaction_context_provider
class _Scope:
    """Keeps our transactions apart from any that the request has open."""


def is_configured() -> bool:
    """False in a cell's conductor that has no API database."""
    return bool(cfg.CONF.api_database.connection)


def read(work: Callable[[sa.engine.Connection], T]) -> T:
    conn = _shared.get()
    return work(conn) if conn else _read(work)


def read_together(reads: Callable[[], T]) -> T:
    """Run several reads in one transaction, since opening one costs the most.

    They see the database at one moment, and must be safe to run twice.
    """

    def work(conn: sa.engine.Connection) -> T:
        with _shared.set(conn):
            return reads()

    return _read(work)


def _read(work: Callable[[sa.engine.Connection], T]) -> T:
    def attempt() -> T:
        database = api_db.get_engine()
        with _slot(database.pool), database.connect() as conn:
            return work(conn)

    return outages.ride_out(attempt)


def write(work: Callable[[sa.engine.Connection], T]) -> T:
    """Run `work` in a transaction. It must be safe to run twice."""

    def attempt() -> T:
        transaction = api_db.context_manager.writer.connection.using(_Scope())
        with _slot(api_db.get_engine().pool), transaction as conn:
            return work(conn)

    return outages.ride_out(attempt, 'write')


class _Slots:
    def __init__(self, count: int) -> None:
        self.pid = os.getpid()
        self.free = threading.Semaphore(count)
        #: Whether a wait has run out since a slot was last given up.
        self.are_stuck = False


_slots: MutableMapping[sa.pool.Pool, _Slots] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _slot(pool: sa.pool.Pool) -> Iterator[None]:
    """Wait briefly until one of the pool's open connections is free.

    The pool closes any others after one transaction, and opening one, with its
    TLS set-up, costs as much as dozens of statements.
    """
    if not isinstance(pool, sa.pool.QueuePool) or not pool.size():
        yield
        return
    slots = _slots.get(pool)
    # The threads that had slots at a fork are gone.
    if slots is None or slots.pid != os.getpid():
        slots = _slots[pool] = _Slots(pool.size())
    if not slots.free.acquire(timeout=0 if slots.are_stuck else _SLOT_WAIT):
        slots.are_stuck = True
        yield
        return
    try:
        yield
    finally:
        slots.are_stuck = False
        slots.free.release()


def rows(query: sa.Select, **values: object) -> list[sa.Row]:
    """Building a statement costs more than running it, so those that every
    request needs are built once, and take `values`."""
    return read(lambda conn: conn.execute(query, values).fetchall())


def change(statement: sa.Executable, **values: object) -> int:
    """Run one statement and return how many rows it matched."""
    return write(lambda conn: conn.execute(statement, values).rowcount)


def can_digest(conn: sa.engine.Connection) -> bool:
    """Whether the database has CRC32 and CONCAT_WS."""
    return conn.dialect.name in ('mysql', 'mariadb')


def many(name: str) -> sa.BindParameter:
    """Stands for a list that is given when the statement is run."""
    return sa.bindparam(name, expanding=True)


def chunks(values: Iterable[T], size: int = _CHUNK) -> Iterator[list[T]]:
    listed = list(values)
    for start in range(0, len(listed), size):
        yield listed[start : start + size]


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


class Now(sa.sql.expression.FunctionElement):
    """Milliseconds since 1970 by the database's clock, in any time zone."""

    type = sa.BigInteger()
    inherit_cache = True


@compiler.compiles(Now, 'mysql')
@compiler.compiles(Now, 'mariadb')
def _mysql_now(*args: Any, **kwargs: Any) -> str:
    return (
        "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000)"
    )


@compiler.compiles(Now, 'postgresql')
def _postgresql_now(*args: Any, **kwargs: Any) -> str:
    return 'CAST(EXTRACT(EPOCH FROM CLOCK_TIMESTAMP()) * 1000 AS BIGINT)'


@compiler.compiles(Now, 'sqlite')
def _sqlite_now(*args: Any, **kwargs: Any) -> str:
    return "CAST((JULIANDAY('now') - 2440587.5) * 86400000 AS INTEGER)"
