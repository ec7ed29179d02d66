"""Work that runs beside its caller, or once for several callers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, MutableMapping
from concurrent import futures
import contextlib
import importlib
import sys
import threading
import time
from types import ModuleType
from typing import Generic, TypeVar
import weakref

from nova_saferaces import errors

T = TypeVar('T')

# How long a caller waits to share another's call before it makes its own.
_SHARING_WAIT = 2


def start(work: Callable[[], T]) -> futures.Future[T]:
    """Run `work` in a thread that, unlike an executor's, cannot keep the
    process from exiting."""
    future: futures.Future[T] = futures.Future()
    threading.Thread(target=run_here, args=(work, future), daemon=True).start()
    return future


def beside(work: Callable[[], T]) -> futures.Future[T]:
    """As `start`, or in this thread if the process has none to spare."""
    try:
        return start(work)
    except RuntimeError:
        return run_here(work)


def run_here(
    work: Callable[[], T], future: futures.Future[T] | None = None
) -> futures.Future[T]:
    """As `start`, but in this thread."""
    future = future or futures.Future()
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
    return future


class OneAtATime:
    """Runs periodic work in the background, unless its last run goes on."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def start(self, work: Callable[[], None]) -> None:
        with self._starting:
            if not self._thread or not self._thread.is_alive():
                self._thread = threading.Thread(
                    target=work, name=self._name, daemon=True
                )
                self._thread.start()


class Current(Generic[T]):
    """A value that each thread sets for itself, for the length of a block."""

    def __init__(self) -> None:
        self._local = threading.local()

    def get(self) -> T | None:
        return getattr(self._local, 'value', None)

    @contextlib.contextmanager
    def set(self, value: T | None) -> Iterator[None]:
        outer, self._local.value = self.get(), value
        try:
            yield
        finally:
            self._local.value = outer


class Call(Generic[T]):
    """Starts a call that has no timeout of its own, and gives it one."""

    def __init__(
        self, seconds: float, work: Callable[..., T], *args: object
    ) -> None:
        self._seconds = seconds
        self._ends = time.monotonic() + seconds
        self._future = start(lambda: work(*args))

    def result(self) -> T:
        left = max(0, self._ends - time.monotonic())
        if not futures.wait([self._future], left).done:
            raise errors.Failure(f'no answer in {self._seconds:g} seconds')
        return self._future.result()


class SingleFlight(Generic[T]):
    """Lets callers that want the same thing share one call that reads it."""

    def __init__(self) -> None:
        self._flights: MutableMapping[Hashable, _Flight[T]] = (
            weakref.WeakValueDictionary()
        )
        self._newest: _Flight[T] | None = None

    def share(
        self, read: Callable[[], T], since: float, key: Hashable = None
    ) -> T:
        """The result of a call of `read` that began after `since`."""
        flight = self._flights.setdefault(key, _Flight())
        self._newest = flight  # Kept for the callers that are just behind.
        last = flight.last
        if last and last[0] > since:
            return last[1]
        if not flight.lock.acquire(timeout=_SHARING_WAIT):
            return read()
        try:
            if not flight.last or flight.last[0] <= since:
                flight.last = (time.monotonic(), read())
            return flight.last[1]
        finally:
            flight.lock.release()


class _Flight(Generic[T]):
    def __init__(self) -> None:
        self.lock = threading.Lock()
        #: When the newest call began, and what it gave.
        self.last: tuple[float, T] | None = None


def repeat_natively(step: Callable[[], None], pause: float) -> None:
    """Call `step` until the process ends, in a real thread.

    In an idle WSGI worker nothing runs green threads. `step` must not raise,
    and must share no lock with the service, so it cannot log.
    """
    sleep = _unpatched('time').sleep

    def loop() -> None:
        while True:
            sleep(pause)
            step()

    _unpatched('_thread').start_new_thread(loop, ())


def _unpatched(module: str) -> ModuleType:
    patcher = sys.modules.get('eventlet.patcher')
    load = patcher.original if patcher else importlib.import_module
    return load(module)
