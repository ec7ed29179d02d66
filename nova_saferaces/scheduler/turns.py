"""Lines up one scheduler's requests, which would all pick the same host.

Only speed depends on it: the journal catches every collision, and whoever has
waited too long goes ahead.
"""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
import fcntl
import math
import tempfile
import threading
import time
from typing import Any
import weakref

_WAIT = 0.5
_POLL = 0.002
# Bytes of the file. Whoever is next holds the first while it waits for the
# second, so that a busy worker cannot keep the turn to itself.
_NEXT, _NOW = 0, 1


class AmongThreads:
    """The turn is taken from a holder that is slow."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: object = None
        self._held_until = -math.inf

    @property
    def is_taken(self) -> bool:
        return time.monotonic() < self._held_until

    @contextlib.contextmanager
    def turn(self, wait: float) -> Iterator[None]:
        token, deadline = object(), time.monotonic() + wait
        with self._changed:
            while (
                left := min(self._held_until, deadline) - time.monotonic()
            ) > 0:
                self._changed.wait(left)
            self._holder, self._held_until = token, time.monotonic() + _WAIT
        try:
            yield
        finally:
            with self._changed:
                if self._holder is token:
                    self._held_until = -math.inf
                    self._changed.notify()


class AmongWorkers:
    """Make it before the workers fork. For one thread of each at a time."""

    def __init__(self) -> None:
        self._file: Any = None
        with contextlib.suppress(OSError):
            # The kernel frees the locks of a worker that dies.
            self._file = tempfile.TemporaryFile()
            weakref.finalize(self, self._file.close)

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Yields whether the turn came."""
        deadline = time.monotonic() + _WAIT
        is_ours = False
        if self._file and self._lock(_NEXT, deadline):
            try:
                is_ours = self._lock(_NOW, deadline)
            finally:
                self._unlock(_NEXT)
        try:
            yield is_ours
        finally:
            if is_ours:
                self._unlock(_NOW)

    def _lock(self, byte: int, deadline: float) -> bool:
        # Polled, since a blocking call would stop every green thread.
        while time.monotonic() < deadline:
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                return True
            except (BlockingIOError, PermissionError):
                time.sleep(_POLL)
            except OSError:
                break  # The file system has no locks.
        return False

    def _unlock(self, byte: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
