"""Nova's conductor, and every method of it that we extend.

Each method that starts an operation hands Nova's own code to an object that
runs it and cleans up after it: `builds.FirstBuild`, `reschedules.Reschedule`
or `moves.Move`. The other methods are steps that Nova calls on the way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
import functools
from typing import Any

from nova import exception
from nova import objects
from nova.conductor import manager
from nova.conductor.tasks import migrate
from nova.context import RequestContext
from oslo_log import log as logging
from oslo_service import periodic_task

from nova_saferaces import conf
from nova_saferaces import metrics
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import servers
from nova_saferaces.conductor import alternates
from nova_saferaces.conductor import builds
from nova_saferaces.conductor import failures
from nova_saferaces.conductor import moves
from nova_saferaces.conductor import operation
from nova_saferaces.conductor import reschedules
from nova_saferaces.conductor import scheduler_client
from nova_saferaces.coordination import service_registry
from nova_saferaces.db import outages
from nova_saferaces.recovery import sweep

LOG = logging.getLogger(__name__)

# The scheduling errors after which Nova ends an evacuation properly.
_NOVA_CLEANS_UP = (
    exception.NoValidHost,
    exception.UnsupportedPolicyException,
    exception.AllocationUpdateFailed,
)


class ConductorManager(sweep.TicksQuietly, manager.ConductorManager):
    compute_task_mgr: manager.ComputeTaskManager

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.additional_endpoints.remove(self.compute_task_mgr)
        self.compute_task_mgr = ComputeTaskManager()
        self.additional_endpoints.append(self.compute_task_mgr)
        self._sweeper = sweep.Sweeper(conf.Switches.read())

    def pre_start_hook(self, *args: Any, **kwargs: Any) -> None:
        super().pre_start_hook(*args, **kwargs)
        service_registry.answer_pings(self)
        metrics.start('conductor')
        outages.be_patient()

    @periodic_task.periodic_task(spacing=sweep.Sweeper.TICK)
    def _sweep(self, context: RequestContext) -> None:
        self._sweeper.run_if_due(context)


def _as_move(name: str, task_state: str) -> Callable[..., None]:
    def method(
        self: ComputeTaskManager,
        context: RequestContext,
        instance: objects.Instance,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        stock = getattr(super(ComputeTaskManager, self), name)
        if task_state == 'rebuilding' and not kwargs.get('recreate'):
            # A rebuild that is no evacuation stays on its host.
            return stock(context, instance, *args, **kwargs)
        with moves.Move(self, context, instance, task_state).run():
            stock(context, instance, *args, **kwargs)

    return method


class ComputeTaskManager(manager.ComputeTaskManager):
    def __init__(self) -> None:
        super().__init__()
        self.switches = conf.Switches.read()
        self.releaser = failures.Releaser(self.switches.release_claims)
        self.compute_rpcapi = operation.ComputeAPI()
        self.query_client = scheduler_client.QueryClient(self.switches)

    def reset(self) -> None:
        super().reset()
        self.compute_rpcapi = operation.ComputeAPI()

    # First builds

    def schedule_and_build_instances(
        self,
        context: RequestContext,
        build_requests: Sequence[objects.BuildRequest],
        request_specs: Sequence[objects.RequestSpec],
        image: object,
        admin_password: object,
        injected_files: object,
        requested_networks: object,
        block_device_mapping: objects.BlockDeviceMappingList,
        tags: objects.TagList | None = None,
    ) -> None:
        """Drop a repeated message, and leave no server in BUILD for ever."""
        stock = functools.partial(
            super().schedule_and_build_instances,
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
        build = builds.FirstBuild(self, context, block_device_mapping, tags)
        build.run(stock, build_requests, request_specs)

    def _bury_in_cell0(
        self,
        context: RequestContext,
        request_spec: objects.RequestSpec,
        exc: Exception,
        build_requests: Sequence[objects.BuildRequest] | None = None,
        instances: Sequence[objects.Instance] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Also free what a scheduler claimed for the buried servers."""
        uuids = {request.instance_uuid for request in build_requests or ()}
        uuids.update(instance.uuid for instance in instances or ())
        leading = (context, request_spec, exc, build_requests, instances)
        try:
            super()._bury_in_cell0(*leading, *args, **kwargs)
        finally:
            self.releaser.free_buried(context, uuids)
        operation.current().done.update(uuids)

    def _delete_build_request(
        self,
        context: RequestContext,
        build_request: objects.BuildRequest,
        *args: Any,
        **kwargs: Any,
    ) -> bool:
        """Record a server that Nova has found to be deleted."""
        if super()._delete_build_request(
            context, build_request, *args, **kwargs
        ):
            return True
        operation.current().done.add(build_request.instance_uuid)
        return False

    def _cleanup_build_artifacts(
        self,
        context: RequestContext,
        exc: Exception,
        instances: Sequence[objects.Instance | None],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Free the failed servers, and spare those already sent to a host."""
        done = operation.current().done
        # Nova skips a None.
        instances = [
            each if each and each.uuid not in done else None
            for each in instances
        ]
        failed = [instance.uuid for instance in instances if instance]
        # Free first, so that a server seen in ERROR holds nothing.
        for uuid in failed:
            self.releaser.free_unbuilt(context, uuid)
        super()._cleanup_build_artifacts(
            context, exc, instances, *args, **kwargs
        )
        done.update(failed)

    # Reschedules

    def build_instances(
        self,
        context: RequestContext,
        instances: Sequence[objects.Instance],
        image: object,
        filter_properties: dict[str, Any],
        *args: Any,
        request_spec: objects.RequestSpec | None = None,
        host_lists: operation.HostLists | None = None,
        **kwargs: Any,
    ) -> None:
        """Drop a repeated message, and claim an alternate only once."""
        stock = functools.partial(
            super().build_instances,
            *(context, instances, image, filter_properties, *args),
            request_spec=request_spec,
            **kwargs,
        )
        networks = kwargs.get('requested_networks')
        reschedules.Reschedule(
            self, context, instances[0], request_spec, networks
        ).run(stock, filter_properties, host_lists)

    @property
    def report_client(self) -> object:
        """During a reschedule, Nova claims the alternate through ours."""
        return operation.current().report_client or super().report_client

    def _cleanup_when_reschedule_fails(
        self,
        context: RequestContext,
        instance: objects.Instance,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Also free the claim of a server that no host has taken."""
        if servers.look_up_one_in_cell(
            context, instance.uuid
        ).awaits_first_host:
            self.releaser.free_unbuilt(context, instance.uuid)
        super()._cleanup_when_reschedule_fails(
            context, instance, *args, **kwargs
        )

    def _build_cold_migrate_task(
        self, *args: Any, **kwargs: Any
    ) -> migrate.MigrationTask:
        """A rescheduled resize also claims its alternate only once."""
        task = super()._build_cold_migrate_task(*args, **kwargs)
        if task.host_list and self.switches.idempotent_claims:
            spec = task.request_spec
            task.reportclient = alternates.ClaimingClient(
                spec, operation.group_of(self, spec), task.host_list
            )
        return task

    # Moves, with the task state that the API has set for each. One that
    # fails in the conductor leaves its server as it was.

    _cold_migrate = _as_move('_cold_migrate', 'resize_prep')
    _live_migrate = _as_move('_live_migrate', 'migrating')
    rebuild_instance = _as_move('rebuild_instance', 'rebuilding')
    unshelve_instance = _as_move('unshelve_instance', 'unshelving')

    # Steps that builds and moves share

    def _schedule_instances(
        self,
        context: RequestContext,
        request_spec: objects.RequestSpec,
        instance_uuids: Sequence[str] | None = None,
        return_alternates: bool = False,
    ) -> operation.HostLists:
        """Record the chosen hosts, and let no error strand an evacuation.

        After an error that Nova does not expect, the migration would stay
        `accepted`, and the source host would then destroy the guest.
        """
        try:
            host_lists = super()._schedule_instances(
                context, request_spec, instance_uuids, return_alternates
            )
        except _NOVA_CLEANS_UP:
            raise
        except Exception as error:
            # Of the callers here, only an evacuation ignores a host.
            if not requests.field(request_spec, 'ignore_hosts'):
                raise
            LOG.exception('Scheduling an evacuation failed')
            reason = f'Scheduling failed ({type(error).__name__}).'
            if isinstance(error, outages.ERRORS):
                reason = outages.MESSAGE
            raise exception.NoValidHost(reason=reason) from error
        operation.current().after_scheduling(instance_uuids or (), host_lists)
        return host_lists

    def _set_vm_state_and_notify(
        self,
        context: RequestContext,
        instance_uuid: str,
        method: str,
        updates: dict[str, str | None],
        ex: Exception,
        request_spec: object,
    ) -> None:
        """Name a database outage, where Nova shows only a class's name."""
        if isinstance(ex, outages.ERRORS):
            ex = exception.NovaException(outages.MESSAGE)
        super()._set_vm_state_and_notify(
            context, instance_uuid, method, updates, ex, request_spec
        )
