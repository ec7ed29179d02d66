"""Frees what a failed request, build or move claimed, or tells the sweep."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from nova import exception
from oslo_config import cfg
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces import placement
from nova_saferaces.claims import allocations
from nova_saferaces.claims import release
from nova_saferaces.claims import request as requests
from nova_saferaces.claims import servers
from nova_saferaces.db import journal
from nova_saferaces.db import leases
from nova_saferaces.db import schema

CONF = cfg.CONF
LOG = logging.getLogger(__name__)


class Watch:
    """Notes, before a request is sent, what is not the request's to free."""

    def __init__(self, request: requests.Request) -> None:
        self._request = request
        self._facts = {}
        for uuid in request.instance_uuids:
            if request.is_move:
                self._facts[uuid] = self._before_move(uuid)
            else:
                self._facts[uuid] = request.facts(servers.Server(uuid, True))

    def give_up(self) -> None:
        """Never raises: the caller is reporting the failure that led here."""
        try:
            release.abandon(self._facts)
            # A build is freed once it is buried.
            if self._request.is_move:
                self._free_destinations()
        except Exception as error:
            LOG.warning('Cannot yet free what the request claimed: %r', error)

    def _before_move(self, instance_uuid: str) -> journal.Facts:
        context = self._request.context
        server = servers.look_up_one(context, instance_uuid)
        try:
            held = allocations.read(context, instance_uuid)
            kept = release.providers_to_keep(context, server, held)
        except placement.Unavailable as error:
            LOG.warning('Placement is unavailable: %s', error)
            raise exception.NoValidHost(
                reason='The placement service is unavailable.'
            ) from None
        return self._request.facts(server, kept=kept)

    def _free_destinations(self) -> None:
        # Long enough for the lease of a dead scheduler to run out.
        wait = min(CONF.saferaces.lease_wait, 2 * CONF.saferaces.lease_term)
        with leases.hold(self._request.lease_name, wait):
            for uuid, facts in self._facts.items():
                release.free_destination(
                    self._request.context, uuid, facts, must_be_idle=False
                )


def free_buried(context: Any, instance_uuids: Collection[str]) -> None:
    """Free servers now in cell0, or leave that to the sweep."""
    try:
        release.free_buried(context, instance_uuids)
    except placement.Unavailable as error:
        _leave_to_sweep(instance_uuids, error)


def free_unbuilt(context: Any, instance_uuid: str) -> None:
    """Free a server that this conductor holds and will send to no host."""
    try:
        allocations.delete(context, instance_uuid)
    except placement.Unavailable as error:
        _leave_to_sweep([instance_uuid], error)


def _leave_to_sweep(instance_uuids: Collection[str], why: Exception) -> None:
    """Never raises. A cell's conductor has to leave it to the audit."""
    LOG.warning('Cannot yet free builds %s: %s', sorted(instance_uuids), why)
    facts = {
        uuid: requests.facts_of(servers.Server(uuid, True), is_move=False)
        for uuid in instance_uuids
    }
    try:
        if schema.is_available():
            release.abandon(facts)
    except Exception as error:
        LOG.warning('Nor can that be noted for the sweep: %r', error)


def after_failed_move(context: Any, instance_uuid: str) -> None:
    """Never raises: the caller is reporting the failure that led here."""
    try:
        if not conf.is_on('release_claims') or not schema.is_available():
            return
        server = servers.look_up_one(context, instance_uuid)
        move = server.move
        if not move or not move.has_failed or move.source != server.host:
            return
        facts = requests.facts_of(server, is_move=True, hand_back=True)
        release.abandon({instance_uuid: facts})
        release.hand_back_source(context, instance_uuid, facts)
    except Exception as error:
        LOG.warning('Cannot yet undo the move of %s: %r', instance_uuid, error)
