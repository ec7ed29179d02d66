"""Whether the API database's user may do what the plugin does."""

from __future__ import annotations

from collections.abc import Iterable
import re

from nova.db.api import api as api_db
from oslo_db import exception as db_exc
import sqlalchemy as sa

from nova_saferaces import error_messages
from nova_saferaces.db import tables
from nova_saferaces.tools.status import report

_TO_CREATE = ('CREATE', 'INDEX', 'SELECT', 'INSERT', 'UPDATE', 'DELETE')
_GRANT = re.compile(r'GRANT (.+?) ON (?:\*|[`"](.+?)[`"])\.\* TO ')


def check(has_tables: bool) -> report.Row:
    with api_db.get_engine().connect() as conn:
        if not sa.inspect(conn).has_table('cell_mappings'):
            detail = "[api_database] connection is not to Nova's API database"
            return report.check('database', report.PROBLEM, detail)
        found = _try_writes(conn) if has_tables else _read_grants(conn)
    return report.check('database', *found)


def missing(grants: Iterable[str], database: str) -> list[str]:
    """The rights to create the tables that MySQL's SHOW GRANTS lacks."""
    held: set[str] = set()
    for grant in grants:
        found = _GRANT.match(grant)
        if found and (not found[2] or _covers(found[2], database)):
            held.update(found[1].split(', '))
    if 'ALL PRIVILEGES' in held:
        return []
    return [right for right in _TO_CREATE if right not in held]


def _covers(pattern: str, database: str) -> bool:
    wildcards = {'%': '.*', '_': '.'}
    regex = ''.join(
        wildcards.get(token) or re.escape(token[-1])
        for token in re.findall(r'\\?.', pattern)
    )
    return bool(re.fullmatch(regex, database))


def _try_writes(conn: sa.Connection) -> tuple[str, str]:
    try:
        tables.try_writes(conn)
    except db_exc.DBConnectionError:
        raise
    except (db_exc.DBError, sa.exc.DBAPIError) as error:
        cause = error_messages.of_database('the API database', error)
        return report.PROBLEM, cause
    return report.OK, "may write to the plugin's tables"


def _read_grants(conn: sa.Connection) -> tuple[str, str]:
    if conn.dialect.name not in ('mysql', 'mariadb'):
        return report.WARNING, f'rights are not checked on {conn.dialect.name}'
    grants = conn.execute(sa.text('SHOW GRANTS')).scalars().all()
    if lacking := missing(grants, conn.engine.url.database):
        return report.PROBLEM, (
            f'the user lacks {", ".join(lacking)} on the API database: grant '
            f'that, or run "nova-saferaces db sync" as one who has it'
        )
    return report.OK, "may create the plugin's tables"
