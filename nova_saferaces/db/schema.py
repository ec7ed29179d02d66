"""Creates and upgrades our tables, however many workers try at once."""

from __future__ import annotations

import pathlib
from typing import Any
import weakref

from alembic import command
from alembic import config
from nova.db.api import api as api_db
from oslo_db import exception as db_exc
import sqlalchemy as sa

from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db import tables

HEAD = '0001'
VERSION_TABLE = 'saferaces_alembic_version'

_ERRORS = (db_exc.DBError, sa.exc.SQLAlchemyError)
_ready: weakref.WeakSet[Any] = weakref.WeakSet()


class NotReady(Exception):
    """The tables are missing and this process cannot create them."""


def ensure() -> None:
    """Upgrade on first need; after that, cost nothing."""
    if not engine.is_configured():
        raise NotReady('[api_database] connection is not set')
    database = api_db.get_engine()
    if database not in _ready:
        upgrade()
        _ready.add(database)


def is_available() -> bool:
    """As `ensure`, but False in a conductor that has no API database."""
    if engine.is_configured():
        ensure()
    return engine.is_configured()


def upgrade() -> None:
    try:
        # A newer schema only adds to ours, so a rollback keeps working.
        if (version() or '') >= HEAD:
            return
        _create_lease_table()
        with leases.hold('schema'):
            if (version() or '') < HEAD:
                engine.write(_migrate)
    except db_exc.DBConnectionError:
        raise  # Nova's WSGI module knows to retry this one.
    except (*_ERRORS, leases.Timeout) as error:
        raise NotReady(
            f'cannot create its tables in the API database '
            f'({str(error).splitlines()[0]}); run "nova-saferaces db sync" '
            f'as a database user who may create tables'
        ) from error


def version() -> str | None:
    def read(conn: sa.engine.Connection) -> str | None:
        if not sa.inspect(conn).has_table(VERSION_TABLE):
            return None
        table = sa.table(VERSION_TABLE, sa.column('version_num'))
        return conn.execute(sa.select(table.c.version_num)).scalar()

    return engine.read(read)


def _create_lease_table() -> None:
    try:
        engine.write(lambda conn: tables.LEASES.create(conn, checkfirst=True))
    except _ERRORS:
        name = tables.LEASES.name
        if not engine.read(lambda conn: sa.inspect(conn).has_table(name)):
            raise


def _migrate(conn: sa.engine.Connection) -> None:
    scripts = str(pathlib.Path(__file__).with_name('migrations'))
    settings = config.Config()
    settings.set_main_option('script_location', scripts.replace('%', '%%'))
    settings.attributes.update(connection=conn, version_table=VERSION_TABLE)
    command.upgrade(settings, HEAD)
