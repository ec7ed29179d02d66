"""Creates and upgrades our tables, however many workers try at once."""

from __future__ import annotations

from collections.abc import Iterator
import pathlib
from typing import NamedTuple
import weakref

from alembic import command
from alembic import config
from nova.db.api import api as api_db
from oslo_db import exception as db_exc
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db import outages
from nova_saferaces.db import tables

LOG = logging.getLogger(__name__)

HEAD = '0002'
#: The oldest on which a service is protected. It only records no decisions.
ENOUGH = '0001'
VERSION_TABLE = 'saferaces_alembic_version'

_VERSIONS = f'table {VERSION_TABLE}'
_ready: weakref.WeakSet[sa.Engine] = weakref.WeakSet()


class _Missing(NamedTuple):
    name: str
    #: None if it cannot simply be created again, as for a column or a key.
    definition: sa.Table | sa.Index | None = None


def ensure() -> None:
    """Upgrade on first need; after that, cost nothing."""
    if not engine.is_configured():
        raise errors.SchemaNotReady('[api_database] connection is not set')
    database = api_db.get_engine()
    if database not in _ready:
        try:
            upgrade()
        except errors.SchemaNotReady as error:
            if not _lacks_only_decisions():
                raise
            LOG.warning('nova-saferaces records no decisions: %s', error)
        _ready.add(database)


def is_available() -> bool:
    """As `ensure`, but False in a conductor that has no API database."""
    if engine.is_configured():
        ensure()
    return engine.is_configured()


def upgrade() -> list[str]:
    """Create or complete the tables. Returns what had gone missing."""
    lost: list[str] = []
    try:
        found = version() or ''
        lost = _check_what_is_lost(found)
        # A newer schema only adds to ours, so a rollback keeps working.
        if found >= HEAD and not lost:
            return []
        _create_lease_table()
        with leases.hold('schema'):
            if (version() or '') < HEAD:
                engine.write(_migrate)
            engine.write(_recreate)
    except db_exc.DBConnectionError:
        raise  # Nova's WSGI module knows to retry this one.
    except (*outages.ERRORS, errors.LeaseTimeout) as error:
        raise errors.SchemaNotReady(
            f'cannot create {", ".join(lost) or "its tables"} '
            f'({error_messages.of_database("the API database", error)}); run '
            f'"nova-saferaces db sync" as a database user who may create '
            f'tables'
        ) from error
    if found < HEAD:
        return []  # Another worker may have been half way.
    LOG.warning('Recreated what was missing: %s', ', '.join(lost))
    return lost


def missing() -> list[str]:
    """What the tables lack; nothing if they were never created."""
    return [part.name for part in engine.read(_find_missing)]


def version() -> str | None:
    return engine.read(_read_version)


def has_decisions() -> bool:
    return (version() or '') > ENOUGH


def _lacks_only_decisions() -> bool:
    try:
        return ENOUGH <= (version() or '') < HEAD and not missing()
    except outages.ERRORS:
        return False


def _read_version(conn: sa.engine.Connection) -> str | None:
    if not sa.inspect(conn).has_table(VERSION_TABLE):
        return None
    table = sa.table(VERSION_TABLE, sa.column('version_num'))
    return conn.execute(sa.select(table.c.version_num)).scalar()


def _check_what_is_lost(found_version: str) -> list[str]:
    """Name what is missing, or raise if we cannot make it."""
    lost = engine.read(_find_missing)
    names = [part.name for part in lost]
    lacks = f'the API database lacks {", ".join(names)}'
    if lost and found_version > HEAD:
        raise errors.SchemaNotReady(
            f'{lacks}; run "nova-saferaces db sync" of the release that made '
            f'schema {found_version}'
        )
    if any(p.definition is None and p.name != _VERSIONS for p in lost):
        raise errors.SchemaNotReady(
            f'{lacks}; restore that, or stop the services, drop the damaged '
            f'table and run "nova-saferaces db sync"'
        )
    return names


def _find_missing(conn: sa.engine.Connection) -> list[_Missing]:
    inspector = sa.inspect(conn)
    present = set(inspector.get_table_names())
    if present.isdisjoint([VERSION_TABLE, *tables.METADATA.tables]):
        return []
    lost = [] if VERSION_TABLE in present else [_Missing(_VERSIONS)]
    is_current = (_read_version(conn) or '') > ENOUGH
    for table in (
        tables.METADATA.sorted_tables if is_current else tables.ESSENTIAL
    ):
        if table.name in present:
            lost += _missing_from(table, inspector)
        else:
            lost.append(_Missing(f'table {table.name}', table))
    return lost


def _missing_from(
    table: sa.Table, inspector: sa.Inspector
) -> Iterator[_Missing]:
    columns = {each['name'] for each in inspector.get_columns(table.name)}
    for column in table.c:
        if column.name not in columns:
            yield _Missing(f'column {column}')
    key = inspector.get_pk_constraint(table.name)['constrained_columns']
    if set(key) != set(table.primary_key.columns.keys()):
        yield _Missing(f'the primary key of {table.name}')
    indexed = [i['column_names'] for i in inspector.get_indexes(table.name)]
    for index in table.indexes:
        if index.columns.keys() not in indexed:
            yield _Missing(f'index {index.name}', index)


def _recreate(conn: sa.engine.Connection) -> None:
    for part in _find_missing(conn):
        if part.definition is not None:
            part.definition.create(conn)


def _create_lease_table() -> None:
    try:
        engine.write(lambda conn: tables.LEASES.create(conn, checkfirst=True))
    except outages.ERRORS:
        name = tables.LEASES.name
        if not engine.read(lambda conn: sa.inspect(conn).has_table(name)):
            raise


def _migrate(conn: sa.engine.Connection) -> None:
    scripts = str(pathlib.Path(__file__).with_name('migrations'))
    settings = config.Config()
    settings.set_main_option('script_location', scripts.replace('%', '%%'))
    settings.attributes.update(connection=conn, version_table=VERSION_TABLE)
    command.upgrade(settings, HEAD)
