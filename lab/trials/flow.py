"""Boots that keep coming while services are changed."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from concurrent import futures
import contextlib
import threading

from lab import waiting
from lab.cloud import Lab

_STREAMS = 2
_MOST_BOOTS = 2000
_PAUSE = 1


class Flow:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._compute = lab.client('compute')
        self._stopping = threading.Event()
        self._streams: list[futures.Future[None]] = []
        #: Each boot's last status, or else its fault.
        self.outcomes: list[str] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A call that the API does not answer is raised at the end."""
        with futures.ThreadPoolExecutor(_STREAMS) as pool:
            self._streams = [pool.submit(self._run) for _ in range(_STREAMS)]
            try:
                yield
                self.wait_for_more()
            finally:
                self._stopping.set()
        for stream in self._streams:
            stream.result()

    def wait_for_more(self) -> None:
        """Until each stream could have made a whole boot from now."""
        enough = len(self.outcomes) + 2 * _STREAMS

        def has_enough() -> bool:
            for stream in self._streams:
                if stream.done():
                    stream.result()
            return len(self.outcomes) >= enough

        waiting.until(has_enough, 'more boots')

    def tally(self) -> dict[str, int]:
        return dict(collections.Counter(self.outcomes))

    def _run(self) -> None:
        for _ in range(_MOST_BOOTS):
            if self._stopping.wait(_PAUSE):
                return
            self.outcomes.append(self._boot_and_delete())

    def _boot_and_delete(self) -> str:
        server = self._lab.boot('flow')
        path = f'/servers/{server}'

        def outcome() -> str | None:
            now = self._compute.get(path).json()['server']
            if now['status'] == 'BUILD':
                return None
            return str(now.get('fault', {}).get('message', now['status']))

        result = waiting.until(outcome, f'{path} to build', interval=_PAUSE)
        self._compute.delete(path)
        waiting.until(
            lambda: not self._compute.get(path, raise_exc=False),
            f'{path} to be deleted',
            interval=_PAUSE,
        )
        return result
