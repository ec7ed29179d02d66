"""Builds and resizes that move on to an alternate host."""

from __future__ import annotations

import threading
from typing import Any

from nova.conductor import manager
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces import placement
from nova_saferaces.claims import allocations
from nova_saferaces.claims import servers
from nova_saferaces.conductor import alternates
from nova_saferaces.conductor import builds

LOG = logging.getLogger(__name__)

_current = threading.local()


class Reschedules(manager.ComputeTaskManager):
    @property
    def report_client(self) -> Any:
        return getattr(_current, 'client', None) or super().report_client

    def build_instances(
        self,
        context: Any,
        instances: Any,
        image: Any,
        filter_properties: Any,
        *args: Any,
        request_spec: Any = None,
        host_lists: Any = None,
        **kwargs: Any,
    ) -> None:
        if host_lists and conf.is_on('idempotent_claims'):
            if not _awaits_host(context, instances[0].uuid):
                LOG.warning('Dropping a repeated reschedule')
                return
            host_lists = [_resumed(context, instances[0].uuid, host_lists[0])]
            _current.client = alternates.ClaimingClient(
                request_spec, host_lists[0], has_no_host=True
            )
        try:
            super().build_instances(
                context,
                instances,
                image,
                filter_properties,
                *args,
                request_spec=request_spec,
                host_lists=host_lists,
                **kwargs,
            )
        finally:
            _current.client = None

    def _cleanup_when_reschedule_fails(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        if conf.is_on('release_claims') and _awaits_host(
            context, instance.uuid
        ):
            builds.free_unbuilt(context, instance.uuid)
        super()._cleanup_when_reschedule_fails(
            context, instance, *args, **kwargs
        )

    def _build_cold_migrate_task(self, *args: Any, **kwargs: Any) -> Any:
        task = super()._build_cold_migrate_task(*args, **kwargs)
        if task.host_list and conf.is_on('idempotent_claims'):
            task.reportclient = alternates.ClaimingClient(
                task.request_spec, task.host_list
            )
        return task


def _awaits_host(context: Any, instance_uuid: str) -> bool:
    """By the cell's database, which every conductor has."""
    rows = servers.in_cell(
        context, lambda conn: servers.instance_rows(conn, [instance_uuid])
    )
    # Nova itself deals with a server that was deleted meanwhile.
    return not rows or servers.from_row(rows[-1], None).awaits_first_host


def _resumed(context: Any, instance_uuid: str, offers: list[Any]) -> list[Any]:
    """The alternates from the one that the server already holds, if any."""
    try:
        held = allocations.read(context, instance_uuid)
    except placement.Unavailable:
        return offers
    for position, offer in enumerate(offers):
        request = alternates.request_of(offer)
        if request and held.includes(allocations.amounts_of(request)):
            return offers[position:]
    return offers
