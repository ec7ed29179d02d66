"""Changing how a connection reads fails no query, even on a dead one."""

import os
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


class CheckoutTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        conf.register(cfg.CONF)
        config = self.useFixture(config_fixture.Config(cfg.CONF))
        self.made = []
        self.pool = sa.pool.QueuePool(self.connect)
        sa.event.listen(self.pool, 'checkout', galera.on_checkout)
        first = self.pool.connect()
        self.known = first.info
        first.close()
        self.made[0].is_dropped = True
        config.config(causal_reads=False, group='saferaces')

    def connect(self):
        made = sqlite3.connect(':memory:', factory=_GaleraConnection)
        self.made.append(made)
        return made

    def test_a_dropped_connection_is_replaced(self):
        self.pool.connect().close()
        self.assertEqual(2, len(self.made))

    def test_nothing_is_sent_on_a_connection_of_the_parent_process(self):
        self.known['pid'] = os.getppid()
        self.pool.connect().close()
        self.assertEqual(1, len(self.made))
