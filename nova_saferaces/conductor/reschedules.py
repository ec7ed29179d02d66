"""Builds and resizes that move on to an alternate host."""

from __future__ import annotations

import functools
import threading
from typing import Any

from nova.conductor import manager
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.claims import groups
from nova_saferaces.claims import release
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.conductor import alternates
from nova_saferaces.conductor import dispatch
from nova_saferaces.conductor import faults
from nova_saferaces.conductor import give_up
from nova_saferaces.db import cleanups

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
        uuid = instances[0].uuid
        try:
            with dispatch.noting_messages() as messages:
                if host_lists and conf.is_on('idempotent_claims'):
                    server = release.look_up_in_cell(context, uuid)
                    if _has_moved_on(server, filter_properties):
                        LOG.warning(
                            'Dropping a repeated reschedule of %s', uuid
                        )
                        return
                    host_lists = [_resumed(context, uuid, host_lists[0])]
                    _current.client = alternates.ClaimingClient(
                        request_spec, host_lists[0], has_no_host=True
                    )
                with dispatch.keeping_rules_of(groups.group_of(request_spec)):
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
        except Exception as error:
            if not messages:
                end = functools.partial(
                    self._end_reschedule,
                    context,
                    instances[0],
                    error,
                    request_spec,
                    kwargs.get('requested_networks'),
                )
                cleanups.run(f'end the failed build of {uuid}', end)
            raise
        finally:
            _current.client = None
            # Nova claims the alternate, and only then notices a deletion.
            give_up.free_if_deleted(context, uuid)

    def _end_reschedule(
        self, context: Any, instance: Any, error: Exception, *args: Any
    ) -> None:
        """End a server that Nova would leave in BUILD for ever."""
        if release.look_up_in_cell(context, instance.uuid).awaits_first_host:
            end = self._cleanup_when_reschedule_fails
            faults.while_handling(error, end, context, instance, error, *args)

    def _cleanup_when_reschedule_fails(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        if release.look_up_in_cell(context, instance.uuid).awaits_first_host:
            give_up.free_unbuilt(context, instance.uuid)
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


def _has_moved_on(server: servers.Server, properties: Any) -> bool:
    """Whether another attempt was made since this message left."""
    if not server.host:
        return server.vm_state == 'error' and not server.task_state
    # A lagging database may still show the node that failed.
    tried = map(tuple, (properties.get('retry') or {}).get('hosts', ()))
    return (
        server.vm_state != 'building'
        or (server.host, server.nodename) not in tried
    )


def _resumed(context: Any, instance_uuid: str, offers: list[Any]) -> list[Any]:
    """The alternates from the one that the server already holds, if any."""
    try:
        held = allocations.read(context, instance_uuid)
    except errors.PlacementUnavailable:
        return offers
    for position, offer in enumerate(offers):
        request = alternates.request_of(offer)
        if request and held.includes(allocations.amounts_of(request)):
            return offers[position:]
    return offers
