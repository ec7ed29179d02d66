"""How fast an audit works, and how it says where it is."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
import time
from typing import TypeVar

T = TypeVar('T')
R = TypeVar('R')


class Pace:
    def __init__(
        self,
        progress: Callable[[str], None] = lambda text: None,
        rest: float = 0,
        width: int = 1,
    ) -> None:
        """Rest `rest` seconds for each of work; make `width` calls at once.

        `progress` is called after every step, and may raise to stop the work.
        """
        self.rest = rest
        self._progress = progress
        self._width = width
        self._awake_since = time.monotonic()
        self._outermost = ''

    def step(self, text: str = '') -> None:
        self._progress(self._outermost or text)
        if self.rest:
            time.sleep(self.rest * (time.monotonic() - self._awake_since))
            self._awake_since = time.monotonic()

    def walk(self, doing: str, items: Sequence[T]) -> Iterator[T]:
        outer = self._outermost
        try:
            for done, item in enumerate(items):
                here = f'{doing}: {100 * done // len(items)}%'
                self._outermost = outer or here
                yield item
                self.step()
        finally:
            self._outermost = outer

    def map(
        self, doing: str, work: Callable[[T], R], items: Sequence[T]
    ) -> Iterator[tuple[T, R]]:
        if self._width == 1 or len(items) == 1:
            for item in self.walk(doing, items):
                yield item, work(item)
            return
        with futures.ThreadPoolExecutor(self._width) as pool:
            due = collections.deque(pool.submit(work, item) for item in items)
            try:
                for item in self.walk(doing, items):
                    yield item, due.popleft().result()
            finally:
                for future in due:
                    future.cancel()
