"""Run the stock and protected halves together, and set them side by side."""

from __future__ import annotations

from collections.abc import Callable
from concurrent import futures
import contextlib
import dataclasses
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import textwrap

import prettytable

from nova_saferaces.probes import runner

HALVES = ('stock', 'protected')
VERDICTS = {runner.HELD: 'ok', runner.RACE: 'WRONG', runner.UNKNOWN: 'UNKNOWN'}
KEPT_VARIABLE = 'OS_NOVA_DISABLE_EVENTLET_PATCHING'
LOG_TAIL_LINES = 25


class HalfFailed(Exception):
    """One of the two processes did not run to its end."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    report: str
    title: str
    note: str
    fixed_in: str | None
    verdict: str
    detail: str


def run(progress: Callable[[str], None]) -> list[tuple[Outcome, Outcome]]:
    """Each scenario's outcome on stock, and on protected."""
    with contextlib.ExitStack() as stack:
        home = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pool = stack.enter_context(futures.ThreadPoolExecutor(len(HALVES)))
        readers = []
        for half in HALVES:
            process = _start(half, home)
            stack.callback(process.wait)
            stack.callback(process.kill)
            readers.append(pool.submit(_read, half, process, home, progress))
        for reader in futures.as_completed(readers):
            reader.result()
    stock, protected = (reader.result() for reader in readers)
    return list(zip(stock, protected))


def render(pairs: list[tuple[Outcome, Outcome]]) -> str:
    table = prettytable.PrettyTable(['', 'Report', 'Stock', 'Protected'])
    table.align = 'l'
    table.max_width = 22
    notes = []
    for number, (stock, protected) in enumerate(pairs, 1):
        table.add_row(
            [
                number,
                f'{stock.report}\n{stock.title}',
                f'{VERDICTS[stock.verdict]}\n{stock.detail}',
                f'{VERDICTS[protected.verdict]}\n{protected.detail}',
            ],
            divider=True,
        )
        note = f'{number}. {_note(stock)}'
        notes.append(textwrap.fill(note, 79, subsequent_indent='   '))
    return '\n'.join([*notes, '', table.get_string()])


def _note(stock: Outcome) -> str:
    if stock.verdict != runner.HELD:
        return stock.note
    if stock.fixed_in:
        return (
            f'{stock.note} Stock already passes: upstream fixed this in '
            f'Nova {stock.fixed_in}.'
        )
    return f'{stock.note} Stock did not go wrong this time.'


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


def _read(
    half: str,
    process: subprocess.Popen[str],
    home: pathlib.Path,
    progress: Callable[[str], None],
) -> list[Outcome]:
    assert process.stdout
    outcomes = []
    with process.stdout:
        for line in process.stdout:
            # Nova logs to stdout a little, too.
            if not line.startswith('{"progress"'):
                continue
            event = json.loads(line)
            progress(f'{half:9}  {event["progress"]}')
            if 'outcome' in event:
                outcomes.append(Outcome(**event['outcome']))
    if process.wait():
        log = (home / f'{half}.log').read_text().splitlines()
        raise HalfFailed(
            '\n'.join([*log[-LOG_TAIL_LINES:], f'The {half} half crashed.'])
        )
    return outcomes
