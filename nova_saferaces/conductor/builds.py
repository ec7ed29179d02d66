"""First builds: a server that reaches no host is ended and freed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.conductor import manager
from oslo_db import exception as db_exc
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces.claims import servers
from nova_saferaces.conductor import batches
from nova_saferaces.conductor import delivery
from nova_saferaces.conductor import give_up
from nova_saferaces.db import schema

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
        with batches.start() as batch, delivery.of_build(uuids) as is_first:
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
                            batch.hosts[spec.instance_uuid],
                            block_device_mapping,
                            tags,
                        )
                raise
            # Nova frees a server that was deleted while it was scheduled, but
            # does not notice if placement cannot be reached.
            if conf.is_on('release_claims'):
                for uuid in _deleted_among(filter(batch.is_stranded, uuids)):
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
        batches.mark_done(uuids)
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
        failed: list[str] = []
        if batch and conf.is_on('release_claims'):
            # Nova passes in the dispatched servers too, and skips a None.
            instances = [
                None if not each or each.uuid in batch.done else each
                for each in instances
            ]
            failed = [instance.uuid for instance in instances if instance]
            batches.mark_done(failed)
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
        host: str,
        block_device_mapping: Any,
        tags: Any,
    ) -> None:
        """End a server that Nova would leave in BUILD for ever."""
        uuid = spec.instance_uuid
        try:
            instance, cell = _created(context, uuid, host)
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
            elif _deleted_among([uuid]):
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


def _deleted_among(instance_uuids: Iterable[str]) -> list[str]:
    found = servers.look_up_mappings(list(instance_uuids)).values()
    return [each.uuid for each in found if each.deleted or not each.tracked]


def _created(context: Any, instance_uuid: str, host: str) -> tuple[Any, Any]:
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
