"""Makes database statements fail as MariaDB and Galera make them fail."""

import sys

import fixtures
from nova.db.api import api as api_db
from oslo_db import exception as db_exc
import sqlalchemy as sa

from nova_saferaces.db import engine
from nova_saferaces.db import outages


def _operational(code, text):
    return sa.exc.OperationalError('', {}, Exception(code, text))


def read_only():
    """oslo.db has no exception of its own for this."""
    return _operational(1290, 'The server is running with --read-only')


def not_ready():
    return db_exc.DBConnectionError(_operational(1047, 'WSREP is not ready'))


def deadlock():
    return db_exc.DBDeadlock(_operational(1213, 'Deadlock found'))


def lost_connection():
    return db_exc.DBConnectionError(_operational(2013, 'Lost connection'))


class OurTransactions(fixtures.Fixture):
    """Calls `hook(name, attempt)` in place of each try at one of ours.

    The name is that of the lines of ours that led to it.
    """

    def _setUp(self):
        self.hook = lambda name, attempt: attempt()
        real = outages.ride_out

        def ride_out(work, *args):
            name = tuple(_our_callers())
            if not name:
                return real(work, *args)
            return real(lambda: self.hook(name, work), *args)

        self.useFixture(
            fixtures.MockPatchObject(outages, 'ride_out', ride_out)
        )


def _our_callers():
    frame = sys._getframe()
    while frame:
        module = frame.f_globals.get('__name__', '')
        if module.startswith('nova_saferaces.') and module != engine.__name__:
            yield f'{module[len("nova_saferaces.") :]}:{frame.f_lineno}'
        frame = frame.f_back


class Writer(fixtures.Fixture):
    """Refuses everyone's writes to the API database while `error` is set."""

    def _setUp(self):
        self.error = None
        self.refusals = 0
        database = api_db.get_engine()
        sa.event.listen(database, 'before_execute', self._check)
        self.addCleanup(
            sa.event.remove, database, 'before_execute', self._check
        )

    def _check(self, conn, statement, multiparams, params, options):
        error = self.error
        if error and getattr(statement, 'is_dml', False):
            self.refusals += 1
            raise error()
