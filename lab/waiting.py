from __future__ import annotations

from collections.abc import Callable
import time
from typing import TypeVar

from lab.errors import LabError

T = TypeVar('T')


def until(
    check: Callable[[], T | None],
    what: str,
    timeout: float = 300,
    interval: float = 0.3,
) -> T:
    """Return the first true result of `check`."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        if time.monotonic() > deadline:
            raise LabError(f'Gave up after {timeout} s waiting for {what}.')
        time.sleep(interval)
    return result
