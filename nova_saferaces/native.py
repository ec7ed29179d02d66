"""Real threads, also under eventlet.

In an idle WSGI worker nothing runs green threads. Work that runs here must
share no lock with the service, so it does not log.
"""

from __future__ import annotations

from collections.abc import Callable
import importlib
import sys
from typing import Any


def repeat(step: Callable[[], None], pause: float) -> None:
    """Call `step`, which must not raise, until the process ends."""
    sleep = _unpatched('time').sleep

    def loop() -> None:
        while True:
            sleep(pause)
            step()

    _unpatched('_thread').start_new_thread(loop, ())


def _unpatched(module: str) -> Any:
    patcher = sys.modules.get('eventlet.patcher')
    load = patcher.original if patcher else importlib.import_module
    return load(module)
