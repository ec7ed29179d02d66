"""A first build: every server reaches a host, or is failed and freed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
import contextlib
import dataclasses
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.context import RequestContext
from oslo_config import cfg
from oslo_db import exception as db_exc
from oslo_log import log as logging

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.claims import groups
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers
from nova_saferaces.conductor import cell_members
from nova_saferaces.conductor import failures
from nova_saferaces.conductor import operation
from nova_saferaces.db import cleanups
from nova_saferaces.db import leases
from nova_saferaces.db import outages
from nova_saferaces.db import schema

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

# So long that a build's lease is never taken over: its holder may only have
# stalled, and Nova's steps cannot be run twice.
_LEASE_TERM = 86400


@dataclasses.dataclass
class FirstBuild(operation.Operation):
    """One call of `schedule_and_build_instances`."""

    tasks: operation.TaskManager
    context: RequestContext
    #: The call's other arguments.
    message: dict[str, Any]
    #: The chosen host of each server, once scheduling has succeeded.
    _hosts: dict[str, str] = dataclasses.field(default_factory=dict)

    def run(self, stock: Callable[..., None]) -> None:
        specs = self.message['request_specs']
        uuids = [spec.instance_uuid for spec in specs]
        group = operation.group_of(self.tasks, specs[0])
        if groups.is_hard(group):
            cell_members.record_membership(
                self.message['build_requests'], group
            )
        lease = leases.Lease(f'build:{min(uuids)}', term=_LEASE_TERM)
        with operation.running.set(self), contextlib.ExitStack() as stack:
            stack.callback(lease.release)
            try:
                if _is_repeat(lease, uuids):
                    LOG.warning('Dropping a repeated build of %s', uuids[0])
                    metrics.count(metrics.DUPLICATE_ABSORBED)
                    return
                stock(self.context, **self.message)
            except db_exc.DBDuplicateEntry:
                raise  # A stock conductor is building these servers too.
            except Exception as error:
                # Keep the lease, so that no repeat builds the failing servers.
                stack.pop_all()
                self._fail(error, lease)
                raise
        cleanups.run(
            f'free the deleted servers built with {uuids[0]}',
            self._free_deleted,
        )

    def after_scheduling(
        self, instance_uuids: Sequence[str], host_lists: operation.HostLists
    ) -> None:
        for uuid, hosts in zip(instance_uuids, host_lists):
            self._hosts[uuid] = hosts[0].service_host

    def before_build(self, message: dict[str, Any]) -> None:
        self.done.add(message['instance'].uuid)
        if self.tasks.switches.ensure_retry:
            _ensure_retry(
                message['filter_properties'], message['host'], message['node']
            )

    def _free_deleted(self) -> None:
        """Nova frees a server that was deleted while it was scheduled, but
        does not notice if placement cannot be reached."""
        skipped = [uuid for uuid in self._hosts if uuid not in self.done]
        for server in servers.look_up_mappings(skipped).values():
            if server.deleted or not server.tracked:
                self.tasks.releaser.free_unbuilt(self.context, server.uuid)

    def _fail(self, error: Exception, lease: leases.Lease) -> None:
        """Fail the servers that Nova would leave in BUILD; then release."""
        requests = zip(
            self.message['build_requests'], self.message['request_specs']
        )
        left = collections.deque(
            (request, spec)
            for request, spec in requests
            if spec.instance_uuid not in self.done
        )

        def fail_all() -> None:
            while left:
                # If this server raises, the next try starts with another.
                left.rotate(-1)
                failures.while_handling(
                    error, self._fail_one, error, *left[-1]
                )
                left.pop()
            lease.release()

        cleanups.run(f'end failed build {self.context.request_id}', fail_all)

    def _fail_one(
        self,
        error: Exception,
        build_request: objects.BuildRequest,
        spec: objects.RequestSpec,
    ) -> None:
        """Nova may have stopped anywhere, even inside `_bury_in_cell0`."""
        context, uuid = self.context, spec.instance_uuid
        server = servers.look_up_mappings([uuid])[uuid]
        host = self._hosts.get(uuid)
        disks = self.message['block_device_mapping']
        tags = self.message.get('tags')
        if server.cell_uuid and not server.is_buried and not host:
            return  # An earlier delivery of the message built it.
        instance, cell = _find_instance(context, uuid, host)
        if server.deleted or not server.tracked:
            if instance and not server.cell_uuid:
                instance.destroy()  # The API could not find it to delete.
            self.tasks.releaser.free_unbuilt(context, uuid)
        elif instance and server.is_buried and instance.fault:
            # Recovery has ended it, or Nova got this far.
            with contextlib.suppress(exception.BuildRequestNotFound):
                build_request.destroy()
            self.tasks.releaser.free_unbuilt(context, uuid)
        elif instance:
            self.tasks._cleanup_build_artifacts(
                context,
                error,
                [instance],
                [build_request],
                [spec],
                None if instance.get_bdms() else disks,
                tags,
                {uuid: cell},
            )
        else:
            self.tasks._bury_in_cell0(
                context,
                spec,
                error,
                build_requests=[build_request],
                block_device_mapping=disks,
                tags=tags,
            )


def _is_repeat(lease: leases.Lease, instance_uuids: Sequence[str]) -> bool:
    """Whether another delivery of the message is running or has run.

    Nova would take a repeat for a deleted server, and free the allocation of
    the running one.
    """
    try:
        schema.ensure()
        if not lease.try_acquire():
            return True
    except (*outages.ERRORS, errors.SchemaNotReady) as error:
        # Repeats are rare, and Nova needs no lease to build.
        cause = error_messages.describe(error)
        LOG.warning('Building with no lease: %s', cause)
    found = servers.look_up_mappings(instance_uuids).values()
    return any(server.cell_uuid for server in found)


def _ensure_retry(properties: dict[str, Any], host: str, node: str) -> None:
    """Add `retry` if Nova left it out of a build that may be rescheduled."""
    is_forced = any(
        len(properties.get(key) or ()) == 1
        for key in ('force_hosts', 'force_nodes')
    )
    if is_forced or CONF.scheduler.max_attempts == 1:
        return
    if not properties.get('retry'):
        properties['retry'] = {'num_attempts': 1, 'hosts': [[host, node]]}


def _find_instance(
    context: RequestContext, uuid: str, host: str | None
) -> tuple[objects.Instance | None, objects.CellMapping | None]:
    """The server's record and cell, if it got as far as having them."""
    candidates = [objects.CellMapping.get_by_uuid(context, cells.CELL0)]
    if host:
        with contextlib.suppress(exception.HostMappingNotFound):
            mapping = objects.HostMapping.get_by_host(context, host)
            candidates.insert(0, mapping.cell_mapping)
    for cell in candidates:
        with nova_context.target_cell(context, cell) as cell_context:
            with contextlib.suppress(exception.InstanceNotFound):
                instance = objects.Instance.get_by_uuid(
                    cell_context, uuid, expected_attrs=['flavor']
                )
                return instance, cell
    return None, None
