"""Mutual exclusion across processes, as rows in the API database.

A lease is taken by a committed INSERT or a compare-and-swap UPDATE, which
hold on a multi-writer Galera cluster where row locks do not. A stalled holder
can outlive its lease, so a write that depends on one calls `Lease.check` in
its own transaction, or after it.
"""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
import os
import random
import threading
import time
import uuid
import weakref

from oslo_config import cfg
from oslo_db import exception as db_exc
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces import threads
from nova_saferaces.db import cleanups
from nova_saferaces.db import engine
from nova_saferaces.db import outages
from nova_saferaces.db.tables import LEASES

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_FIRST_POLL = 0.005
_SLOWEST_POLL = 0.2
# A holder that keeps a lease this long may have stalled.
_STALL = 3

_NAME, _OWNER = sa.bindparam('our_name'), sa.bindparam('our_owner')
_OURS = sa.and_(LEASES.c.name == _NAME, LEASES.c.owner == _OWNER)
_HAS_EXPIRED = LEASES.c.expires_at <= engine.Now()
_EXPIRY = engine.Now() + sa.bindparam('term', type_=sa.BigInteger)
_TAKEN = {
    'owner': _OWNER,
    'acquired_at': engine.Now(),
    'expires_at': _EXPIRY,
    'checks': 0,
    'note': sa.bindparam('our_note'),
}
_CREATE = LEASES.insert().values(name=_NAME, **_TAKEN)
# The row is already ours if an earlier try committed but lost its reply.
_TAKE_OVER = (
    LEASES.update()
    .where(LEASES.c.name == _NAME, sa.or_(_HAS_EXPIRED, _OURS))
    .values(_TAKEN)
)
_RENEW = LEASES.update().where(_OURS).values(expires_at=_EXPIRY)
_CHECK = LEASES.update().where(_OURS).values(checks=LEASES.c.checks + 1)
_RELEASE = LEASES.delete().where(_OURS)
_REVOKE = LEASES.delete().where(LEASES.c.name == _NAME, _HAS_EXPIRED)
_HELD_FOR = sa.select(engine.Now() - LEASES.c.acquired_at).where(
    LEASES.c.name == _NAME, ~_HAS_EXPIRED
)


class Lease:
    def __init__(
        self, name: str, note: str | None = None, term: float | None = None
    ) -> None:
        self.name = name
        self.owner = f'{CONF.host[:200]}:{os.getpid()}:{uuid.uuid4().hex}'
        self.note = note
        self.term = term or CONF.saferaces.lease_term
        self._term = engine.milliseconds(self.term)
        self._ours = {'our_name': name, 'our_owner': self.owner}

    def try_acquire(self) -> bool:
        values = {**self._ours, 'term': self._term, 'our_note': self.note}
        try:
            try:
                engine.change(_CREATE, **values)
                return True
            except db_exc.DBDuplicateEntry:
                return bool(engine.change(_TAKE_OVER, **values))
        except outages.ERRORS:
            self.release()  # The commit may have landed.
            raise

    def renew(self) -> bool:
        return bool(engine.change(_RENEW, term=self._term, **self._ours))

    def check(
        self, transaction: sa.Connection | sa.orm.Session | None = None
    ) -> None:
        """Raise LeaseLost unless the lease has been ours all along.

        Given a transaction, nobody can take the lease before that commits.
        """
        if transaction is None:
            matched = engine.change(_CHECK, **self._ours)
        else:
            matched = transaction.execute(_CHECK, self._ours).rowcount
        if not matched:
            raise errors.LeaseLost(self.name)

    def release(self) -> None:
        cleanups.run(
            f'release lease {self.name}',
            lambda: engine.change(_RELEASE, **self._ours),
        )


@contextlib.contextmanager
def hold(
    name: str,
    wait: float | None = None,
    note: str | None = None,
    term: float | None = None,
    is_optional: bool = False,
) -> Iterator[Lease]:
    """Take a lease and renew it for the length of the block.

    Only `lease_waiters` threads of a process wait for a stalled holder, or
    for any holder if the lease `is_optional`. The others get LeaseTimeout.
    """
    lease = Lease(name, note, term)
    wait = CONF.saferaces.lease_wait if wait is None else wait
    began = time.monotonic()
    try:
        _acquire(lease, began + wait, is_optional)
    finally:
        metrics.lease_waited(name, time.monotonic() - began)
    done = threading.Event()
    try:
        threads.start(lambda: _keep_renewing(lease, done))
        yield lease
    finally:
        done.set()
        lease.release()


