"""What every command shares: its output, exit codes and error lines."""

import csv
import io
import json
import pathlib
import re
import subprocess
import sys
import sysconfig
import types

import fixtures
from oslo_db import exception as db_exc
import sqlalchemy as sa
import testtools

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces.cmd import base
from nova_saferaces.cmd import db
from nova_saferaces.compat import releases

PROGRAM = pathlib.Path(sysconfig.get_path('scripts'), 'nova-saferaces')
CELLS = ['=1+1', ' @a', '-2', -2, 'a,"b"\n', '\x1b[2J', ['x', 'y'], None]


def run(action, *arguments, cells=CELLS):
    class Probe(base.Lister):
        wrap_at = 50

        def configure(self, arguments):
            pass

        def take_action(self, parsed_args):
            action(self)
            return ['Cell', 'Other'], [[cell, 0] for cell in cells]

    app = types.SimpleNamespace(stdout=io.StringIO(), stderr=io.StringIO())
    options = types.SimpleNamespace(config=[], debug=False, verbose_level=1)
    command = Probe(app, options)
    code = command.run(command.get_parser('probe').parse_args(arguments))
    return code, app.stdout.getvalue(), app.stderr.getvalue()


class OutputTest(testtools.TestCase):
    def test_json_keeps_values_and_csv_keeps_them_text(self):
        _, text, _ = run(id, '--format=json')
        self.assertEqual(CELLS, [row['Cell'] for row in json.loads(text)])

        _, text, _ = run(id, '--format=csv')
        cells = [row['Cell'] for row in csv.DictReader(io.StringIO(text))]
        self.assertEqual(["'=1+1", "' @a", "'-2", '-2', 'a,"b"\n'], cells[:5])
        self.assertEqual(['x, y', ''], cells[6:])

        self.assertNotIn('\x1b', text + run(id)[1])

    def test_a_column_of_numbers_with_gaps_is_sorted(self):
        for form in ('table', 'csv', 'value'):
            code, text, _ = run(
                id, f'-f{form}', '--sort-column=Cell', cells=[30, None, 4, 200]
            )
            numbers = re.findall(r'[1-9]\d*', text)
            self.assertEqual((0, ['4', '30', '200']), (code, numbers))

    def test_a_nova_that_is_too_old_is_refused(self):
        self.useFixture(
            fixtures.MockPatchObject(releases, 'OLDEST_SUPPORTED', 99)
        )
        command = db.Sync(None, None)

        error = self.assertRaises(errors.Failure, command.configure, [])

        self.assertIn('older than Nova 99', str(error))

    def test_exit_codes(self):
        def find(command):
            command.found = True

        def find_in_part(command):
            find(command)
            command.partial('cell2 is down')

        def fail(command):
            raise ValueError('bad rabbit://nova:p@ss@mq/\nand more')

        self.assertEqual((0, ''), run(id)[::2])
        self.assertEqual((1, ''), run(find)[::2])
        self.assertEqual(
            (2, 'nova-saferaces: this result is partial: cell2 is down\n'),
            run(find_in_part)[::2],
        )
        self.assertEqual(
            (2, '', 'nova-saferaces: ValueError: bad rabbit://nova:***@mq/\n'),
            run(fail),
        )

    def test_database_errors_name_the_cause_and_no_password(self):
        def line(wrapper, *args):
            error = sa.exc.OperationalError('SELECT 1', (), Exception(*args))
            return error_messages.of_database('it', wrapper(error))

        self.assertEqual(
            'it refused access: Denied', line(db_exc.DBError, 1045, 'Denied')
        )
        self.assertEqual(
            "it is unreachable: No server on '***@db'",
            line(db_exc.DBConnectionError, 2003, "No server on 'word@db'"),
        )


class ProgramTest(testtools.TestCase):
    def test_it_takes_no_reply_queue_of_a_services(self):
        path = pathlib.Path(self.useFixture(fixtures.TempDir()).path, 'a.conf')
        path.write_text('[oslo_messaging_rabbit]\nuse_queue_manager = true')
        # A transport connects only once it is used.
        script = (
            'import sys; from nova_saferaces.cmd import base; '
            'base.load_config(sys.argv[1:]); from nova import rpc; '
            'driver = rpc.create_transport("rabbit://")._driver; '
            'print(getattr(driver, "_q_manager", None))'
        )
        shown = subprocess.check_output(
            [sys.executable, '-Wignore', '-c', script, f'--config-file={path}']
        )
        self.assertEqual(b'None\n', shown)

    def test_with_no_command_it_shows_help_and_opens_no_prompt(self):
        for options in ([], ['--config-file=nova.conf']):
            shown = subprocess.check_output(
                [PROGRAM, *options], stdin=subprocess.DEVNULL, text=True
            )
            self.assertIn('Commands:', shown)

    def test_bad_input_gives_one_line(self):
        directory = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        url = (
            f'mysql+pymysql://u:hunter2@localhost/a?unix_socket={directory}/s'
        )
        section = '[api_database]\n'
        for text, cause in {
            f'{section}connection = {url}': 'API database is unreachable',
            f'{section}connection = x://u:a$hunter2@b': 'a plain $ as $$',
            f'{section}password hunter2': 'line 2: No ',
            f'\ufeff{section}': 'byte order mark',
        }.items():
            path = directory / 'nova.conf'
            path.write_text(text, encoding='utf-8')

            done = subprocess.run(
                [PROGRAM, '--config-file', path, 'db', 'sync'],
                capture_output=True,
                text=True,
                timeout=300,
            )

            self.assertEqual((2, ''), (done.returncode, done.stdout))
            (line,) = done.stderr.splitlines()
            self.assertIn(cause, line)
            self.assertNotIn('hunter2', line)
