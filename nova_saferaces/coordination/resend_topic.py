"""The topic that only protected schedulers serve, and whether any is up."""

from __future__ import annotations

import uuid

from nova_saferaces.db import leases

TOPIC = 'scheduler_saferaces'
#: The RPC namespace of the ping that precedes a request on TOPIC.
NAMESPACE = 'saferaces'

PREFIX = 'scheduler:'
# Long, since periodic tasks start late and can be held up. The ping is what
# tells that a scheduler has died.
_TERM = 300


class Announcement:
    """Says, in the API database, that one scheduler worker serves TOPIC."""

    def __init__(self) -> None:
        self._lease = leases.Lease(PREFIX + uuid.uuid4().hex, term=_TERM)

    def renew(self) -> None:
        if not self._lease.renew():
            # A new owner, since the release of a failed try may still come.
            self._lease = leases.Lease(self._lease.name, term=_TERM)
            self._lease.try_acquire()

    def withdraw(self) -> None:
        self._lease.release()


def announced() -> frozenset[str]:
    return frozenset(leases.live(PREFIX))