def overwrite(name: str, note: str, term: float) -> None:
    """For a row that only carries its note, and is nobody's in particular."""
    expiry = engine.Now() + engine.milliseconds(term)
    update = LEASES.update().where(LEASES.c.name == name)
    if not engine.change(update.values(note=note, expires_at=expiry)):
        Lease(name, note, term).try_acquire()


def live(prefix: str) -> dict[str, str | None]:
    """The unexpired leases whose names start so, and their notes."""
    query = sa.select(LEASES.c.name, LEASES.c.note).where(
        LEASES.c.name.startswith(prefix, autoescape=True),
        LEASES.c.expires_at > engine.Now(),
    )
    return {row.name: row.note for row in engine.rows(query)}


def survivors(prefix: str) -> list[str | None]:
    """As `live`, but only the notes, and it revokes the expired leases."""
    query = sa.select(LEASES.c.name, LEASES.c.note, _HAS_EXPIRED).where(
        LEASES.c.name.startswith(prefix, autoescape=True)
    )
    return [
        note
        for name, note, has_expired in engine.rows(query)
        if not (has_expired and revoke_if_expired(name))
    ]


def revoke_if_expired(name: str) -> bool:
    """Make sure that a holder who let the lease run out cannot go on."""
    return bool(engine.change(_REVOKE, our_name=name))


def purge(older_than: float) -> None:
    """Forget leases that dead holders left behind."""
    cutoff = engine.Now() - engine.milliseconds(older_than)
    # Found by a plain read, so that no live row is locked.
    old = sa.select(LEASES.c.name).where(LEASES.c.expires_at < cutoff)
    for names in engine.chunks(row.name for row in engine.rows(old)):
        engine.change(
            LEASES.delete().where(
                LEASES.c.name.in_(names), LEASES.c.expires_at < cutoff
            )
        )


class _Queue:
    """Lines up a process's waiters, so that only the first one polls."""

    def __init__(self) -> None:
        self.head = threading.Lock()
        self.slots = threading.Semaphore(CONF.saferaces.lease_waiters)
        self.is_stalled = False


_queues: weakref.WeakValueDictionary[str, _Queue] = (
    weakref.WeakValueDictionary()
)


def _acquire(lease: Lease, deadline: float, is_optional: bool) -> None:
    # Two queues made at once for one name would only mean two pollers.
    queue = _queues.setdefault(lease.name, _Queue())
    has_slot = queue.slots.acquire(blocking=False)
    while not has_slot:
        if is_optional or queue.is_stalled or time.monotonic() > deadline:
            raise errors.LeaseTimeout(lease.name)
        has_slot = queue.slots.acquire(timeout=_SLOWEST_POLL)
    with contextlib.ExitStack() as stack:
        stack.callback(queue.slots.release)
        if not queue.head.acquire(timeout=max(0, deadline - time.monotonic())):
            raise errors.LeaseTimeout(lease.name)
        stack.callback(queue.head.release)
        _poll(lease, deadline, queue)


def _poll(lease: Lease, deadline: float, queue: _Queue) -> None:
    delay = _FIRST_POLL
    while not lease.try_acquire():
        is_held = True
        while is_held:
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                raise errors.LeaseTimeout(lease.name)
            time.sleep(min(remaining, delay * random.uniform(0.5, 1)))
            delay = min(delay * 1.3, _SLOWEST_POLL)
            ages = engine.rows(_HELD_FOR, our_name=lease.name)
            is_held = bool(ages)
            queue.is_stalled = is_held and ages[0][0] / 1000 > _STALL
    queue.is_stalled = False


def _keep_renewing(lease: Lease, done: threading.Event) -> None:
    term = lease.term
    last_renewal = time.monotonic() + CONF.saferaces.lease_max_hold - term
    while not done.wait(term / 3):
        if time.monotonic() > last_renewal:
            LOG.warning('Lease %s is held too long to renew', lease.name)
            return
        try:
            if not lease.renew():
                if not done.is_set():
                    LOG.warning('Lease %s ran out and was taken', lease.name)
                return
        except Exception as error:
            LOG.warning('Cannot renew lease %s: %s', lease.name, error)
