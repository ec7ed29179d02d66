"""Ways to make a race happen every time, the same on stock and protected."""

from __future__ import annotations

from collections.abc import Callable, Sequence
import contextlib
import threading
from typing import Any

import fixtures
from nova.scheduler.client import query
from nova.virt import fake
from oslo_messaging.rpc import client as rpc_client


class Forcing(fixtures.Fixture):
    """While in use, sends the calls of some methods through `around`."""

    methods: Sequence[tuple[type, str]] = ()
    # Whether the forced step was reached, so that a demo cannot pass idly.
    applied = False

    def around(self, call: Callable[[], object], *args: Any) -> object:
        """Gets the pending call, and then its positional arguments."""
        return call()

    def _setUp(self) -> None:
        self._lock = threading.Lock()
        for owner, name in self.methods:
            self._wrap(owner, name)

    def _wrap(self, owner: type, name: str) -> None:
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> object:
            return self.around(lambda: original(*args, **kwargs), *args)

        self.useFixture(fixtures.MockPatchObject(owner, name, wrapper))


class Meet(Forcing):
    """Holds calls of some methods at a barrier until enough have arrived."""

    # Calls that take turns never meet; this is how long the first one waits.
    seconds = 5

    def __init__(self, calls: int, *methods: tuple[type, str]) -> None:
        super().__init__()
        self.methods = methods
        self._met = threading.Event()
        self._barrier = threading.Barrier(calls, action=self._met.set)

    def around(self, call: Callable[[], object], *args: Any) -> object:
        self.applied = True
        if not self._met.is_set():
            with contextlib.suppress(threading.BrokenBarrierError):
                self._barrier.wait(self.seconds)
        return call()


class ReverseFanouts(Forcing):
    """Delivers the news of a number of add-host calls last to first."""

    methods = ((query.SchedulerQueryClient, 'update_aggregates'),)

    def __init__(self, calls: int) -> None:
        super().__init__()
        self._calls = calls
        self._held: list[Callable[[], object]] = []

    def around(self, call: Callable[[], object], *args: Any) -> None:
        _client, _context, aggregates = args
        with self._lock:
            if self.applied or not aggregates[0].hosts:
                call()
                return
            self._held.append(call)
            if len(self._held) == self._calls:
                self.applied = True
                for send in reversed(self._held):
                    send()


class SendTwice(Forcing):
    """Drops the scheduler's first answer and sends the request again."""

    methods = ((rpc_client._BaseCallContext, 'call'),)

    def around(self, call: Callable[[], object], *args: Any) -> object:
        _client, _context, method = args
        if method == 'select_destinations':
            self.applied = True
            call()
        return call()


class FailFirstSpawn(Forcing):
    """Fails the first spawn, on whichever host gets it."""

    methods = ((fake.FakeDriver, 'spawn'),)

    def around(self, call: Callable[[], object], *args: Any) -> object:
        # Never released, so only the first call gets it.
        if self._lock.acquire(blocking=False):
            self.applied = True
            raise RuntimeError('the demo failed this spawn')
        return call()
