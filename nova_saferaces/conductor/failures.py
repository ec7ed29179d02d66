"""Frees what a failed request, build or move claimed.

Nothing here raises, since the caller is reporting the failure that led here.
What cannot be done at once is tried again, and is recorded for the sweep in
case this process ends first.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from nova.context import RequestContext

from nova_saferaces import errors
from nova_saferaces.claims import release
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.db import claim_journal
from nova_saferaces.db import cleanups
from nova_saferaces.db import schema


class Releaser:
    """Frees the claims of builds and of deleted servers, if `is_on`."""

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on

    def free_buried(
        self, context: RequestContext, uuids: Collection[str]
    ) -> None:
        """Free those of the servers that are in cell0, which none leaves."""

        def free() -> None:
            for server in servers.look_up_mappings(uuids).values():
                if server.is_buried:
                    release.free_failed_build(context, server.uuid)

        self._free_builds(uuids, free)

    def free_unbuilt(self, context: RequestContext, uuid: str) -> None:
        """Free a server that this conductor will send to no host."""
        self._free_builds([uuid], lambda: allocations.delete(context, uuid))

    def free_if_deleted(self, context: RequestContext, uuid: str) -> None:
        """Call after a claim, which may have come after the delete's clean-up.

        `context` points at the server's cell.
        """

        def free() -> None:
            server = servers.look_up_one_in_cell(context, uuid)
            if server.deleted:
                release.free_deleted(context, uuid)
            elif server.task_state == 'deleting':
                # The API frees a server first, and marks it deleted after.
                raise errors.Failure('it is still being deleted')

        if self.is_on:
            cleanups.run(f'free server {uuid} if it is deleted', free)

    def _free_builds(
        self, uuids: Collection[str], free: Callable[[], object]
    ) -> None:
        if not uuids or not self.is_on:
            return
        if not cleanups.run(f'free the failed build of {min(uuids)}', free):
            record_for_sweep(
                {
                    uuid: requests.facts_of(servers.Server(uuid, True), False)
                    for uuid in uuids
                }
            )


def record_for_sweep(facts: Mapping[str, claim_journal.Facts]) -> None:
    """Does nothing in a cell's conductor, which has no claim journal."""
    cleanups.run(
        f'note the failed request of {min(facts)}',
        lambda: schema.is_available() and release.abandon(facts),
    )


def while_handling(
    error: Exception, record: Callable[..., object], *args: Any
) -> None:
    """Nova records a fault from the exception that is being handled."""
    traceback = error.__traceback__
    try:
        raise error
    except Exception:
        # Raising adds to the traceback, which would grow with each try.
        error.__traceback__ = traceback
        record(*args)
