"""Forces the order in which concurrent work runs."""

import collections
from concurrent import futures
import contextlib
import threading

import fixtures

DEADLINE = 120


def start(work):
    """Run `work` in its own thread and return its future."""
    future = futures.Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def at_once(*works):
    return [future.result(DEADLINE) for future in list(map(start, works))]


class Meeting(fixtures.Fixture):
    """A barrier, used once, that counts lease waiters as having come.

    On stock Nova every party reaches the same point before any goes on. With
    the plugin the first gets there and the rest queue behind its lease.
    """

    def __init__(self, parties):
        self._parties = parties

    def _setUp(self):
        from nova_saferaces.db import leases

        self._changed = threading.Condition()
        self._arrived = 0
        self._wanted = collections.Counter()
        self._is_over = False
        real = leases.hold

        @contextlib.contextmanager
        def hold(name, *args, **kwargs):
            self._note(name, 1)
            try:
                with real(name, *args, **kwargs) as lease:
                    yield lease
            finally:
                self._note(name, -1)

        self.useFixture(fixtures.MockPatchObject(leases, 'hold', hold))

    def _note(self, name, change):
        with self._changed:
            self._wanted[name] += change
            self._changed.notify_all()

    def _all_came(self):
        waiting = sum(max(0, n - 1) for n in self._wanted.values())
        self._is_over |= self._arrived + waiting >= self._parties
        return self._is_over

    def arrive(self):
        with self._changed:
            self._arrived += 1
            self._changed.notify_all()
            if not self._changed.wait_for(self._all_came, DEADLINE):
                raise TimeoutError('not every party came')

    def before(self, real, *args, **kwargs):
        self.arrive()
        return real(*args, **kwargs)

    def after(self, real, *args, **kwargs):
        result = real(*args, **kwargs)
        self.arrive()
        return result


class Gate:
    """Stops the first call to come until the test lets it go on."""

    def __init__(self):
        self._reached = threading.Event()
        self._opened = threading.Event()
        self._first = threading.Lock()

    def stop_here(self):
        if self._first.acquire(blocking=False):
            self._reached.set()
            _wait(self._opened)

    def before(self, real, *args, **kwargs):
        self.stop_here()
        return real(*args, **kwargs)

    def after(self, real, *args, **kwargs):
        result = real(*args, **kwargs)
        self.stop_here()
        return result

    def wait_until_reached(self):
        _wait(self._reached)

    def open(self):
        self._opened.set()


def _wait(event):
    if not event.wait(DEADLINE):
        raise TimeoutError('the other side never came')


def expire_leases(prefix):
    """As if their holders had stalled for a whole term."""
    from nova_saferaces.db import engine
    from nova_saferaces.db.tables import LEASES

    matching = LEASES.update().where(LEASES.c.name.startswith(prefix))
    engine.change(matching.values(expires_at=0))
