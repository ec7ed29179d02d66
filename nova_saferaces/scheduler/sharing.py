"""Lets the requests of a burst share one reading of a database."""

from __future__ import annotations

from collections.abc import Callable, Hashable, MutableMapping
import threading
import time
from typing import Generic, TypeVar
import weakref

T = TypeVar('T')

# How long a request waits to share a reading before it makes its own.
_PATIENCE = 2


class Reading(Generic[T]):
    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._last: tuple[float, T] | None = None

    def share(self, read: Callable[[], T], since: float | None = None) -> T:
        """What a call of `read` gave that began after `since`, or now."""
        since = time.monotonic() if since is None else since
        last = self._last
        if last and last[0] > since:
            return last[1]
        if not self._turn.acquire(timeout=_PATIENCE):
            return read()
        try:
            if not self._last or self._last[0] <= since:
                self._last = (time.monotonic(), read())
            return self._last[1]
        finally:
            self._turn.release()


class Readings(Generic[T]):
    """A Reading for each key that is in use."""

    def __init__(self) -> None:
        self._by_key: MutableMapping[Hashable, Reading[T]] = (
            weakref.WeakValueDictionary()
        )
        self._newest: Reading[T] | None = None

    def of(self, key: Hashable) -> Reading[T]:
        reading = self._by_key.setdefault(key, Reading())
        self._newest = reading  # Kept for the requests that are just behind.
        return reading
