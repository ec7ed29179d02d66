"""Run the stock and protected halves together, and set them side by side."""

from __future__ import annotations

from collections.abc import Callable
from concurrent import futures
import contextlib
import dataclasses
from importlib import metadata
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import textwrap

from packaging import requirements
import prettytable

from nova_saferaces import errors
from nova_saferaces.probes import runner

HALVES = ('stock', 'protected')
VERDICTS = {runner.HELD: 'ok', runner.RACE: 'WRONG', runner.UNKNOWN: 'UNKNOWN'}
KEPT_VARIABLE = 'OS_NOVA_DISABLE_EVENTLET_PATCHING'
LOG_TAIL_LINES = 25


@dataclasses.dataclass(frozen=True)
class Outcome:
    report: str
    title: str
    note: str
    fixed_in: str | None
    verdict: str
    detail: str


def missing_packages() -> list[str]:
    """The demo extra's requirements that this environment does not meet."""
    unmet = []
    for line in metadata.requires('nova-saferaces') or []:
        wanted = requirements.Requirement(line)
        if not wanted.marker or not wanted.marker.evaluate({'extra': 'demo'}):
            continue
        try:
            version = metadata.version(wanted.name)
        except metadata.PackageNotFoundError:
            version = None
        if not version or not wanted.specifier.contains(version, True):
            unmet.append(f'{wanted.name}{wanted.specifier}')
    return unmet


def run(progress: Callable[[str], None]) -> list[tuple[Outcome, Outcome]]:
    """Each scenario's outcome on stock, and on protected."""

    def read(half: str, process: subprocess.Popen[str]) -> list[Outcome]:
        assert process.stdout
        outcomes = []
        for line in process.stdout:
            # Nova logs to stdout a little, too.
            if line.startswith('{"progress"'):
                event = json.loads(line)
                progress(f'{half:9}  {event["progress"]}')
                if 'outcome' in event:
                    outcomes.append(Outcome(**event['outcome']))
        if process.wait():
            log = (home / f'{half}.log').read_text().splitlines()
            lines = [*log[-LOG_TAIL_LINES:], f'The {half} half crashed.']
            raise errors.Failure('\n'.join(lines))
        return outcomes

    with contextlib.ExitStack() as stack:
        home = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pool = stack.enter_context(futures.ThreadPoolExecutor(len(HALVES)))
        readers = []
        for half in HALVES:
            process = stack.enter_context(_start(half, home))
            stack.callback(process.kill)
            readers.append(pool.submit(read, half, process))
        for reader in futures.as_completed(readers):
            reader.result()
    stock, protected = (reader.result() for reader in readers)
    return list(zip(stock, protected))


def render(pairs: list[tuple[Outcome, Outcome]]) -> str:
    table = prettytable.PrettyTable(['', 'Report', 'Stock', 'Protected'])
    table.align = 'l'
    table.max_width = 22
    notes = []
    for number, pair in enumerate(pairs, 1):
        stock = pair[0]
        sides = [f'{VERDICTS[o.verdict]}\n{o.detail}' for o in pair]
        heading = f'{stock.report}\n{stock.title}'
        table.add_row([number, heading, *sides], divider=True)
        note = f'{number}. {stock.note}'
        if stock.verdict == runner.HELD and stock.fixed_in:
            note += (
                f' Stock already passes: upstream fixed this in Nova '
                f'{stock.fixed_in}.'
            )
        elif stock.verdict == runner.HELD:
            note += ' Stock did not go wrong this time.'
        notes.append(textwrap.fill(note, 79, subsequent_indent='   '))
    return '\n'.join([*notes, '', table.get_string()])


def _start(half: str, home: pathlib.Path) -> subprocess.Popen[str]:
    # OS_* variables configure Nova, and could even protect the stock half.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith('OS_') or name == KEPT_VARIABLE
    }
    # So that the databases go even if the process is killed.
    environment['TMPDIR'] = str(home)
    with open(home / f'{half}.log', 'w') as log:
        return subprocess.Popen(
            [sys.executable, '-m', 'nova_saferaces.tools.demo.half', half],
            cwd=home,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
