"""Doing things at the same moment, waiting for them, and stopping."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent import futures
import threading
import time
from typing import TypeVar

from nova_saferaces.probes import errors

Item = TypeVar('Item')
Value = TypeVar('Value')


class Stop:
    """A request to stop, safe to make from a signal handler.

    It is honoured between API calls, never inside one, so that clean-up
    does not race with a create that is still in flight.
    """

    def __init__(self) -> None:
        self.requested = False

    def request(self) -> None:
        self.requested = True

    def check(self) -> None:
        if self.requested:
            raise errors.Interrupted()


def at_once(
    call: Callable[[Item], Value], items: Iterable[Item]
) -> list[Value]:
    """Call once per item, all released together; wait for every call."""
    items = list(items)
    if not items:
        return []
    start = threading.Barrier(len(items), timeout=60)

    def released(item: Item) -> Value:
        start.wait()
        return call(item)

    with futures.ThreadPoolExecutor(len(items)) as pool:
        calls = [pool.submit(released, item) for item in items]
    return [finished.result() for finished in calls]


def poll(done: Callable[[], bool], timeout: float) -> bool:
    """Ask, less and less often, until done; False if time ran out."""
    deadline = time.monotonic() + timeout
    pause = 0.2
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.3, 2)
    return True
