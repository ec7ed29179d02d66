"""Lines up one scheduler's workers, which would all pick the same host.

Only speed depends on it: the journal catches every collision, and a worker
that has waited too long goes ahead.
"""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
import fcntl
import tempfile
import time
from typing import Any
import weakref

_WAIT = 0.5
_POLL = 0.002
# Bytes of the file. Whoever is next holds the first while it waits for the
# second, so that a busy worker cannot keep the turn to itself.
_NEXT, _NOW = 0, 1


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
