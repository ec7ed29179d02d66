"""One call of select_destinations, with a key that both its ends derive."""

from __future__ import annotations

from collections.abc import Sequence
import hashlib
import json
from typing import Any

from nova import exception
from nova import objects
from nova.context import RequestContext

from nova_saferaces.cloud import servers
from nova_saferaces.db import claim_journal


class Request:
    def __init__(
        self,
        context: RequestContext,
        spec: objects.RequestSpec,
        instance_uuids: Sequence[str],
    ) -> None:
        self.context = context
        #: As it arrived. Work on a clone.
        self.spec = spec
        self.instance_uuids = list(instance_uuids)

        destination = field(spec, 'requested_destination')
        self.ignore_hosts = sorted(field(spec, 'ignore_hosts') or [])
        #: Whether the server exists already. Every move and unshelve names
        #: a cell, if only as None; a build never does.
        self.is_move = bool(
            self.ignore_hosts or (destination and 'cell' in destination)
        )
        #: Whether Nova skips the filters, and so the group's policy.
        self.is_forced = bool(
            field(spec, 'force_hosts') or field(spec, 'force_nodes')
        )
        #: Tells apart the calls of one API request: a live migration asks
        #: again with one more host to ignore. Not the fast path's "shape".
        self.shape = _digest(
            self.is_move,
            self.ignore_hosts,
            field(field(spec, 'flavor'), 'flavorid'),
            field(destination, 'host'),
        )
        #: Equal for a request and its duplicates.
        self.key = _digest(context.request_id, self.shape)
        self.lease_name = lease_name(min(self.instance_uuids))

    @property
    def owner(self) -> tuple[str, str]:
        """The project and user that allocations are written for."""
        user_id = field(self.spec, 'user_id') or self.context.user_id
        return self.spec.project_id, user_id

    def facts(
        self, server: servers.Server, **more: Any
    ) -> claim_journal.Facts:
        return facts_of(server, self.is_move, self.key, self.shape, **more)


def facts_of(
    server: servers.Server,
    is_move: bool,
    key: str = '',
    shape: str = '',
    **more: Any,
) -> claim_journal.Facts:
    """With no `key` and `shape`, they belong to no scheduling request."""
    return claim_journal.Facts(
        key=key,
        shape=shape,
        is_move=is_move,
        tracked=server.tracked,
        source=server.host,
        epoch=server.epoch,
        **more,
    )


def cells_for(
    spec: objects.RequestSpec, enabled: Sequence[objects.CellMapping]
) -> list[objects.CellMapping]:
    """The cells in which Nova looks for the request's hosts."""
    destination = field(spec, 'requested_destination')
    cell = field(destination, 'cell')
    if cell and not destination.allow_cross_cell_move:
        return [cell]
    return list(enabled)


def failure(reason: str) -> exception.NoValidHost:
    """For a request that failed although there may be a host for it.

    Nova cleans up only after this class, whose usual text would mislead.
    """
    return exception.NoValidHost(f'Scheduling failed. {reason}')


def lease_name(instance_uuid: str) -> str:
    return f'claim:{instance_uuid}'


def field(owner: objects.base.NovaObject | None, name: str) -> Any:  # noqa: ANN401
    """A Nova object's field, or None if it or the object is not set."""
    if owner is None or not owner.obj_attr_is_set(name):
        return None
    return getattr(owner, name)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
