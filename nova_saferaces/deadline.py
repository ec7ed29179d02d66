"""Gives up on calls that have no timeout of their own. For commands only."""

from __future__ import annotations

from collections.abc import Callable
import threading
import time
from typing import Any, Generic, TypeVar

from nova_saferaces import causes

T = TypeVar('T')


class Call(Generic[T]):
    """Starts at once, in a thread that cannot keep the command running."""

    def __init__(
        self, seconds: float, work: Callable[..., T], *args: Any
    ) -> None:
        self._seconds = seconds
        self._ends = time.monotonic() + seconds
        self._done = threading.Event()
        self._error: Exception | None = None
        threading.Thread(
            target=self._run, args=(work, args), daemon=True
        ).start()

    def result(self) -> T:
        if not self._done.wait(max(0, self._ends - time.monotonic())):
            raise causes.Failure(f'no answer in {self._seconds:g} seconds')
        if self._error:
            raise self._error
        return self._value

    def _run(self, work: Callable[..., T], args: tuple[Any, ...]) -> None:
        try:
            self._value = work(*args)
        except Exception as error:
            self._error = error
        finally:
            self._done.set()
