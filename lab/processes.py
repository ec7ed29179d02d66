"""Process trees that outlive their starter and can be found again.

Each tree is a session. Its leader's pid and start time are kept in a file,
so that a pid which has since been reused is never signalled.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
import contextlib
import os
import pathlib
import signal
import subprocess
import time
from typing import NamedTuple

import psutil

from lab.errors import LabError
from lab.site import CHECKOUT

# Kept until they exit, so that they can be reaped.
_children: list[subprocess.Popen[bytes]] = []


class Command(NamedTuple):
    argv: Sequence[str]
    env: Mapping[str, str] = {}


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """A clean environment: no OS_* credentials, options or proxies."""
    kept = ('PATH', 'HOME', 'LANG', 'LD_LIBRARY_PATH', 'TMPDIR')
    return {
        **{name: os.environ[name] for name in kept if name in os.environ},
        'PYTHONPATH': str(CHECKOUT),
        'PYTHONUNBUFFERED': '1',
        # numpy, which Nova imports, would start a thread per core.
        'OPENBLAS_NUM_THREADS': '1',
        **extra,
    }


class Tree:
    def __init__(self, directory: pathlib.Path, name: str) -> None:
        self.name = name
        self.directory = directory
        self.log_path = directory / 'log' / f'{name}.log'
        self._pid_file = directory / 'run' / f'{name}.pid'

    @classmethod
    def all_in(cls, directory: pathlib.Path) -> list[Tree]:
        files = sorted(directory.glob('run/*.pid'))
        return [cls(directory, path.stem) for path in files]

    def spawn(self, command: Command) -> subprocess.Popen[bytes]:
        with self.log_path.open('ab') as log:
            child = subprocess.Popen(
                command.argv,
                env=environment(command.env),
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        _children.append(child)
        self.record(child.pid)
        return child

    def run(self, command: Command) -> None:
        """Run a command to its end; it must succeed."""
        self.finish(self.spawn(command))

    def finish(self, child: subprocess.Popen[bytes]) -> None:
        if child.wait() != 0:
            raise self.failure('failed')
        self.forget()

    def record(self, pid: int) -> None:
        draft = self._pid_file.with_suffix('.new')
        draft.write_text(f'{pid} {_start_ticks(pid)}')
        draft.replace(self._pid_file)

    def pids(self) -> list[int]:
        """The live processes: the leader, if it lives, and then the rest."""
        _reap()
        try:
            leader, ticks = map(int, self._pid_file.read_text().split())
        except FileNotFoundError:
            return []
        ticks_now = _start_ticks(leader)
        if ticks_now not in (None, ticks):
            return []
        found = [pid for pid in psutil.pids() if _lives_in(pid, leader)]
        if ticks_now is None:
            # Orphans, unless the session is a later one with the same id.
            found = [pid for pid in found if self._works_here(pid)]
        return sorted(found, key=lambda pid: (pid != leader, pid))

    def forget(self) -> None:
        self._pid_file.unlink(missing_ok=True)

    def failure(self, what_happened: str) -> LabError:
        lines = self.log_path.read_text(errors='replace').splitlines()
        return LabError(
            f'{self.name} {what_happened}. The end of {self.log_path}:\n'
            + '\n'.join(f'  {line}' for line in lines[-15:])
        )

    def _works_here(self, pid: int) -> bool:
        try:
            cwd = pathlib.Path(psutil.Process(pid).cwd())
        except psutil.Error:
            return False
        return cwd.is_relative_to(self.directory)


def send(pids: Iterable[int], signum: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signum)


def stop(trees: Sequence[Tree], grace: float) -> None:
    """Ask the leaders to end; after `grace` seconds, kill what is left."""
    for tree in trees:
        pids = tree.pids()
        send(pids, signal.SIGCONT)
        send(pids[:1], signal.SIGTERM)
    deadline = time.monotonic() + grace
    while any(tree.pids() for tree in trees) and time.monotonic() < deadline:
        time.sleep(0.1)
    kill(trees)


def kill(trees: Sequence[Tree]) -> None:
    deadline = time.monotonic() + 60
    # Again and again, since a parent may fork just before it dies.
    while pids := [pid for tree in trees for pid in tree.pids()]:
        if time.monotonic() > deadline:
            raise LabError(f'These processes will not die: {pids}.')
        send(pids, signal.SIGKILL)
        time.sleep(0.02)
    for tree in trees:
        tree.forget()


def kill_all(directory: pathlib.Path) -> None:
    # A launcher may record one more tree just before it is killed.
    while trees := Tree.all_in(directory):
        kill(trees)


def _lives_in(pid: int, session: int) -> bool:
    try:
        if os.getsid(pid) != session:
            return False
        process = psutil.Process(pid)
        # A process shows as a zombie, and keeps its ports, while its other
        # threads are still dying.
        return (
            process.status() != psutil.STATUS_ZOMBIE
            or process.num_threads() > 1
        )
    except (OSError, psutil.Error):
        return False


def _start_ticks(pid: int) -> int | None:
    # psutil's create_time() moves when the clock is set; this does not.
    try:
        stat = pathlib.Path(f'/proc/{pid}/stat').read_text()
    except OSError:
        return None
    return int(stat.rpartition(')')[2].split()[19])


def _reap() -> None:
    for child in list(_children):
        if child.poll() is not None:
            with contextlib.suppress(ValueError):
                _children.remove(child)
