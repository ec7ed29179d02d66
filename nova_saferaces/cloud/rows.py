"""Changes to Nova's own rows that apply only to the state they expect."""

from __future__ import annotations

from collections.abc import Callable, Sequence
import datetime
from typing import Any, Dict

from oslo_db import exception as db_exc
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces.cloud import servers
from nova_saferaces.cloud.cells import AllCells
from nova_saferaces.db import engine

#: In place of a cell's UUID.
API = 'api'

_TABLES = {
    table.name: table
    for table in (
        servers.INSTANCES,
        servers.MIGRATIONS,
        servers.BUILD_REQUESTS,
        servers.MAPPINGS,
    )
}

Values = Dict[str, Any]


def change(
    table: sa.Table, key: Values, before: Values | None, after: Values | None
) -> Values:
    """As it stands in the journal. None is a row that does not exist."""
    return {'table': table.name, 'key': key, 'before': before, 'after': after}


def as_values(row: sa.Row) -> Values:
    return {
        name: v.isoformat() if isinstance(v, datetime.datetime) else v
        for name, v in row._mapping.items()
    }


def write(
    every: AllCells,
    database: str,
    changes: Sequence[Values],
    also: Callable[[sa.Connection], None] | None = None,
) -> None:
    """Make all the changes, or none and raise ConcurrentChange.

    `also` is run after them, in the same transaction.
    """
    may_have_committed = False

    def work(conn: sa.engine.Connection) -> None:
        nonlocal may_have_committed
        for each in changes:
            if conn.execute(_statement(each)).rowcount != 1:
                raise errors.ConcurrentChange()
        if also:
            also(conn)
        may_have_committed = True

    try:
        if database == API:
            engine.write(work)
        else:
            every.write(database, work)
    except (db_exc.DBDuplicateEntry, errors.ConcurrentChange):
        # A second try meets the first, if only that one's reply was lost.
        if not (may_have_committed and are_made(every, database, changes)):
            raise errors.ConcurrentChange() from None


def are_made(
    every: AllCells, database: str, changes: Sequence[Values]
) -> bool:
    for each in changes:
        table = _table(each)
        # A whole row is known by its key.
        values = each['after'] if each['before'] and each['after'] else {}
        query = sa.select(table.c.id).where(
            *_matching(table, {**each['key'], **values})
        )
        found = (
            engine.rows(query)
            if database == API
            else every.rows(query, [database])
        )
        if bool(found) != (each['after'] is not None):
            return False
    return True


def _statement(each: Values) -> sa.Executable:
    table, before, after = _table(each), each['before'], each['after']
    if after is None:
        return table.delete().where(*_matching(table, each['key']))
    if before is None:
        return table.insert().values(_typed(table, after))
    expected = _matching(table, {**each['key'], **before})
    return table.update().where(*expected).values(_typed(table, after))


def _table(each: Values) -> sa.Table:
    if each['table'] not in _TABLES or not each['key']:
        raise errors.Failure(f'repair makes no such change to {each["table"]}')
    return _TABLES[each['table']]


def _matching(table: sa.Table, values: Values) -> list[sa.ColumnElement[bool]]:
    return [table.c[name] == value for name, value in values.items()]


def _typed(table: sa.Table, values: Values) -> Values:
    return {
        name: datetime.datetime.fromisoformat(value)
        if value and isinstance(table.c[name].type, sa.DateTime)
        else value
        for name, value in values.items()
    }
