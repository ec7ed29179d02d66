"""Frees what a failed request, build or move claimed.

Nothing here raises, since the caller is reporting the failure that led here.
What cannot be done at once is tried again, and is noted for the sweep in case
this process ends first.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from nova import exception
from oslo_config import cfg
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces.claims import release
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.db import claim_journal
from nova_saferaces.db import cleanups
from nova_saferaces.db import leases
from nova_saferaces.db import outages
from nova_saferaces.db import schema

CONF = cfg.CONF
LOG = logging.getLogger(__name__)


class Watch:
    """Notes, before a request is sent, what is not the request's to free."""

    def __init__(self, request: requests.Request) -> None:
        """Raises NoValidHost, after which every caller of Nova's cleans up."""
        self._request = request
        self._facts = {}
        for uuid in request.instance_uuids:
            if request.is_move:
                self._facts[uuid] = self._before_move(uuid)
            else:
                self._facts[uuid] = request.facts(servers.Server(uuid, True))

    def give_up(self) -> None:
        note_for_sweep(self._facts)
        # A build is freed once it is buried.
        if self._request.is_move:
            try:
                with outages.not_waiting():
                    self._free_destinations()
            except Exception as error:
                cause = error_messages.describe(error)
                LOG.warning('Cannot yet free what was claimed: %s', cause)

    def _before_move(self, instance_uuid: str) -> claim_journal.Facts:
        context = self._request.context
        try:
            server = servers.look_up_one(context, instance_uuid)
            held = allocations.read(context, instance_uuid)
            kept = release.providers_to_keep(context, server, held)
            return self._request.facts(server, kept=kept)
        except errors.PlacementUnavailable as error:
            cause = error_messages.describe(error)
            reason = 'The placement service is unavailable.'
        except outages.ERRORS as error:
            cause, reason = error_messages.describe(error), outages.MESSAGE
        LOG.warning('Cannot schedule the move of %s: %s', instance_uuid, cause)
        raise exception.NoValidHost(reason=reason)

    def _free_destinations(self) -> None:
        # Long enough for the lease of a dead scheduler to run out.
        wait = min(CONF.saferaces.lease_wait, 2 * CONF.saferaces.lease_term)
        with leases.hold(self._request.lease_name, wait):
            for uuid, facts in self._facts.items():
                release.free_destination(
                    self._request.context, uuid, facts, must_be_idle=False
                )


def note_for_sweep(facts: Mapping[str, claim_journal.Facts]) -> None:
    """A cell's conductor has nowhere to note it."""
    cleanups.run(
        f'note the failed request of {min(facts)}',
        lambda: schema.is_available() and release.abandon(facts),
    )


def free_buried(context: Any, instance_uuids: Collection[str]) -> None:
    """Free those of the servers that are now in cell0."""
    _free_builds(
        instance_uuids, lambda: release.free_buried(context, instance_uuids)
    )


def free_unbuilt(context: Any, instance_uuid: str) -> None:
    """Free a server that this conductor holds and will send to no host."""
    _free_builds(
        [instance_uuid], lambda: allocations.delete(context, instance_uuid)
    )


def _free_builds(uuids: Collection[str], free: Callable[[], object]) -> None:
    if not uuids or not conf.is_on('release_claims'):
        return
    if not cleanups.run(f'free the failed build of {min(uuids)}', free):
        note_for_sweep(
            {
                uuid: requests.facts_of(servers.Server(uuid, True), False)
                for uuid in uuids
            }
        )


def free_if_deleted(context: Any, instance_uuid: str) -> None:
    """Call after a claim, which may have come too late for a delete to free.

    `context` points at the server's cell.
    """

    def free() -> None:
        server = release.look_up_in_cell(context, instance_uuid)
        if server.deleted:
            release.free_deleted(context, instance_uuid)
        elif server.task_state == 'deleting':
            # The API frees a server first, and marks it deleted after.
            raise errors.Failure('it is still being deleted')

    if conf.is_on('release_claims'):
        cleanups.run(f'free server {instance_uuid} if it is deleted', free)
