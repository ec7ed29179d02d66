"""Tries a clean-up that failed again until it is done.

They wait in memory, because the database may be what failed, and a cell's
conductor has no table to note them in. The audit finds what a restart drops.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
import dataclasses
import threading
import time

from oslo_log import log as logging

from nova_saferaces import error_messages
from nova_saferaces.db import outages

LOG = logging.getLogger(__name__)

_MOST_WAITING = 10000
_LONGEST_WAIT = 86400
_PAUSE = 2


@dataclasses.dataclass
class _Cleanup:
    what: str
    work: Callable[[], object]
    began: float
    failure: str | None = None


_waiting: collections.deque[_Cleanup] = collections.deque()
_retrying = threading.Lock()
_starting = threading.Lock()
_thread: threading.Thread | None = None


def run(what: str, work: Callable[[], object]) -> bool:
    """Run `work`, which must be safe to repeat; False if it has to wait.

    Never raises. `what` ends the sentence "Cannot yet ...".
    """
    cleanup = _Cleanup(what, work, time.monotonic())
    if _attempt(cleanup):
        return True
    if len(_waiting) < _MOST_WAITING:
        _waiting.append(cleanup)
        _start_thread()
    else:
        LOG.error('Too many clean-ups wait; not trying again to %s', what)
    return False


def retry() -> None:
    """Try each waiting clean-up once, oldest first."""
    with _retrying:
        for _ in range(len(_waiting)):
            cleanup = _waiting.popleft()
            if _attempt(cleanup):
                LOG.info('Managed to %s', cleanup.what)
            elif time.monotonic() - cleanup.began > _LONGEST_WAIT:
                LOG.error('Giving up trying to %s', cleanup.what)
            else:
                _waiting.append(cleanup)


def forget() -> None:
    """For the end of a test, whose databases go away."""
    with _retrying:
        _waiting.clear()


def _attempt(cleanup: _Cleanup) -> bool:
    try:
        with outages.not_waiting():
            cleanup.work()
    except Exception as error:
        failure = error_messages.describe(error)
        if failure != cleanup.failure:
            LOG.warning('Cannot yet %s: %s', cleanup.what, failure)
        cleanup.failure = failure
        return False
    return True


def _start_thread() -> None:
    global _thread
    with _starting:
        if not _thread or not _thread.is_alive():
            _thread = threading.Thread(
                target=_keep_retrying, name='cleanups', daemon=True
            )
            _thread.start()


def _keep_retrying() -> None:
    global _thread
    while True:
        time.sleep(_PAUSE)
        retry()
        with _retrying, _starting:
            if not _waiting:
                _thread = None
                return
