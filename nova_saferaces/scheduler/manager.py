"""Nova's SchedulerManager, with claims handed to our driver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
import contextlib
import functools
import threading
import types
from typing import TYPE_CHECKING, Any

from nova import exception
from nova import objects
from nova.compute import utils as compute_utils
from nova.context import RequestContext
from nova.scheduler import manager
from nova.scheduler import utils
from oslo_config import cfg
import oslo_messaging as messaging
from oslo_serialization import jsonutils
from oslo_service import periodic_task

from nova_saferaces import metrics
from nova_saferaces import mode
from nova_saferaces.compat import patches
from nova_saferaces.coordination import service_registry
from nova_saferaces.db import decisions
from nova_saferaces.db import outages
from nova_saferaces.recovery import recoverer
from nova_saferaces.recovery import sweep
from nova_saferaces.scheduler import memory
from nova_saferaces.scheduler import outcome
from nova_saferaces.scheduler import resend_server
from nova_saferaces.scheduler.shadow import stock

if TYPE_CHECKING:
    from nova.service import Service

CONF = cfg.CONF


def _for_both(name: str) -> Callable[..., None]:
    """In shadow mode, Nova's own host manager must hear of it too."""

    def method(self: SchedulerManager, *args: Any, **kwargs: Any) -> None:
        with self._switching:  # It may have read what this changes.
            shadow = self._stock
        for each in (self, shadow.manager) if shadow else (self,):
            getattr(manager.SchedulerManager, name)(each, *args, **kwargs)

    return method


class SchedulerManager(sweep.PeriodicTasksMixin, manager.SchedulerManager):
    def __init__(
        self,
        driver_class: type,
        host_manager_class: type,
        checks: Sequence[Callable[[RequestContext], None]],
        mend: recoverer.Mend,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # Nova names the class in its constructor, and building its own would
        # start loading every server in the cloud.
        module = types.SimpleNamespace(HostManager=host_manager_class)
        with patches.replaced('nova.scheduler.manager:host_manager', module):
            super().__init__(*args, **kwargs)
        switches = self.host_manager.switches
        # With no driver, Nova's own code chooses and claims.
        self._driver = None
        if switches.idempotent_claims:
            self._driver = driver_class(self)
            self._driver._assemble()
        self._sweeper = sweep.Sweeper(switches)
        self._recoverer = recoverer.Recoverer(switches, mend)
        self._checks = checks
        self._topic: resend_server.Topic | None = None
        self._is_serving = False
        self._switching = threading.Lock()
        #: Only in shadow mode.
        self._stock: stock.Scheduler | None = None

    delete_aggregate = _for_both('delete_aggregate')
    delete_instance_info = _for_both('delete_instance_info')
    sync_instance_info = _for_both('sync_instance_info')
    update_aggregates = _for_both('update_aggregates')
    update_instance_info = _for_both('update_instance_info')

    def select_destinations(self, *args: Any, **kwargs: Any) -> object:
        return self._select_with(self._stock, *args, **kwargs)

    @messaging.expected_exceptions(exception.NoValidHost)
    def _select_with(
        self,
        shadow: stock.Scheduler | None,
        context: RequestContext,
        request_spec: object = None,
        filter_properties: object = None,
        spec_obj: objects.RequestSpec = manager.SchedulerManager._sentinel,
        instance_uuids: list[str] | None = None,
        return_objects: bool = False,
        return_alternates: bool = False,
    ) -> object:
        """With no `shadow` the request is protected, whatever the mode."""
        ask_nova = functools.partial(
            manager.SchedulerManager.select_destinations,
            shadow.manager if shadow else self,
            context,
            request_spec,
            filter_properties,
            spec_obj,
            instance_uuids,
        )
        alternates = return_alternates and return_objects
        if (
            # These claim nothing.
            not instance_uuids
            or spec_obj is self._sentinel
            or utils.request_is_rebuild(spec_obj)
        ):
            return ask_nova(return_objects, return_alternates)
        if self._driver and not shadow:
            answer = self._driver.select_destinations(
                context, spec_obj, instance_uuids, alternates
            )
        else:
            with outcome.of_nova(context, instance_uuids) as result:
                with (
                    shadow.sampling(result, spec_obj)
                    if shadow
                    else contextlib.nullcontext()
                ):
                    answer = result.selections = ask_nova(True, alternates)
        if return_objects:
            return answer
        return jsonutils.to_primitive([hosts[0].to_dict() for hosts in answer])

    def _notify(
        self, context: RequestContext, spec: objects.RequestSpec, phase: str
    ) -> None:
        """Send Nova's notifications for the start or end of scheduling."""
        self.notifier.info(
            context,
            f'scheduler.select_destinations.{phase}',
            {'request_spec': spec.to_legacy_request_spec_dict()},
        )
        compute_utils.notify_about_scheduler_action(
            context, spec, 'select_destinations', phase
        )

    # Managers are built before workers fork; these hooks run after.

    def pre_start_hook(self, *args: Any, **kwargs: Any) -> None:
        super().pre_start_hook(*args, **kwargs)
        if CONF.saferaces.tune_memory:
            memory.collect_less_often()
        self.host_manager.start()
        self._follow_mode()
        plain = self.host_manager.plain_plugins
        service_registry.answer_pings(self, plain_plugins=plain)
        metrics.start('scheduler')
        outages.wait_in_full()

    def post_start_hook(self) -> None:
        super().post_start_hook()
        self._is_serving = True
        self._follow_mode()

    def reset(self) -> None:
        """SIGHUP. A parent process, which serves nothing, gets it too."""
        _for_both('reset')(self)
        if self._is_serving:
            self._follow_mode()

    def _follow_mode(self) -> None:
        if not mode.is_shadow():
            self._stock = None
        elif not self._stock:
            with self._switching:
                self._stock = stock.Scheduler(self)
        if self._stock:
            # Conductors then use Nova's topic, and send nothing twice.
            self._close_topic(wait=False)
        elif self._driver and self._is_serving:
            if not (self._topic and self._topic.is_open):
                self._topic = resend_server.Topic(self)

    def graceful_shutdown(self, *args: Any, **kwargs: Any) -> None:
        # Nova shuts down thread pools here that our requests still need.
        self._close_topic()
        super().graceful_shutdown(*args, **kwargs)

    def _close_topic(self, wait: bool = True) -> None:
        if self._topic:
            self._topic.close()
            if wait:
                self._topic.wait()

    @periodic_task.periodic_task(spacing=60)
    def _announce_topic(self, context: RequestContext) -> None:
        if self._topic:
            self._topic.announce()

    @periodic_task.periodic_task(spacing=sweep.Sweeper.TICK)
    def _sweep(self, context: RequestContext) -> None:
        self._recoverer.run_if_due(context)
        self._sweeper.run_if_due(context)

    @periodic_task.periodic_task(spacing=60)
    def _audit(self, context: RequestContext) -> None:
        for check in self._checks:
            check(context)


def stop_service(stop: Callable[[Service], None], service: Service) -> None:
    """Close both topics together, and then wait for both.

    No hook of the manager's will do: before Nova 34, none runs until the
    requests on Nova's own topic have been answered.
    """
    ours = service.manager
    if isinstance(ours, SchedulerManager):
        ours._is_serving = False
        ours._close_topic(wait=False)
        stop(service)
        ours._close_topic()
        decisions.flush()
    else:
        stop(service)
