"""Makes one of Nova's quota checks hold for requests that overlap.

A request writes a reservation, reads those of the others, and has Nova check
with them added. Of two requests, at least one sees the other. The sum may be
too high, so a request that fits waits for nobody, and one that does not is
counted again, exactly, under a lease that such requests take one at a time.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
import contextlib
import dataclasses
import functools
import threading
import time
import uuid

import cachetools
from nova import exception
from oslo_config import cfg
import tenacity

from nova_saferaces import errors
from nova_saferaces.api import http_errors
from nova_saferaces.api import pending
from nova_saferaces.api import usage
from nova_saferaces.db import leases
from nova_saferaces.db import schema

CONF = cfg.CONF

#: More than any limit that Nova or keystone can store.
BEYOND_ANY_LIMIT = 2**32

# Short, since the lease of a recount only puts requests in order. It is safe
# to take from a slow holder.
_RECOUNT_TERM = 5
# Seconds for which a refusal waits in case a request under way is undone.
_REFUSAL_WAIT = 2

# Scopes lately found to have a limit. A stale entry only costs a reservation.
_limited: cachetools.TTLCache[str, bool] = cachetools.TTLCache(10000, ttl=60)
_limited_lock = threading.Lock()


class Miscounted(Exception):
    """Nova refused, but on a count that may be too high."""


@dataclasses.dataclass
class Check(abc.ABC):
    """One call of Nova's that raises OverQuota."""

    #: What is limited, for whom. It is part of each lease's name.
    scope: str
    #: How many servers or rows the request adds.
    count: int
    #: Has Nova check for the given number of them.
    ask: Callable[[int], object]

    @property
    def lease_name(self) -> str:
        """The lease under which a request is counted again, exactly."""
        return f'quota:{self.scope}'

    @abc.abstractmethod
    def note(self) -> str:
        """What the request asks for, as its reservation says it."""

    @abc.abstractmethod
    def run(self, others: list[str | None], exact: bool) -> None:
        """Add the reservations with these notes. May raise Miscounted."""

    def reservations(self, prefix: str) -> list[str | None]:
        return leases.survivors(prefix)


class Rows(Check):
    """Key pairs, server groups and their members, which the API adds."""

    def note(self) -> str:
        return str(self.count)

    def run(self, others: list[str | None], exact: bool) -> None:
        reserved = sum(int(n) for n in others if n and n.isdecimal())
        # Nova checks for one row at a time, and its checks of the request's
        # later rows will not see the other requests.
        self.ask(reserved + self.count if reserved else 1)


@dataclasses.dataclass
class Servers(Check):
    """Instances, cores, RAM and resource classes.

    `count` is 0 if Nova's check leaves out the request itself.
    """

    server: pending.PlannedServer

    @functools.cached_property
    def size(self) -> pending.Size:
        return self.server.size(self.count or 1)

    def note(self) -> str:
        return self.size.as_note()

    def reservations(self, prefix: str) -> list[str | None]:
        # Release 0.2 counts before it reserves, under a lease with no note.
        if None in leases.survivors(self.lease_name):
            raise Miscounted()
        return super().reservations(prefix)

    def run(self, others: list[str | None], exact: bool) -> None:
        correction = usage.Correction(
            self.server.context,
            self.server.project_id,
            pending.of_notes(others),
            exact,
            unchecked=None if self.count else self.size,
        )
        try:
            with usage.current.set(correction):
                self.ask(self.count)
        except exception.OverQuota:
            if others or not correction.was_exact():
                raise Miscounted() from None
            raise


def admit(check: Check, held: contextlib.ExitStack) -> bool:
    """Raise Nova's refusal, or reserve until `held` is closed.

    Returns False, with nothing reserved, if no limit applies.
    """
    with _limited_lock:
        is_known = check.lease_name in _limited
    if not is_known and not _has_limit(check):
        return False
    with http_errors.outage_is_503():
        schema.ensure()
        began = time.monotonic()
        with contextlib.suppress(Miscounted, errors.LeaseLost):
            held.enter_context(_reserved(check, exact=False))
            return True
        if is_known and not _has_limit(check):
            return False
        try:
            _reserve_exactly(check, held, began)
        except (Miscounted, errors.LeaseLost, errors.LeaseTimeout):
            raise http_errors.TryAgain(
                detail='Timed out counting usage against the quota.'
            ) from None
        return True


def forget_limits() -> None:
    with _limited_lock:
        _limited.clear()


def _has_limit(check: Check) -> bool:
    """Nova lets an impossible amount pass only if the quota is unlimited."""
    try:
        check.ask(BEYOND_ANY_LIMIT)
    except exception.OverQuota:
        with _limited_lock:
            _limited[check.lease_name] = True
        return True
    return False


def _reserve_exactly(
    check: Check, held: contextlib.ExitStack, began: float
) -> None:
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type((Miscounted, errors.LeaseLost)),
        stop=tenacity.stop_after_delay(CONF.saferaces.lease_wait),
        wait=tenacity.wait_exponential(multiplier=0.02, max=0.5),
        reraise=True,
    )
    def reserve() -> None:
        if time.monotonic() > began + _REFUSAL_WAIT:
            # What does not fit by itself need not wait for a slow request.
            check.run([], exact=True)
        held.enter_context(_reserved(check, exact=True))

    wait = CONF.saferaces.lease_wait
    term = min(_RECOUNT_TERM, CONF.saferaces.lease_term)
    # The note tells this lease from release 0.2's, which has none.
    hold = functools.partial(
        leases.hold, check.lease_name, note='turn', term=term
    )
    with contextlib.suppress(errors.LeaseTimeout), hold(
        min(wait, _REFUSAL_WAIT)
    ):
        return reserve()
    # The lease's holder may be waiting for a slow request.
    with contextlib.suppress(Miscounted):
        check.run([], exact=True)
    with hold(max(0, wait - _REFUSAL_WAIT)):
        reserve()


@contextlib.contextmanager
def _reserved(check: Check, exact: bool) -> Iterator[None]:
    note, prefix = check.note(), f'admitted:{check.scope}:'
    with leases.hold(prefix + uuid.uuid4().hex, note=note) as ours:
        others = check.reservations(prefix)
        if note in others:
            others.remove(note)
        try:
            check.run(others, exact)
        except exception.OverQuota:
            # Another request may yet be refused, or be counted already.
            if others:
                raise Miscounted() from None
            raise
        # If we stalled, another request has revoked our reservation.
        ours.check()
        yield
