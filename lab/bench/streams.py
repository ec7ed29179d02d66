"""Callers that keep a scheduler busy while something else is timed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent import futures
import contextlib
import threading
from typing import TypeVar

T = TypeVar('T')


@contextlib.contextmanager
def flowing(count: int, ask: Callable[[], list[T]]) -> Iterator[list[T]]:
    """Have `count` threads each call `ask` again and again.

    The list gathers what it returns, and is complete once the block ends.
    """
    answers: list[T] = []
    done = threading.Event()

    def flow() -> None:
        while not done.is_set():
            answers.extend(ask())

    with futures.ThreadPoolExecutor(count or 1) as pool:
        running = [pool.submit(flow) for _ in range(count)]
        try:
            yield answers
        finally:
            done.set()
        for stream in running:
            stream.result()
