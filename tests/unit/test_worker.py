"""What tests print stays out of the results and off the terminal."""

import os
import pathlib
import subprocess
import sys

import fixtures
import testtools

ROOT = pathlib.Path(__file__).parents[2]
NOISY = """
import atexit, logging, os, unittest

print('NOISE on import')
atexit.register(print, 'NOISE on exit')

def make_noise(word):
    print(word, 'printed')
    logging.error('%s logged', word)
    os.system(f'echo {word} from a child')
    # The byte with which a subunit packet begins.
    os.write(1, b'\\xb3 is no packet')

class Noisy(unittest.TestCase):
    def test_a_pass(self):
        make_noise('NOISE')

    def test_b_failure(self):
        make_noise('CLUE')
        self.fail()
"""


class WorkerTest(testtools.TestCase):
    def stestr(self, source, *arguments):
        directory = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        (directory / 'test_it.py').write_text(source)
        done = subprocess.run(
            [
                *(sys.executable, '-m', 'stestr', '--test-path=.'),
                *('run', '--serial', *arguments),
            ],
            cwd=directory,
            env={
                **os.environ,
                'PYTHON': f'{sys.executable} -m tests.worker',
                'PYTHONPATH': str(ROOT),
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, done.stdout

    def test_a_passing_run_shows_nothing_that_was_printed(self):
        code, shown = self.stestr(NOISY, 'a_pass')
        self.assertEqual(0, code, shown)
        self.assertIn('Passed: 1', shown)
        self.assertNotIn('NOISE', shown)

    def test_a_failure_shows_what_it_printed_and_no_more(self):
        code, shown = self.stestr(NOISY)
        self.assertEqual(1, code, shown)
        self.assertIn('Failed: 1', shown)
        for how in ('printed', 'logged', 'from a child'):
            self.assertIn(f'CLUE {how}', shown)
        self.assertNotIn('\0', shown)
        self.assertNotIn('NOISE', shown)

    def test_a_module_that_cannot_be_imported_is_named(self):
        code, shown = self.stestr('import no_such_module', 'anything')
        self.assertNotEqual(0, code)
        self.assertIn("No module named 'no_such_module'", shown)
