"""Keeps a burst to the connections that the pool has open.

The pool closes any others after one transaction, and opening one, with its
TLS set-up, costs as much as dozens of statements.
"""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
import os
import threading
from typing import Any
import weakref

import sqlalchemy as sa

# Then it overflows after all, so a slow transaction holds up no other.
_WAIT = 0.25

_seats: weakref.WeakKeyDictionary[Any, tuple[int, threading.Semaphore]] = (
    weakref.WeakKeyDictionary()
)


@contextlib.contextmanager
def seat(pool: sa.pool.Pool) -> Iterator[None]:
    """Use one of the pool's connections within."""
    if not isinstance(pool, sa.pool.QueuePool) or not pool.size():
        yield
        return
    pid, seats = _seats.get(pool, (None, None))
    if seats is None or pid != os.getpid():
        # The threads that had seats at a fork are gone.
        seats = threading.Semaphore(pool.size())
        _seats[pool] = (os.getpid(), seats)
    is_seated = seats.acquire(timeout=_WAIT)
    try:
        yield
    finally:
        if is_seated:
            seats.release()
