"""Creating the plugin's tables, on MariaDB."""

import secrets

from lab import ini
from lab import waiting
from lab.trials import duplicates
from nova_saferaces.db import schema
from nova_saferaces.db import tables
from tests.cloud import base
from tests.cloud import programs

TABLES = {*tables.METADATA.tables, schema.VERSION_TABLE}


class TablesTest(base.CloudTest):
    def tables(self, database='nova_api'):
        rows = self.lab.sql(database, "SHOW TABLES LIKE 'saferaces%'")
        return {name for row in rows for name in row.values()}

    def drop_tables(self, database='nova_api'):
        for table in self.tables(database):
            self.lab.sql(database, f'DROP TABLE {table}')

    def test_many_workers_create_them_at_the_same_moment(self):
        self.lab.sql('mysql', 'CREATE DATABASE scratch')
        self.addCleanup(self.lab.sql, 'mysql', 'DROP DATABASE scratch')
        config = self.lab.site.etc / 'scratch.conf'
        url = self.lab.database_url('scratch')
        ini.write(config, {'api_database': {'connection': url}})

        for _ in range(base.TRIALS):
            self.drop_tables('scratch')
            done = programs.run(
                self.lab,
                'python',
                '-m',
                'tests.cloud.create_tables',
                16,
                f'--config-file={config}',
            )

            self.assertEqual(0, done.returncode, done.stderr)
            self.assertEqual(TABLES, self.tables('scratch'))
            self.assertEqual(
                [{'version_num': schema.HEAD}],
                self.lab.sql(
                    'scratch', f'SELECT * FROM {schema.VERSION_TABLE}'
                ),
            )

    @base.long_form_only
    def test_a_user_without_ddl_rights_needs_db_sync(self):
        self.override(
            {'api_database': {'connection': self.url_without_ddl_rights()}},
            *self.control,
        )
        self.drop_tables()

        self.lab.start('scheduler-1', wait=False)
        waiting.until(lambda: not self.lab.pids('scheduler-1'), 'an exit', 120)

        self.assertIn('nova-saferaces db sync', self.log('scheduler-1'))
        self.assertNotIn('Traceback', self.log('scheduler-1'))
        self.assertEqual(set(), self.tables())

        synced = programs.run(
            self.lab,
            'nova-saferaces',
            'db',
            'sync',
            f'--config-file={self.lab.nova_conf}',
        )
        self.assertEqual(0, synced.returncode, synced.stderr)
        self.assertEqual(TABLES, self.tables())

        self.lab.start(*self.control)
        self.assert_holds(duplicates.at_once, trials=1)
        self.assert_builds()

    @base.long_form_only
    def test_a_user_who_may_not_write_is_refused(self):
        url = self.url_without_ddl_rights('SELECT, INSERT, UPDATE')
        self.override({'api_database': {'connection': url}}, 'conductor-1')

        self.lab.start('conductor-1', wait=False)
        waiting.until(lambda: not self.lab.pids('conductor-1'), 'an exit', 120)

        self.assertIn('DELETE command denied', self.log('conductor-1'))

    def url_without_ddl_rights(self, rights='SELECT, INSERT, UPDATE, DELETE'):
        password = secrets.token_hex(16)
        self.lab.sql(
            'mysql',
            f'GRANT {rights} ON nova_api.* '
            "TO runtime@'127.0.0.1' IDENTIFIED BY %s",
            password,
        )
        self.addCleanup(self.lab.sql, 'mysql', "DROP USER runtime@'127.0.0.1'")
        address = self.lab.site.address('mariadb')
        return f'mysql+pymysql://runtime:{password}@{address}/nova_api'
