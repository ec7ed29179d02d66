"""Stops Nova's own code from committing once our lease is gone."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
import threading

from nova.db.api import api as api_db
from sqlalchemy import orm

from nova_saferaces.db import leases

_current = threading.local()


@contextlib.contextmanager
def commits_need(lease: leases.Lease) -> Iterator[None]:
    """Make this thread's API database commits check `lease` first."""
    _current.lease = lease
    try:
        yield
    finally:
        _current.lease = None


def check_lease(session: orm.Session) -> None:
    lease = getattr(_current, 'lease', None)
    if lease and session.get_bind().engine is api_db.get_engine():
        lease.check(session)
