"""Nova's ConductorManager, with our compute tasks."""

from __future__ import annotations

from typing import Any

from nova.conductor import manager
from oslo_service import periodic_task

from nova_saferaces import metrics
from nova_saferaces.conductor import builds
from nova_saferaces.conductor import dispatch
from nova_saferaces.conductor import faults
from nova_saferaces.conductor import moves
from nova_saferaces.conductor import reschedules
from nova_saferaces.conductor import resend
from nova_saferaces.coordination import service_registry
from nova_saferaces.db import outages
from nova_saferaces.recovery import sweep


class ComputeTaskManager(
    builds.Builds, reschedules.Reschedules, moves.Moves, faults.Faults
):
    def __init__(self) -> None:
        super().__init__()
        self.compute_rpcapi = dispatch.ComputeAPI()
        self.query_client = resend.QueryClient()

    def reset(self) -> None:
        super().reset()
        self.compute_rpcapi = dispatch.ComputeAPI()


class ConductorManager(sweep.TicksQuietly, manager.ConductorManager):
    compute_task_mgr: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.additional_endpoints.remove(self.compute_task_mgr)
        self.compute_task_mgr = ComputeTaskManager()
        self.additional_endpoints.append(self.compute_task_mgr)
        self._sweeper = sweep.Sweeper()

    def pre_start_hook(self, *args: Any, **kwargs: Any) -> None:
        super().pre_start_hook(*args, **kwargs)
        service_registry.answer_pings(self)
        metrics.start('conductor')
        outages.be_patient()

    @periodic_task.periodic_task(spacing=sweep.Sweeper.TICK)
    def _sweep(self, context: Any) -> None:
        self._sweeper.run_if_due(context)
