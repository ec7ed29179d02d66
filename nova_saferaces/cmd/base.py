"""What the commands that read nova.conf share.

Nova is imported only when a command runs, so that --help is quick.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
import contextlib
import logging
import re
import shlex
import time
import traceback
from typing import Iterable, Sequence, Tuple
import warnings

from cliff import command
from cliff import lister

from nova_saferaces import errors
from nova_saferaces.cmd import text
from nova_saferaces.cmd.nova_conf import add_config_options
from nova_saferaces.cmd.nova_conf import load_config
from nova_saferaces.compat import releases

FINE = 0
FOUND = 1
UNSURE = 2

_PROGRESS_EVERY = 2
_OURS = re.compile(r'"nova-(saferaces|manage)(?= )')
_SENTENCES = ('Detail', 'Remedy')

#: What a Lister returns: the names of its columns, and its rows.
Table = Tuple[Sequence[str], Iterable[Sequence[object]]]


def positive(given: str) -> int:
    if not given.isdecimal() or not 0 < int(given) < 10**6:
        raise argparse.ArgumentTypeError(f'not from 1 to 999999: {given}')
    return int(given)


class Command(command.Command):
    """Reads nova.conf before `take_action`, and turns any error into a line.

    Raise `errors.Failure` for a message of your own. Call `connectivity` first
    for each service that the command cannot do without.
    """

    app_args: argparse.Namespace
    #: Set it to exit 1.
    found = False
    needs_supported_nova = True
    _is_partial = False
    _config: Sequence[str] = ()
    _next_progress = 0.0

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        add_config_options(parser)
        return parser

    def run(self, parsed_args: argparse.Namespace) -> int:
        from nova_saferaces import error_messages

        self._next_progress = time.monotonic() + _PROGRESS_EVERY
        self._config = [*self.app_args.config, *parsed_args.config]
        try:
            with self._quiet_libraries():
                self.configure(self._config)
                super().run(parsed_args)
        except BrokenPipeError:
            raise
        except Exception as error:
            if self.app_args.debug:
                # Frames only: the messages of libraries can quote a URL.
                traceback.print_tb(error.__traceback__, file=self.app.stderr)
            self.say(f'nova-saferaces: {error_messages.describe(error)}')
            return UNSURE
        if self._is_partial:
            return UNSURE
        return FOUND if self.found else FINE

    def configure(self, arguments: Sequence[str]) -> None:
        if self.needs_supported_nova and (problem := releases.too_old()):
            raise errors.Failure(problem)
        load_config(arguments)

    def partial(self, why: str) -> None:
        """Say what the result lacks. The command then exits 2."""
        self._is_partial = True
        self.say(f'nova-saferaces: this result is partial: {why}')

    def progress(self, line: str) -> None:
        """Call as often as you like; it prints every two seconds at most."""
        if self.app_args.verbose_level and (
            time.monotonic() >= self._next_progress
        ):
            self._next_progress = time.monotonic() + _PROGRESS_EVERY
            self.say(line)

    def pasteable(self, sentence: str) -> str:
        """Gives each command that it quotes our configuration files."""
        options = ''.join(f' {shlex.quote(each)}' for each in self._config)
        return _OURS.sub(lambda found: found[0] + options, sentence)

    def say(self, line: str) -> None:
        """Print a line on standard error."""
        self.app.stderr.write(f'{text.printable(self.pasteable(line))}\n')
        self.app.stderr.flush()

    @contextlib.contextmanager
    def _quiet_libraries(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(warnings.catch_warnings())
            warnings.simplefilter('ignore')
            # Debug records would show whole requests, with their secrets.
            undo.callback(logging.root.setLevel, logging.root.level)
            logging.root.setLevel(logging.INFO)
            if self.app_args.verbose_level < 2:
                # Not undone, since a call that timed out may still be logging.
                for handler in logging.root.handlers:
                    if getattr(handler, 'stream', None) is self.app.stderr:
                        handler.setLevel(logging.CRITICAL + 1)
            yield


class Lister(Command, lister.Lister):
    """`take_action` returns (columns, rows). Cells may be lists or dicts."""

    #: The width at which a table's cells go on in another line.
    wrap_at: int | None = None

    def produce_output(
        self,
        parsed_args: argparse.Namespace,
        column_names: Sequence[str],
        data: Iterable[Sequence[object]],
    ) -> int:
        form = parsed_args.formatter
        data = [
            [
                self.pasteable(value)
                if name in _SENTENCES and isinstance(value, str)
                else value
                for name, value in zip(column_names, row)
            ]
            for row in data
        ]
        if form not in ('json', 'yaml'):
            render = text.csv_cell if form == 'csv' else text.cell
            data = [[render(value) for value in row] for row in data]
        if form == 'table' and self.wrap_at:
            data = [
                [text.wrapped(c, self.wrap_at) for c in row] for row in data
            ]
        return super().produce_output(parsed_args, column_names, data)
