"""First builds: each runs once, and what fails to reach a host is freed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
import contextlib
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.conductor import manager
from oslo_db import exception as db_exc
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces import metrics
from nova_saferaces.claims import servers
from nova_saferaces.conductor import dispatch
from nova_saferaces.conductor import give_up
from nova_saferaces.db import leases
from nova_saferaces.db import schema

LOG = logging.getLogger(__name__)

_A_DAY = 86400


class Builds(manager.ComputeTaskManager):
    def schedule_and_build_instances(
        self,
        context: Any,
        build_requests: Any,
        request_specs: Any,
        image: Any,
        admin_password: Any,
        injected_files: Any,
        requested_networks: Any,
        block_device_mapping: Any,
        tags: Any = None,
    ) -> None:
        uuids = [spec.instance_uuid for spec in request_specs]
        with dispatch.new_batch() as batch, _delivery(uuids) as is_first:
            if not is_first:
                LOG.warning('Dropping a repeated build of %s', uuids[0])
                return
            try:
                super().schedule_and_build_instances(
                    context,
                    build_requests,
                    request_specs,
                    image,
                    admin_password,
                    injected_files,
                    requested_networks,
                    block_device_mapping,
                    tags,
                )
            except db_exc.DBDuplicateEntry:
                raise  # A stock conductor is building these servers too.
            except Exception as error:
                for request, spec in zip(build_requests, request_specs):
                    if conf.is_on('release_claims') and batch.is_stranded(
                        spec.instance_uuid
                    ):
                        self._fail_undispatched(
                            context,
                            error,
                            request,
                            spec,
                            block_device_mapping,
                            tags,
                        )
                raise
            # Nova frees a server that was deleted while it was scheduled, but
            # does not notice if placement cannot be reached.
            for uuid in filter(batch.is_stranded, uuids):
                if conf.is_on('release_claims') and _is_deleted(uuid):
                    give_up.free_unbuilt(context, uuid)

    def _schedule_instances(
        self,
        context: Any,
        request_spec: Any,
        instance_uuids: Any = None,
        return_alternates: bool = False,
    ) -> Any:
        host_lists = super()._schedule_instances(
            context, request_spec, instance_uuids, return_alternates
        )
        batch = dispatch.current_batch()
        if batch:
            for uuid, hosts in zip(instance_uuids, host_lists):
                batch.hosts[uuid] = hosts[0].service_host
        return host_lists

    def _bury_in_cell0(
        self,
        context: Any,
        request_spec: Any,
        exc: Any,
        build_requests: Any = None,
        instances: Any = None,
        block_device_mapping: Any = None,
        tags: Any = None,
    ) -> None:
        uuids = {request.instance_uuid for request in build_requests or ()}
        uuids.update(instance.uuid for instance in instances or ())
        _mark_done(uuids)
        try:
            super()._bury_in_cell0(
                context,
                request_spec,
                exc,
                build_requests,
                instances,
                block_device_mapping,
                tags,
            )
        finally:
            if conf.is_on('release_claims'):
                schema.ensure()
                give_up.free_buried(context, uuids)

    def _delete_build_request(
        self, context: Any, build_request: Any, *args: Any, **kwargs: Any
    ) -> bool:
        is_wanted = super()._delete_build_request(
            context, build_request, *args, **kwargs
        )
        if not is_wanted:
            _mark_done([build_request.instance_uuid])
        return bool(is_wanted)

    def _cleanup_build_artifacts(
        self,
        context: Any,
        exc: Any,
        instances: Any,
        build_requests: Any,
        request_specs: Any,
        block_device_mappings: Any,
        tags: Any,
        cell_mapping_cache: Any,
    ) -> None:
        batch = dispatch.current_batch()
        failed: list[str] = []
        if batch and conf.is_on('release_claims'):
            # Nova passes in the dispatched servers too, and skips a None.
            instances = [
                None if not each or each.uuid in batch.done else each
                for each in instances
            ]
            failed = [instance.uuid for instance in instances if instance]
            _mark_done(failed)
        # First, so that a server seen in ERROR holds nothing.
        for uuid in failed:
            give_up.free_unbuilt(context, uuid)
        super()._cleanup_build_artifacts(
            context,
            exc,
            instances,
            build_requests,
            request_specs,
            block_device_mappings,
            tags,
            cell_mapping_cache,
        )

    def _fail_undispatched(
        self,
        context: Any,
        error: Exception,
        build_request: Any,
        spec: Any,
        block_device_mapping: Any,
        tags: Any,
    ) -> None:
        """End a server that Nova would leave in BUILD for ever."""
        uuid = spec.instance_uuid
        batch = dispatch.current_batch()
        try:
            instance, cell = _created(
                context, uuid, batch and batch.hosts[uuid]
            )
            if instance:
                self._cleanup_build_artifacts(
                    context,
                    error,
                    [instance],
                    [build_request],
                    [spec],
                    block_device_mapping,
                    tags,
                    {uuid: cell},
                )
            elif _is_deleted(uuid):
                give_up.free_unbuilt(context, uuid)
            else:
                self._bury_in_cell0(
                    context,
                    spec,
                    error,
                    build_requests=[build_request],
                    block_device_mapping=block_device_mapping,
                    tags=tags,
                )
        except Exception:
            LOG.exception('Cannot end the failed build of server %s', uuid)


@contextlib.contextmanager
def _delivery(instance_uuids: Sequence[str]) -> Iterator[bool]:
    """Whether this is the first delivery of a build's message.

    Nova would take a second one for a deleted server, and free the
    allocation of the running one.
    """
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


def _mark_done(instance_uuids: Iterable[str]) -> None:
    batch = dispatch.current_batch()
    if batch:
        batch.done.update(instance_uuids)


def _is_deleted(instance_uuid: str) -> bool:
    server = servers.look_up_mappings([instance_uuid])[instance_uuid]
    return server.deleted or not server.tracked


def _created(context: Any, instance_uuid: str, host: Any) -> tuple[Any, Any]:
    """The server's record and cell, if it got as far as having them."""
    try:
        cell = objects.HostMapping.get_by_host(context, host).cell_mapping
        with nova_context.target_cell(context, cell) as cell_context:
            instance = objects.Instance.get_by_uuid(
                cell_context, instance_uuid, expected_attrs=['flavor']
            )
    except exception.NotFound:
        return None, None
    return instance, cell
