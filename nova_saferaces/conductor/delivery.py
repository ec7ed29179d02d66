"""Tells the first delivery of a build's message from a repeat.

Nova would take a repeat for a deleted server, and free the allocation of
the running one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
import contextlib

from nova_saferaces import conf
from nova_saferaces import metrics
from nova_saferaces.claims import servers
from nova_saferaces.db import leases
from nova_saferaces.db import schema

_A_DAY = 86400


@contextlib.contextmanager
def of_build(instance_uuids: Sequence[str]) -> Iterator[bool]:
    """Yields whether it is the first. Any that comes meanwhile is not."""
    if not conf.is_on('release_claims'):
        yield True
        return
    schema.ensure()
    # Never taken over: its holder may only have stalled, and Nova's steps
    # cannot be run twice.
    lease = leases.Lease(f'build:{min(instance_uuids)}', term=_A_DAY)
    if not lease.try_acquire():
        metrics.count(metrics.DUPLICATE_ABSORBED)
        yield False
        return
    try:
        found = servers.look_up_mappings(instance_uuids).values()
        is_repeat = any(server.cell_uuid for server in found)
        if is_repeat:
            metrics.count(metrics.DUPLICATE_ABSORBED)
        yield not is_repeat
    finally:
        lease.release()
