"""Lines up one scheduler's requests, which would all choose the same host.

The journal would catch each collision, but all except one request would have
to choose again. Whoever has waited too long goes ahead.
"""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
import fcntl
import math
import threading
import time
from typing import Any

from oslo_config import cfg

from nova_saferaces.scheduler import workers

CONF = cfg.CONF

# A request for more servers would keep the turn too long, and would lose
# nearly every round if it gave way.
_MOST_SERVERS = 10
# A site's own filter may wait for I/O, which Nova does for many requests at
# once. With one, this is all the time spent on turns and on giving way.
_SITE_CODE_PATIENCE = 1
_WAIT = 0.5
_POLL = 0.002
# Bytes of the file. Whoever is next holds the first while it waits for the
# second, so that a busy worker cannot keep the turn to itself.
_NEXT, _NOW = 0, 1


class Turns:
    """Make it before the workers fork."""

    def __init__(self, runs_site_code: bool) -> None:
        self._runs_site_code = runs_site_code
        self._threads = AmongThreads()
        self._workers = AmongWorkers()

    @property
    def is_free(self) -> bool:
        return time.monotonic() >= self._threads.held_until

    @contextlib.contextmanager
    def turn(self, server_count: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Choosing is CPU-bound, so a worker loses nothing by this.
            if server_count <= _MOST_SERVERS:
                # Any longer, and the hosts already read would seem to be down.
                wait = max(
                    1, (CONF.service_down_time - CONF.report_interval) / 2
                )
                if self._runs_site_code:
                    wait = _SITE_CODE_PATIENCE
                stack.enter_context(self._threads.turn(wait))
            # Other workers could use other cores, so they wait only briefly.
            if server_count == 1 and not self._runs_site_code:
                stack.enter_context(self._workers.turn())
            yield

    def may_repeat(self, server_count: int, seconds_spent: float) -> bool:
        """Whether choosing again is cheap enough, just for a better spread."""
        is_slow = self._runs_site_code and seconds_spent > _SITE_CODE_PATIENCE
        return server_count <= _MOST_SERVERS and not is_slow


class AmongThreads:
    """The turn is taken from a holder that is slow."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: object = None
        self.held_until = -math.inf

    @contextlib.contextmanager
    def turn(self, wait: float) -> Iterator[None]:
        token, deadline = object(), time.monotonic() + wait
        with self._changed:
            while (
                left := min(self.held_until, deadline) - time.monotonic()
            ) > 0:
                self._changed.wait(left)
            self._holder, self.held_until = token, time.monotonic() + _WAIT
        try:
            yield
        finally:
            with self._changed:
                if self._holder is token:
                    self.held_until = -math.inf
                    self._changed.notify()


class AmongWorkers:
    """For one thread of each worker at a time."""

    def __init__(self) -> None:
        self._file: Any = workers.shared_file(self)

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
