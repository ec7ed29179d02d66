"""Nova's conductor, and every method of it that we extend.

Each method that starts an operation hands Nova's own code to an object that
runs it and cleans up after it: `builds.FirstBuild`, `reschedules.Reschedule`
or `moves.Move`. The other methods are steps that Nova calls on the way.

RPC passes every argument but the context by keyword. Where a method unpacks
`args`, every supported release passes those by position.
"""

from __future__ import annotations

from collections.abc import Callable
import os
from typing import Any

from nova import exception
from nova.conductor import manager
from nova.conductor.tasks import migrate
from nova.context import RequestContext
from oslo_concurrency import processutils
from oslo_config import cfg
from oslo_log import log as logging
from oslo_service import periodic_task

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import servers
from nova_saferaces.conductor import alternates
from nova_saferaces.conductor import builds
from nova_saferaces.conductor import ended_boots
from nova_saferaces.conductor import endpoint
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


class ConductorManager(sweep.PeriodicTasksMixin, manager.ConductorManager):
    compute_task_mgr: manager.ComputeTaskManager

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        stock, ours = self.compute_task_mgr, ComputeTaskManager()
        self.compute_task_mgr = ours
        self.additional_endpoints.remove(stock)
        self.additional_endpoints.append(endpoint.ByMode(stock, ours))
        self._sweeper = sweep.Sweeper(conf.Switches.read())
        self._built_in = os.getpid()

    def pre_start_hook(self, *args: Any, **kwargs: Any) -> None:
        super().pre_start_hook(*args, **kwargs)
        workers = cfg.CONF.conductor.workers or processutils.get_worker_count()
        is_forked = os.getpid() != self._built_in
        service_registry.answer_pings(self, workers if is_forked else 1)
        metrics.start('conductor')
        outages.wait_in_full()

    @periodic_task.periodic_task(spacing=sweep.Sweeper.TICK)
    def _sweep(self, context: RequestContext) -> None:
        self._sweeper.run_if_due(context)


def _as_move(name: str, task_state: str) -> Callable[..., None]:
    def method(
        self: ComputeTaskManager,
        context: RequestContext,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        stock = getattr(super(ComputeTaskManager, self), name)
        if task_state == 'rebuilding' and not kwargs.get('recreate'):
            # A rebuild that is no evacuation stays on its host.
            return stock(context, *args, **kwargs)
        instance = args[0] if args else kwargs['instance']
        move = moves.Move(self, context, instance, task_state)
        with service_registry.working_on([instance.uuid]), move.run():
            move.check_not_ended()
            stock(context, *args, **kwargs)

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
        self, context: RequestContext, **message: Any
    ) -> None:
        """Drop a repeated message, and leave no server in BUILD for ever."""
        stock = super().schedule_and_build_instances
        uuids = [spec.instance_uuid for spec in message['request_specs']]
        with service_registry.working_on(uuids):
            builds.FirstBuild(self, context, message).run(stock)

    def _bury_in_cell0(
        self, context: RequestContext, *args: Any, **kwargs: Any
    ) -> None:
        """Also free what a scheduler claimed for the buried servers."""
        uuids = {r.instance_uuid for r in kwargs.get('build_requests') or ()}
        uuids.update(each.uuid for each in kwargs.get('instances') or ())
        try:
            super()._bury_in_cell0(context, *args, **kwargs)
        finally:
            self.releaser.free_buried(context, uuids)
        operation.current().done.update(uuids)

    def _map_instance_to_cell(self, *args: Any) -> None:
        """Leave a server in cell0 if recovery has buried it meanwhile."""
        _, instance, cell = args
        if not ended_boots.map_or_discard(instance, cell):
            super()._map_instance_to_cell(*args)

    def _delete_build_request(self, *args: Any) -> bool:
        """Tell a server that recovery has ended from one that is deleted."""
        context, build_request, instance, cell = args[:4]
        if ended_boots.take_build_request(build_request, instance):
            return True
        if not ended_boots.was_ended(context, instance, cell):
            super()._delete_build_request(*args)
        operation.current().done.add(instance.uuid)
        self.releaser.free_unbuilt(context, instance.uuid)
        return False

    def _cleanup_build_artifacts(self, *args: Any, **kwargs: Any) -> None:
        """Free the failed servers, and spare those already sent to a host."""
        context, error, instances, *rest = args
        done = operation.current().done
        for each in filter(None, instances):
            cell = rest[-1][each.uuid]
            if each.uuid not in done and ended_boots.discard_if_buried(
                each, cell
            ):
                self.releaser.free_unbuilt(context, each.uuid)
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
            context, error, instances, *rest, **kwargs
        )
        done.update(failed)

    # Reschedules

    def build_instances(self, context: RequestContext, **message: Any) -> None:
        """Drop a repeated message, and claim an alternate only once."""
        stock = super().build_instances
        uuids = [instance.uuid for instance in message['instances']]
        with service_registry.working_on(uuids):
            reschedules.Reschedule(self, context, message).run(stock)

    @property
    def report_client(self) -> object:
        """During a reschedule, Nova claims the alternate through ours."""
        return operation.current().report_client or super().report_client

    def _cleanup_when_reschedule_fails(
        self, *args: Any, **kwargs: Any
    ) -> None:
        """Also free the claim of a server that no host has taken."""
        context, instance = args[:2]
        server = servers.look_up_one_in_cell(context, instance.uuid)
        if server.awaits_first_host:
            self.releaser.free_unbuilt(context, instance.uuid)
        super()._cleanup_when_reschedule_fails(*args, **kwargs)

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
        self, *args: Any, **kwargs: Any
    ) -> operation.HostLists:
        """Record the chosen hosts, and let no error strand an evacuation.

        After an error that Nova does not expect, the migration would stay
        `accepted`, and the source host would then destroy the guest.
        """
        _, request_spec, instance_uuids = args[:3]
        try:
            host_lists = super()._schedule_instances(*args, **kwargs)
        except _NOVA_CLEANS_UP:
            raise
        except Exception as error:
            # Of Nova's callers, only an evacuation sets `ignore_hosts`.
            is_evacuation = requests.field(request_spec, 'ignore_hosts')
            is_build = isinstance(operation.current(), builds.FirstBuild)
            if isinstance(error, scheduler_client.UNANSWERED):
                if is_build or is_evacuation:
                    raise requests.failure(errors.NO_SCHEDULER) from error
            if not is_evacuation:
                raise
            LOG.exception('Scheduling an evacuation failed')
            reason = f'The error was {type(error).__name__}.'
            if isinstance(error, outages.ERRORS):
                reason = outages.MESSAGE
            raise requests.failure(reason) from error
        operation.current().after_scheduling(instance_uuids, host_lists)
        return host_lists

    def _set_vm_state_and_notify(self, *args: Any) -> None:
        """Name a database outage, where Nova shows only a class's name."""
        *leading, error, request_spec = args
        if isinstance(error, outages.ERRORS):
            error = exception.NovaException(outages.MESSAGE)
        super()._set_vm_state_and_notify(*leading, error, request_spec)
