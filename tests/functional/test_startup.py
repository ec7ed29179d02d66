"""What services and commands make of damaged tables, rights and settings."""

import contextlib
import functools
import pathlib

import fixtures
from nova.db.api import api as api_db
from oslo_config import cfg
import sqlalchemy as sa

from nova_saferaces.coordination import resend_topic
from nova_saferaces.db import engine
from nova_saferaces.db import schema
from nova_saferaces.db import tables
from nova_saferaces.scheduler import memory
from tests.functional import base
from tests.functional import commands
from tests.functional import test_loading

BINARIES = test_loading.Starting.BINARIES


class StartUpTestCase(test_loading.LoadingTestCase):
    HOSTS = 0


class DamagedTables(StartUpTestCase):
    def damage(self, *statements):
        for statement in statements:
            engine.change(sa.text(statement))
        schema._ready.clear()

    def assert_status_names(self, name):
        result = commands.run('status', '--preflight')
        (row,) = [row for row in result.rows if row['Name'] == 'schema']
        self.assertEqual((1, 'problem'), (result.code, row['State']))
        self.assertIn(name, row['Detail'])

    def test_db_sync_recreates_any_table_or_index(self):
        for lost in (
            *(f'table {name}' for name in tables.METADATA.tables),
            'index saferaces_claims_state_idx',
        ):
            self.damage(f'DROP {lost}')
            self.assert_status_names(lost)

            result = commands.sync()

            self.assertEqual(0, result.code)
            self.assertIn(f'Recreated {lost}', result.errors[-1])
            self.assertEqual([], schema.missing())

    def test_so_does_a_service_that_starts(self):
        self.damage('DROP TABLE saferaces_claims')
        self.start_scheduler('another')
        self.assertEqual([], schema.missing())
        self.assertIn('WARNING', *self.logged('missing: table saferaces_cla'))

        self.damage(f'DROP TABLE {schema.VERSION_TABLE}')
        self.assert_status_names(schema.VERSION_TABLE)
        self.start_scheduler('a-third')
        self.assertEqual(schema.HEAD, schema.version())

    def test_what_cannot_be_recreated_is_named_everywhere(self):
        self.damage(
            'DROP TABLE saferaces_mirrors',
            'CREATE TABLE saferaces_mirrors (id, aggregate_uuid, created_at)',
        )
        lost = (
            'column saferaces_mirrors.host, '
            'the primary key of saferaces_mirrors'
        )
        self.assert_status_names(lost)
        result = commands.sync()
        self.assertEqual(2, result.code)
        self.assertIn(lost, result.errors[-1])
        for binary in BINARIES:
            self.assertIn(lost, self.refusal(binary))

    def test_a_newer_releases_table_is_left_to_that_release(self):
        self.damage(
            f"UPDATE {schema.VERSION_TABLE} SET version_num = '9999'",
            'DROP TABLE saferaces_mirrors',
        )
        self.assertIn('made schema 9999', self.refusal('nova-conductor'))


class Rights(StartUpTestCase):
    @contextlib.contextmanager
    def failing(self, start, code, text):
        """Have statements that start so fail with this error of MySQL's."""

        def fail(conn, cursor, statement, *args):
            if statement.startswith(start):
                error = Exception(code, text)
                raise sa.exc.OperationalError(statement, None, error)

        database = api_db.get_engine()
        sa.event.listen(database, 'before_cursor_execute', fail)
        try:
            yield
        finally:
            sa.event.remove(database, 'before_cursor_execute', fail)

    def test_a_user_who_may_not_write_stops_every_service(self):
        for binary, start in zip(
            BINARIES,
            (
                'INSERT INTO saferaces_claims',
                'UPDATE saferaces_leases',
                'DELETE FROM saferaces_mirrors',
            ),
        ):
            text = f'{start.split()[0]} command denied'
            with self.failing(start, 1142, text):
                self.assertIn(text, self.refusal(binary))

    def test_a_database_that_is_read_only_does_not(self):
        announced = resend_topic.announced()
        with self.failing('INSERT INTO saferaces_', 1290, 'is read-only'):
            scheduler = self.start_scheduler('another')
        self.assertIn('read-only', *self.logged('cannot check its rights'))

        scheduler.manager._announce_topic(None)
        self.assertGreater(resend_topic.announced(), announced)


class Settings(StartUpTestCase):
    def test_each_service_warns_of_a_setting_that_nova_ignores(self):
        path = pathlib.Path(self.useFixture(fixtures.TempDir()).path, 'conf')
        path.write_text('[saferaces]\nlease_trem = hunter2\n')
        self.flags(config_file=[str(path)])

        self.start_scheduler('another')
        self.start_service('conductor', 'another')

        lines = self.logged('lease_trem is not an option: did you mean lease_')
        self.assertEqual(2, len(lines))
        self.assertIn('WARNING', lines[0])
        self.assertEqual([], self.logged('hunter2'))

        path.unlink()
        self.start_scheduler('a-third')
        self.assertEqual(3, len(self.logged('protects this scheduler')))

    def test_a_refusal_does_not_quote_an_indented_line(self):
        self.useFixture(
            fixtures.EnvironmentVariable(
                'OS_SAFERACES__LEASE_TERM', '10\npassword = hunter2'
            )
        )
        cfg.CONF.clear_override('lease_term', 'saferaces')
        message = self.refusal('nova-conductor')
        self.assertIn('bad value for [saferaces] lease_term', message)
        self.assertNotIn('hunter2', message)


class MemoryTuning(base.Cloud):
    HOSTS = 0

    def tuned(self, **options):
        calls = []
        for name in ('share_one_arena', 'collect_less_often'):
            self.patch(memory, name, functools.partial(calls.append, name))
        self.restart_schedulers(**options)
        return calls

    def test_a_scheduler_tunes_malloc_and_then_the_collector(self):
        self.assertEqual(
            ['share_one_arena', 'collect_less_often'], self.tuned()
        )

    def test_it_can_be_turned_off(self):
        self.assertEqual([], self.tuned(tune_memory=False))
