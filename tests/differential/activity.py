"""Tells when the services of a cloud have stopped, without asking them."""

import threading
import time
import types

from eventlet import hubs
import fixtures
import futurist
from oslo_messaging._drivers import impl_fake

from tests.functional import interleave


class Activity(fixtures.Fixture):
    """Knows of all work: Nova runs messages and background jobs in pools."""

    def _setUp(self):
        self._running = set()
        self._mail = threading.Condition()
        self._after(futurist.GreenThreadPoolExecutor, 'submit', self.watch)
        # The in-memory transport looks for messages every 50 ms. Wake it
        # instead, so that a message on its way counts as work.
        self._after(impl_fake.FakeExchange, 'deliver_message', self._wake)
        self._after(impl_fake.FakeListener, 'stop', self._wake)
        clock = types.SimpleNamespace(time=time.time, sleep=self._await_mail)
        self.useFixture(fixtures.MockPatchObject(impl_fake, 'time', clock))

    def _after(self, owner, name, then):
        real = getattr(owner, name)

        def replacement(*args, **kwargs):
            result = real(*args, **kwargs)
            then(result)
            return result

        self.useFixture(fixtures.MockPatchObject(owner, name, replacement))

    def _await_mail(self, seconds):
        with self._mail:
            self._mail.wait()

    def _wake(self, _):
        with self._mail:
            self._mail.notify_all()

    def watch(self, future):
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    def run_until_blocked(self):
        """Until every other thread has ended, or waits for something."""
        _run_while(_a_thread_can_run)

    def run_until_done(self):
        _run_while(lambda: self._running or _a_thread_can_run())


def _a_thread_can_run():
    hub = hubs.get_hub()
    return any(
        due <= hub.clock() and not timer.called
        for due, timer in hub.timers + hub.next_timers
    )


def _run_while(is_at_work):
    deadline = time.monotonic() + interleave.DEADLINE
    while is_at_work():
        if time.monotonic() > deadline:
            raise TimeoutError('the cloud is still at work')
        time.sleep(0.001)
