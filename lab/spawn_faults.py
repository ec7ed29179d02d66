"""Spawn failures, switched by files that the computes look at."""

import pathlib
import shutil


class SpawnFaults:
    def __init__(self, lab_directory: pathlib.Path) -> None:
        self._root = lab_directory / 'run' / 'spawn-faults'
        self._hosts = self._root / 'hosts'
        self._failed_once = self._root / 'failed-once'

    def fail_on(self, host: str) -> None:
        """Fail every spawn on this host."""
        self._hosts.mkdir(parents=True, exist_ok=True)
        (self._hosts / host).touch()

    def fail_first(self) -> None:
        """Fail each server's first spawn, on whichever host that is."""
        self._failed_once.mkdir(parents=True, exist_ok=True)

    def clear(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)

    def strikes(self, host: str, server: str) -> bool:
        try:
            (self._failed_once / server).touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):
            return (self._hosts / host).exists()
        return True
