"""Three Galera nodes behind HAProxy."""

from concurrent import futures
import contextlib
import json
import threading
import unittest

from oslo_config import cfg
import sqlalchemy as sa

import lab
from lab import haproxy
from lab import mariadb
from lab import site
from lab import waiting
from nova_saferaces import conf
from nova_saferaces.db import galera
from tests.cloud import base
from tests.cloud import programs

WRITER, _, LAGGING = site.NODES
READ = 'SELECT COUNT(*) FROM projects'
WRITE = "UPDATE projects SET external_id = 'b'"


@contextlib.contextmanager
def lagging(cloud):
    with mariadb.connect(cloud.site, name=LAGGING) as connection:
        connection.query('FLUSH TABLES WITH READ LOCK')
        yield connection.cursor()


class CausalReadTest(unittest.TestCase):
    def test_a_statement_waits_for_a_node_that_lags_unless_told_not_to(self):
        spec = lab.Spec(ha=True, only=['mariadb'])
        cloud = self.enterContext(lab.Lab.create(base.ROOT / 'galera', spec))
        url = cloud.database_url('nova_api').replace(
            cloud.site.address('mariadb'), cloud.site.address(LAGGING)
        )
        engine = sa.create_engine(url)
        self.addCleanup(engine.dispose)
        sa.event.listen(engine, 'checkout', galera.on_checkout)
        conf.register(cfg.CONF)

        def read(**options):
            for name, value in options.items():
                cfg.CONF.set_override(name, value, 'saferaces')
            with engine.connect() as conn:
                for name in options:
                    cfg.CONF.clear_override(name, 'saferaces')
                return conn.exec_driver_sql(READ).scalar()

        def write():
            with engine.begin() as conn:
                return conn.exec_driver_sql(WRITE).rowcount

        def are_waiting():
            cursor.execute('SHOW PROCESSLIST')
            states = {row['Info']: row['State'] for row in cursor}
            # Without the wait for its node, the write would wait for the lock.
            return READ in states and 'lock' not in states.get(WRITE, 'lock')

        self.assertEqual(0, read())
        with futures.ThreadPoolExecutor() as pool, lagging(cloud) as cursor:
            cloud.sql('nova_api', "INSERT INTO projects SET external_id = 'a'")
            self.assertEqual(0, read(causal_reads=False))
            self.assertEqual(0, read(mode='shadow'))
            answers = [pool.submit(read), pool.submit(write)]
            waiting.until(are_waiting, 'the read and the write', 20)
        self.assertEqual([1, 1], [each.result() for each in answers])


@base.long_form_only
class HighlyAvailableTest(base.CloudTest):
    lab_name = 'ha'

    def test_preflight_names_the_setting_that_placement_needs(self):
        def galera_row():
            done = programs.run(
                self.lab,
                *('nova-saferaces', 'status', '--preflight', '-fjson'),
                f'--config-file={self.lab.nova_conf}',
            )
            (row,) = (
                r for r in json.loads(done.stdout) if r['Name'] == 'galera'
            )
            return row

        self.assertIn('wsrep_sync_wait = 1', galera_row()['Detail'])
        haproxy.reroute(self.lab.site, 'writer')
        self.lab.sql('mysql', 'SET GLOBAL wsrep_sync_wait = 1')
        self.addCleanup(
            self.lab.sql, 'mysql', 'SET GLOBAL wsrep_sync_wait = 0'
        )
        self.assertEqual('ok', galera_row()['State'])

    def test_the_api_answers_gets_while_another_schema_is_changed(self):
        alter = 'ALTER TABLE other.ports ADD COLUMN x INT'
        compute = self.lab.client('compute')
        compute.get('/flavors')  # Issuing its token is a write.

        def is_waiting():
            holder.execute('SHOW PROCESSLIST')
            return any(
                row['Info'] == alter and 'lock' in row['State']
                for row in holder
            )

        haproxy.reroute(self.lab.site, 'writer')
        with (
            futures.ThreadPoolExecutor() as pool,
            mariadb.connect(self.lab.site, name=WRITER) as connection,
        ):
            holder = connection.cursor()
            holder.execute('CREATE DATABASE other')
            holder.execute('CREATE TABLE other.ports (id INT PRIMARY KEY)')
            holder.execute('LOCK TABLES other.ports READ')
            pool.submit(self.lab.sql, 'other', alter)
            waiting.until(is_waiting, 'the change')
            for path in ('/flavors', '/servers', '/os-services'):
                self.assertEqual(200, compute.get(path).status_code)
            self.assertTrue(is_waiting())

    def test_the_probes_hold_with_writes_on_all_nodes_and_one_lagging(self):
        haproxy.reroute(self.lab.site, 'spread')
        over = threading.Event()

        def lag_again_and_again():
            for _ in range(2000):
                if over.wait(2):
                    return
                with lagging(self.lab):
                    over.wait(0.5)

        with futures.ThreadPoolExecutor() as pool:
            lag = pool.submit(lag_again_and_again)
            try:
                self.assert_probes_hold()
            finally:
                over.set()
        lag.result()
