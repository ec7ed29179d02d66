"""Waits for a database that is failing over, restarting or read-only."""

from __future__ import annotations

from collections.abc import Callable
import contextlib
import time
from typing import TypeVar

from oslo_config import cfg
from oslo_db import exception as db_exc
import sqlalchemy as sa
import tenacity

from nova_saferaces import threads

CONF = cfg.CONF

T = TypeVar('T')

#: What a statement can raise. oslo.db lets some of SQLAlchemy's through.
ERRORS = (db_exc.DBError, sa.exc.SQLAlchemyError)
#: What a user is told.
MESSAGE = 'The database is unavailable.'

# MySQL's codes for transient faults that oslo.db has no exception for.
_TRANSIENT = (
    1020,  # The row changed under the transaction.
    1040,  # Too many connections.
    1047,  # The Galera node is not ready.
    1053,  # The server is shutting down.
    1180,  # The commit failed.
    1205,  # A wait timed out. oslo.db knows this only in English.
    1213,  # A deadlock, or a Galera conflict as Percona words it.
    1290,  # The server is read-only.
    1792,  # The transaction is read-only.
    1836,  # The storage engine is read-only.
    1927,  # The connection was killed.
)
# PostgreSQL's: read-only, shutting down, starting up.
_TRANSIENT_STATES = ('25006', '57P01', '57P03')

# Even a caller that cannot wait gets past a deadlock or a stale connection.
_LEAST_ATTEMPTS = 3
# The most that the API and commands wait, since someone waits for them.
_SHORT_WAIT = 10
_PAUSE = tenacity.wait_random_exponential(multiplier=0.02, max=2)

_is_patient = False
_skips_wait: threads.Current[bool] = threads.Current()
# When this process's reads and its writes first and last failed.
_failing: dict[str, tuple[float, float]] = {}


def wait_in_full() -> None:
    """Wait the whole `database_wait`: this service has no user waiting."""
    global _is_patient
    _is_patient = True


def not_waiting() -> contextlib.AbstractContextManager[None]:
    """Do not wait out an outage: for work that can be put off or skipped."""
    return _skips_wait.set(True)


def ride_out(work: Callable[[], T], kind: str = 'read') -> T:
    """Repeat a 'read' or 'write' until the database takes it.

    The wait counts from when the process first saw the outage, so the later
    steps of a request do not each wait again.
    """
    try:
        result = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            # Older releases of tenacity go by the name of the parameter.
            stop=lambda retry_state: _has_lasted(retry_state, kind),
            wait=_PAUSE,
            reraise=True,
        )(work)
    except sa.exc.DBAPIError as error:
        if _is_transient(error):
            raise db_exc.DBConnectionError(error) from error
        raise
    _failing.pop(kind, None)
    return result


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, (db_exc.DBConnectionError, db_exc.DBDeadlock)):
        return True
    cause = getattr(getattr(error, 'inner_exception', error), 'orig', None)
    code = next(iter(getattr(cause, 'args', ())), None)
    return (
        code in _TRANSIENT or getattr(cause, 'pgcode', '') in _TRANSIENT_STATES
    )


def _has_lasted(state: tenacity.RetryCallState, kind: str) -> bool:
    now = time.monotonic()
    first, last = _failing.get(kind, (now, now))
    if now - last > _SHORT_WAIT:
        first = now  # That was another outage.
    _failing[kind] = (first, now)
    lasted = now - min(first, state.start_time)
    # One attempt can itself wait long, for a lock or for a node that lags.
    has_tried = (
        state.attempt_number >= _LEAST_ATTEMPTS
        or now - state.start_time > _SHORT_WAIT
    )
    return has_tried and lasted >= _longest_wait()


def _longest_wait() -> float:
    if _skips_wait.get():
        return 0
    wait: float = CONF.saferaces.database_wait
    return wait if _is_patient else min(wait, _SHORT_WAIT)
