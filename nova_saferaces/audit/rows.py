"""Changes to Nova's own rows that apply only to the state they expect."""

from __future__ import annotations

from collections.abc import Sequence
import datetime
from typing import Any

from oslo_db import exception as db_exc
import sqlalchemy as sa

from nova_saferaces import causes
from nova_saferaces.audit import records
from nova_saferaces.audit.cloud import Cloud
from nova_saferaces.claims import allocations
from nova_saferaces.claims import servers
from nova_saferaces.db import engine

#: In place of a cell's UUID.
API = 'api'

_TABLES = {
    table.name: table
    for table in (
        servers.INSTANCES,
        servers.MIGRATIONS,
        records.BUILD_REQUESTS,
        records.MAPPINGS,
    )
}

Values = dict[str, Any]


def change(
    table: sa.Table, key: Values, before: Values | None, after: Values | None
) -> Values:
    """As it stands in the journal. None is a row that does not exist."""
    return {'table': table.name, 'key': key, 'before': before, 'after': after}


def reverse(changes: Sequence[Values]) -> list[Values]:
    return [
        {**each, 'before': each['after'], 'after': each['before']}
        for each in reversed(changes)
    ]


def as_values(row: Any) -> Values:
    return {
        name: v.isoformat() if isinstance(v, datetime.datetime) else v
        for name, v in row._mapping.items()
    }


def write(cloud: Cloud, database: str, changes: Sequence[Values]) -> None:
    """Make all the changes, or none and raise Changed."""

    def work(conn: sa.engine.Connection) -> None:
        for each in changes:
            if conn.execute(_statement(**each)).rowcount != 1:
                raise allocations.Changed()

    try:
        if database == API:
            engine.write(work)
        else:
            cloud.cells.write(database, work)
    except db_exc.DBDuplicateEntry:
        raise allocations.Changed() from None


def _statement(
    table: str, key: Values, before: Values | None, after: Values | None
) -> Any:
    if table not in _TABLES or not key:
        raise causes.Failure(f'repair makes no such change to table {table}')
    target = _TABLES[table]

    def typed(values: Values) -> Values:
        return {
            name: datetime.datetime.fromisoformat(value)
            if value and isinstance(target.c[name].type, sa.DateTime)
            else value
            for name, value in values.items()
        }

    def matches(values: Values) -> list[Any]:
        return [target.c[name] == v for name, v in typed(values).items()]

    if after is None:
        return target.delete().where(*matches(key))
    if before is None:
        return target.insert().values(typed(after))
    return (
        target.update().where(*matches({**key, **before})).values(typed(after))
    )
