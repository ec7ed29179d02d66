"""What a run has made, and how to take it away again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
import contextlib
import itertools
import secrets
import time

from nova_saferaces.probes import errors

UNDO_ATTEMPTS = 3


class Cleanup:
    """Nested scopes of undo steps: the run, a probe, a trial.

    A step is recorded before the thing is made, as a create whose reply is
    lost may still have happened. So every step must be idempotent, and must
    cope with a thing that never came to be.
    """

    def __init__(self) -> None:
        self.prefix = f'saferaces-probe-{secrets.token_hex(4)}'
        # What could not be removed, and why.
        self.leftovers: dict[str, str] = {}
        # A signal handler may set it. It is read between API calls, so that
        # clean-up does not race with a create that is still in flight.
        self.interrupted = False
        self._serial = itertools.count(1)
        self._scopes: list[dict[str, Callable[[], None]]] = []

    def new_name(self) -> str:
        return f'{self.prefix}-{next(self._serial)}'

    def check_interrupt(self) -> None:
        if self.interrupted:
            raise errors.CannotTell('interrupted')

    def will_make(
        self, what: str, undo: Callable[[], None], whole_run: bool = False
    ) -> None:
        self.check_interrupt()
        steps = self._scopes[0 if whole_run else -1]
        steps.pop(what, None)
        steps[what] = undo

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self._scopes.append({})
        try:
            yield
        finally:
            for what, undo in reversed(self._scopes.pop().items()):
                self._undo(what, undo)

    def _undo(self, what: str, undo: Callable[[], None]) -> None:
        for attempt in range(UNDO_ATTEMPTS):
            time.sleep(attempt)
            try:
                undo()
            except Exception as error:
                # One stuck thing must not strand the others.
                self.leftovers[what] = errors.first_line(error)
            else:
                self.leftovers.pop(what, None)
                return
