"""First builds: a server that reaches no host is ended and freed."""

from __future__ import annotations

from collections.abc import Collection
import contextlib
from typing import Any

from nova.conductor import manager
from oslo_db import exception as db_exc
from oslo_log import log as logging

from nova_saferaces import metrics
from nova_saferaces.cloud import servers
from nova_saferaces.conductor import batches
from nova_saferaces.conductor import cell_groups
from nova_saferaces.conductor import delivery
from nova_saferaces.conductor import failed_builds
from nova_saferaces.conductor import give_up
from nova_saferaces.db import cleanups

LOG = logging.getLogger(__name__)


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
        cell_groups.note_membership(build_requests, request_specs[0])
        message = delivery.Delivery(uuids)
        with batches.start() as batch, contextlib.ExitStack() as stack:
            stack.callback(message.end)
            try:
                if not message.is_first():
                    LOG.warning('Dropping a repeated build of %s', uuids[0])
                    metrics.count(metrics.DUPLICATE_ABSORBED)
                    return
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
                failed = failed_builds.FailedBuild(
                    self, context, error, block_device_mapping, tags, batch
                )
                # No repeat may build the servers while they are being ended.
                stack.pop_all()
                failed.end(zip(build_requests, request_specs), message.end)
                raise
        # Nova frees a server that was deleted while it was scheduled, but
        # does not notice if placement cannot be reached.
        skipped = list(filter(batch.is_stranded, uuids))
        cleanups.run(
            f'free the deleted servers built with {uuids[0]}',
            lambda: _free_deleted(context, skipped),
        )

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
        batch = batches.current()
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
            give_up.free_buried(context, uuids)
        batches.mark_done(uuids)

    def _delete_build_request(
        self, context: Any, build_request: Any, *args: Any, **kwargs: Any
    ) -> bool:
        is_wanted = super()._delete_build_request(
            context, build_request, *args, **kwargs
        )
        if not is_wanted:
            batches.mark_done([build_request.instance_uuid])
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
        batch = batches.current()
        # Nova passes in the dispatched servers too, and skips a None.
        instances = [
            None if not each or (batch and each.uuid in batch.done) else each
            for each in instances
        ]
        failed = [instance.uuid for instance in instances if instance]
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
        batches.mark_done(failed)


def _free_deleted(context: Any, instance_uuids: Collection[str]) -> None:
    for server in servers.look_up_mappings(instance_uuids).values():
        if server.deleted or not server.tracked:
            give_up.free_unbuilt(context, server.uuid)
