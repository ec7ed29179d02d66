"""Short transactions on Nova's API database, and that database's clock."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
import threading
from typing import Any, TypeVar

from nova.db.api import api as api_db
from oslo_config import cfg
from oslo_db.sqlalchemy import enginefacade
import sqlalchemy as sa
from sqlalchemy.ext import compiler

from nova_saferaces.db import outages
from nova_saferaces.db import pool_limit

T = TypeVar('T')

# Within SQLite's oldest limit on bound parameters.
_CHUNK = 900

_together = threading.local()


@enginefacade.transaction_context_provider
class _Scope:
    """Keeps our transactions apart from any that the request has open."""


def is_configured() -> bool:
    """False in a cell's conductor that has no API database."""
    return bool(cfg.CONF.api_database.connection)


def read(work: Callable[[sa.engine.Connection], T]) -> T:
    conn = getattr(_together, 'conn', None)
    return work(conn) if conn else _read(work)


def read_together(reads: Callable[[], T]) -> T:
    """Run several reads in one transaction, since opening one costs the most.

    They see the database at one moment, and must be safe to run twice.
    """

    def work(conn: sa.engine.Connection) -> T:
        _together.conn = conn
        try:
            return reads()
        finally:
            _together.conn = None

    return _read(work)


def _read(work: Callable[[sa.engine.Connection], T]) -> T:
    def attempt() -> T:
        database = api_db.get_engine()
        with pool_limit.slot(database.pool), database.connect() as conn:
            return work(conn)

    return outages.ride_out(attempt)


def write(work: Callable[[sa.engine.Connection], T]) -> T:
    """Run `work` in a transaction. It must be safe to run twice."""

    def attempt() -> T:
        transaction = api_db.context_manager.writer.connection.using(_Scope())
        with pool_limit.slot(api_db.get_engine().pool), transaction as conn:
            return work(conn)

    return outages.ride_out(attempt, 'write')


def rows(query: sa.Select, **values: object) -> list[sa.Row]:
    """Building a statement costs more than running it, so those that every
    request needs are built once, and take `values`."""
    return read(lambda conn: conn.execute(query, values).fetchall())


def change(statement: sa.Executable, **values: object) -> int:
    """Run one statement and return how many rows it matched."""
    return write(lambda conn: conn.execute(statement, values).rowcount)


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
