"""What the commands that read nova.conf share.

Nova is imported only when a command runs, so that --help is quick.
"""

from __future__ import annotations

import argparse
import codecs
from collections.abc import Iterable, Iterator, Sequence
import contextlib
import logging
import os
import pathlib
import re
import textwrap
import time
import traceback
from typing import Any
import warnings

from cliff import command
from cliff import lister
from oslo_config import cfg

from nova_saferaces import conf

FINE = 0
FOUND = 1
UNSURE = 2

_PROGRESS_EVERY = 2
# As long as Nova waits for a cell.
_DATABASE_SILENCE = 60
# What a spreadsheet would run, and what a terminal would obey.
_FORMULA = re.compile(r'\s*[=+\-@]')
_CONTROL = re.compile(r'[\x00-\x09\x0b-\x1f\x7f-\x9f]')


def add_config_options(parser: argparse.ArgumentParser) -> None:
    for flag, what in (('file', 'a nova.conf'), ('dir', 'a conf.d')):
        parser.add_argument(
            f'--config-{flag}',
            metavar='PATH',
            # One list, since later files override earlier ones.
            dest='config',
            action='append',
            default=[],
            type=f'--config-{flag}={{}}'.format,
            help=f'{what}, as for nova-manage; may be repeated',
        )


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 10**6:
        raise argparse.ArgumentTypeError(f'not from 1 to 999999: {text}')
    return int(text)


def load_config(arguments: Sequence[str]) -> None:
    """Read nova.conf, and make Nova's objects and databases usable."""
    from nova import config
    from nova import objects
    import oslo_messaging as messaging
    import sqlalchemy as sa

    from nova_saferaces import causes

    conf.register(cfg.CONF)
    # Or we would take the name of a running service's reply queue. Through
    # the environment, since the driver reads the option as it registers it.
    os.environ['OS_OSLO_MESSAGING_RABBIT__USE_QUEUE_MANAGER'] = 'false'
    for group in ('api_database', 'database'):
        # A person is waiting; a service would retry for minutes.
        cfg.CONF.set_override('max_retries', 0, group=group)
    sa.event.listen(sa.engine.Engine, 'do_connect', _limit_silence)
    objects.register_all()
    # Registers transport_url, from which cells' URLs are filled in.
    messaging.TransportURL.parse(cfg.CONF, 'fake:/')
    try:
        config.parse_args(['nova-saferaces', *arguments], init_rpc=False)
    except cfg.ConfigFileParseError as error:
        raise causes.Failure(_parse_failure(error)) from None
    except UnicodeDecodeError as error:
        raise causes.Failure(
            f'Nova cannot read {_undecodable(arguments)} as {error.encoding}; '
            f'save it as UTF-8, and run in a UTF-8 locale'
        ) from None


def _limit_silence(dialect: Any, record: Any, args: Any, options: Any) -> None:
    if dialect.driver in ('pymysql', 'mysqldb'):
        options.setdefault('read_timeout', _DATABASE_SILENCE)


def _undecodable(arguments: Sequence[str]) -> str:
    for argument in arguments:
        given = pathlib.Path(argument.partition('=')[2]).expanduser()
        for path in sorted(given.glob('*.conf')) or [given]:
            try:
                path.read_text()
            except UnicodeDecodeError:
                return str(path)
            except OSError:
                continue
    return 'a configuration file'


def _parse_failure(error: cfg.ConfigFileParseError) -> str:
    path = pathlib.Path(error.config_file)
    if path.read_bytes().startswith(codecs.BOM_UTF8):
        cause = 'it starts with a byte order mark; save it without one'
    else:
        # Without the line itself, which may hold a password.
        found = re.search(
            r'at (?:.*:|line )(\d+), (.*?)(: [\'"]|: None|$)', str(error)
        )
        cause = f'line {found[1]}: {found[2]}' if found else 'bad syntax'
    return f'Nova cannot parse {path}: {cause}'


class Command(command.Command):
    """Reads nova.conf before `take_action`, and turns any error into a line.

    Raise `causes.Failure` for a message of your own. Call `reach.*` first
    for each service that the command cannot do without.
    """

    app_args: argparse.Namespace
    #: Set it to exit 1.
    found = False
    _is_partial = False
    _next_progress = 0.0

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        add_config_options(parser)
        return parser

    def run(self, parsed_args: argparse.Namespace) -> int:
        from nova_saferaces import causes

        self._next_progress = time.monotonic() + _PROGRESS_EVERY
        try:
            with self._quiet_libraries():
                self.configure([*self.app_args.config, *parsed_args.config])
                super().run(parsed_args)
        except BrokenPipeError:
            raise
        except Exception as error:
            if self.app_args.debug:
                # Frames only: the messages of libraries can quote a URL.
                traceback.print_tb(error.__traceback__, file=self.app.stderr)
            self.say(f'nova-saferaces: {causes.describe(error)}')
            return UNSURE
        if self._is_partial:
            return UNSURE
        return FOUND if self.found else FINE

    def configure(self, arguments: Sequence[str]) -> None:
        load_config(arguments)

    def partial(self, why: str) -> None:
        """Say what the result lacks. The command then exits 2."""
        self._is_partial = True
        self.say(f'nova-saferaces: this result is partial: {why}')

    def progress(self, text: str) -> None:
        """Call as often as you like; it prints every two seconds at most."""
        if self.app_args.verbose_level and (
            time.monotonic() >= self._next_progress
        ):
            self._next_progress = time.monotonic() + _PROGRESS_EVERY
            self.say(text)

    def say(self, text: str) -> None:
        """Print a line on standard error."""
        self.app.stderr.write(f'{_printable(text)}\n')
        self.app.stderr.flush()

    @contextlib.contextmanager
    def _quiet_libraries(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(warnings.catch_warnings())
            warnings.simplefilter('ignore')
            # Debug records hold whole requests.
            undo.callback(logging.root.setLevel, logging.root.level)
            logging.root.setLevel(logging.INFO)
            if self.app_args.verbose_level < 2:
                # For good: a call that we gave up on may still be logging.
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
        data: Iterable[Sequence[Any]],
    ) -> int:
        if parsed_args.formatter not in ('json', 'yaml'):
            render = _csv_cell if parsed_args.formatter == 'csv' else _cell
            data = [[render(value) for value in row] for row in data]
        if parsed_args.formatter == 'table' and self.wrap_at:
            data = [[_wrapped(c, self.wrap_at) for c in row] for row in data]
        return super().produce_output(parsed_args, column_names, data)


def _cell(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, dict):
        value = [f'{key}={_cell(item)}' for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return ', '.join(str(_cell(item)) for item in value)
    return '' if value is None else _printable(str(value))


def _wrapped(cell: Any, width: int) -> Any:
    if not isinstance(cell, str):
        return cell
    return textwrap.fill(
        cell, width, break_long_words=False, break_on_hyphens=False
    )


def _csv_cell(value: Any) -> Any:
    cell = _cell(value)
    is_formula = isinstance(cell, str) and _FORMULA.match(cell)
    return f"'{cell}" if is_formula else cell


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
