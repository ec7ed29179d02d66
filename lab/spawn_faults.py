"""Spawn failures, switched by files that the computes look at."""

from __future__ import annotations

import pathlib
import shutil


class SpawnFaults:
    def __init__(self, lab_directory: pathlib.Path) -> None:
        self._root = lab_directory / 'run' / 'spawn-faults'
        self._hosts = self._root / 'hosts'
        self._first = self._root / 'first'
        self._struck = self._root / 'struck'

    def fail_on(self, host: str) -> None:
        """Fail every spawn on this host."""
        _touch(self._hosts / host)

    def fail_first(self) -> None:
        """Fail each server's first spawn, on whichever host that is."""
        _touch(self._first)

    def clear(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)

    def struck(self) -> set[str]:
        """The servers whose spawn has failed since the last clear()."""
        return {path.name for path in self._struck.glob('*')}

    def strikes(self, host: str, server: str) -> bool:
        """Asked by a compute before each spawn."""
        mark = self._struck / server
        is_first = self._first.exists() and not mark.exists()
        if not (is_first or (self._hosts / host).exists()):
            return False
        _touch(mark)
        return True


def _touch(path: pathlib.Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
