"""Ways to make a race happen every time, the same on stock and protected."""

from __future__ import annotations

from collections.abc import Callable
import contextlib
import threading
from typing import Any

import fixtures
from nova.scheduler.client import query
from nova.virt import fake
from oslo_messaging.rpc import client as rpc_client

# Calls that take turns never meet; this is how long the first one waits.
MEETING_SECONDS = 5


class Forcing(fixtures.Fixture):
    """Wraps one method while in use."""

    # Whether the method was reached, so that a demo cannot pass idly.
    applied = False

    def wrap(
        self, owner: type, name: str, around: Callable[..., object]
    ) -> None:
        """`around` gets the pending call, and then its arguments."""
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> object:
            return around(lambda: original(*args, **kwargs), *args, **kwargs)

        self.useFixture(fixtures.MockPatchObject(owner, name, wrapper))


class Meet(Forcing):
    """Holds calls of some methods at a barrier until enough have arrived."""

    def __init__(
        self,
        calls: int,
        *methods: tuple[type, str],
        patience: float = MEETING_SECONDS,
    ) -> None:
        super().__init__()
        self._calls = calls
        self._methods = methods
        self._patience = patience

    def _setUp(self) -> None:
        met = threading.Event()
        barrier = threading.Barrier(self._calls, action=met.set)

        def meet(call: Callable[[], object], *args: Any, **kw: Any) -> object:
            self.applied = True
            if not met.is_set():
                with contextlib.suppress(threading.BrokenBarrierError):
                    barrier.wait(self._patience)
            return call()

        for owner, name in self._methods:
            self.wrap(owner, name, meet)


class ReverseFanouts(Forcing):
    """Delivers the news of a number of add-host calls last to first."""

    def __init__(self, calls: int) -> None:
        super().__init__()
        self._calls = calls

    def _setUp(self) -> None:
        held: list[Callable[[], None]] = []
        lock = threading.Lock()

        def hold(send: Callable[[], None], *args: Any) -> None:
            _client, _context, aggregates = args
            with lock:
                if self.applied or not aggregates[0].hosts:
                    send()
                    return
                held.append(send)
                if len(held) == self._calls:
                    self.applied = True
                    for send_held in reversed(held):
                        send_held()

        self.wrap(query.SchedulerQueryClient, 'update_aggregates', hold)


class SendTwice(Forcing):
    """Drops the scheduler's first answer and sends the request again."""

    def _setUp(self) -> None:
        def resend(call: Callable[[], object], *args: Any, **_: Any) -> object:
            _client, _context, method = args
            if method == 'select_destinations':
                self.applied = True
                call()
            return call()

        self.wrap(rpc_client._BaseCallContext, 'call', resend)


class FailFirstSpawn(Forcing):
    """Fails the first spawn, on whichever host gets it."""

    def _setUp(self) -> None:
        first = threading.Lock()

        def spawn(call: Callable[[], object], *args: Any, **kw: Any) -> object:
            if first.acquire(blocking=False):
                self.applied = True
                raise RuntimeError('the demo failed this spawn')
            return call()

        self.wrap(fake.FakeDriver, 'spawn', spawn)
