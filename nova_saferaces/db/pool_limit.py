"""Keeps a burst to the connections that the pool has open.

The pool closes any others after one transaction, and opening one, with its
TLS set-up, costs as much as dozens of statements.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
import contextlib
import os
import threading
import weakref

import sqlalchemy as sa

# After so many seconds a caller goes ahead, so that slow ones block nobody.
_WAIT = 0.25


class _Slots:
    def __init__(self, count: int) -> None:
        self.pid = os.getpid()
        self.free = threading.Semaphore(count)
        #: Whether a wait has run out since a slot was last given up.
        self.are_stuck = False


_slots: MutableMapping[sa.pool.Pool, _Slots] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def slot(pool: sa.pool.Pool) -> Iterator[None]:
    """Wait briefly until one of the pool's open connections is free."""
    if not isinstance(pool, sa.pool.QueuePool) or not pool.size():
        yield
        return
    slots = _slots.get(pool)
    # The threads that had slots at a fork are gone.
    if slots is None or slots.pid != os.getpid():
        slots = _slots[pool] = _Slots(pool.size())
    if not slots.free.acquire(timeout=0 if slots.are_stuck else _WAIT):
        slots.are_stuck = True
        yield
        return
    try:
        yield
    finally:
        slots.are_stuck = False
        slots.free.release()
