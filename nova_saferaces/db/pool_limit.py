"""Keeps a burst to the connections that the pool has open.

The pool closes any others after one transaction, and opening one, with its
TLS set-up, costs as much as dozens of statements.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
import contextlib
import os
import threading
from typing import Any
import weakref

import sqlalchemy as sa

# Then it overflows after all, so slow transactions shut no others out.
_WAIT = 0.25


class _Seats:
    def __init__(self, count: int) -> None:
        self.pid = os.getpid()
        self.free = threading.Semaphore(count)
        #: Whether a wait has run out since a seat was last given up.
        self.are_stuck = False


_seats: MutableMapping[Any, _Seats] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def seat(pool: sa.pool.Pool) -> Iterator[None]:
    """Use one of the pool's connections within."""
    if not isinstance(pool, sa.pool.QueuePool) or not pool.size():
        yield
        return
    seats = _seats.get(pool)
    # The threads that had seats at a fork are gone.
    if seats is None or seats.pid != os.getpid():
        seats = _seats[pool] = _Seats(pool.size())
    if not seats.free.acquire(timeout=0 if seats.are_stuck else _WAIT):
        seats.are_stuck = True
        yield
        return
    try:
        yield
    finally:
        seats.are_stuck = False
        seats.free.release()
