"""stestr's worker, with the subunit stream out of the tests' reach.

stestr reads results from a worker's standard output, where Nova also logs
between tests. A line that lands inside a packet fails the run. Here all that
tests, threads and child processes print goes to a file, which is shown only
with a test that fails.

tox.ini names this module in $PYTHON, to which stestr appends
"-m stestr.subunit_runner.run" and that module's arguments.
"""

import faulthandler
import fcntl
import os
import sys
import tempfile

from stestr.subunit_runner import program
from stestr.subunit_runner import run
import subunit

# A subunit packet holds 4 MiB.
MOST_BYTES_SHOWN = 2**20


class Results(subunit.StreamResultToBytes):
    """Attaches to a failure what was printed since its test began."""

    def __init__(self, stream, printed):
        super().__init__(stream)
        self._printed = printed

    def status(self, test_id=None, test_status=None, **fields):
        if test_status == 'inprogress':
            self._take_printed()
        elif test_status == 'fail':
            super().status(
                test_id=test_id,
                file_name='printed',
                file_bytes=self._take_printed().encode(),
                mime_type='text/plain;charset=utf8',
                eof=True,
            )
        super().status(test_id=test_id, test_status=test_status, **fields)

    def _take_printed(self):
        sys.__stdout__.flush()
        sys.__stderr__.flush()
        self._printed.seek(0)
        printed = self._printed.read()
        self._printed.truncate(0)
        return printed[-MOST_BYTES_SHOWN:].decode(errors='replace')


def main(arguments, stream, printed):
    class Runner(run.SubunitTestRunner):
        def _list(self, test):
            results = Results(stream, printed)
            test_ids, errors = program.list_test(test)
            for test_id in test_ids:
                results.status(test_id, 'exists')
            return results, errors

    program.TestProgram(module=None, argv=arguments, testRunner=Runner)


if __name__ == '__main__':
    # Scripts under test read $PYTHON too.
    os.environ.pop('PYTHON', None)
    terminal = open(os.dup(2), 'w')  # noqa: SIM115
    faulthandler.enable(terminal)
    with open(os.dup(1), 'wb') as stream:  # noqa: SIM117
        with tempfile.TemporaryFile(buffering=0) as printed:
            # So that writes start over when the file is emptied.
            fcntl.fcntl(printed, fcntl.F_SETFL, os.O_APPEND)
            os.dup2(printed.fileno(), 1)
            os.dup2(printed.fileno(), 2)
            try:
                main(sys.argv[2:], stream, printed)
            except BaseException:
                # The worker's own failure belongs to no test.
                sys.stderr = terminal
                raise
