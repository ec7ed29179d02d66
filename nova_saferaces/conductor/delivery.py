"""Tells the first delivery of a build's message from a repeat.

Nova would take a repeat for a deleted server, and free the allocation of
the running one.
"""

from __future__ import annotations

from collections.abc import Sequence

from oslo_log import log as logging

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces.cloud import servers
from nova_saferaces.db import leases
from nova_saferaces.db import outages
from nova_saferaces.db import schema

LOG = logging.getLogger(__name__)

_A_DAY = 86400


class Delivery:
    """Any other that comes between `is_first` and `end` is a repeat."""

    def __init__(self, instance_uuids: Sequence[str]) -> None:
        self._instance_uuids = instance_uuids
        # Never taken over: its holder may only have stalled, and Nova's
        # steps cannot be run twice.
        self._lease = leases.Lease(f'build:{min(instance_uuids)}', term=_A_DAY)

    def is_first(self) -> bool:
        try:
            schema.ensure()
            if not self._lease.try_acquire():
                return False
        except (*outages.ERRORS, errors.SchemaNotReady) as error:
            # Repeats are rare, and Nova needs no lease to build.
            LOG.warning(
                'Building with no lease: %s', error_messages.describe(error)
            )
        found = servers.look_up_mappings(self._instance_uuids).values()
        return not any(server.cell_uuid for server in found)

    def end(self) -> None:
        self._lease.release()
