"""Changing how a connection reads fails no query, even on a dead one."""

import sqlite3

from oslo_config import cfg
from oslo_config import fixture as config_fixture
import sqlalchemy as sa
import testtools

from nova_saferaces import conf
from nova_saferaces.db import galera


class _Cursor(sqlite3.Cursor):
    def execute(self, statement, *args):
        if self.connection.is_dropped:
            raise sqlite3.OperationalError('server has gone away')
        if statement.startswith('SHOW'):
            return super().execute(
                "SELECT 'wsrep_on', 'ON' UNION SELECT 'wsrep_sync_wait', '0'"
            )
        if statement.startswith('SET SESSION'):
            return self
        return super().execute(statement, *args)


class _GaleraConnection(sqlite3.Connection):
    is_dropped = False

    def get_server_info(self):
        return 'MariaDB'

    def cursor(self):
        return super().cursor(_Cursor)


class DroppedConnectionTest(testtools.TestCase):
    def test_it_is_replaced(self):
        conf.register(cfg.CONF)
        config = self.useFixture(config_fixture.Config(cfg.CONF))
        made = []

        def connect():
            made.append(sqlite3.connect(':memory:', factory=_GaleraConnection))
            return made[-1]

        pool = sa.pool.QueuePool(connect)
        sa.event.listen(pool, 'checkout', galera.on_checkout)
        pool.connect().close()
        made[0].is_dropped = True
        config.config(causal_reads=False, group='saferaces')

        pool.connect().close()

        self.assertEqual(2, len(made))
