"""The build or move that this thread is running.

Nova's methods call each other with no room for our state, so the steps that
we extend find it here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
import dataclasses
from typing import Any, List, Protocol

from nova import objects
from nova.compute import rpcapi
from nova.context import RequestContext

from nova_saferaces import conf
from nova_saferaces import threads
from nova_saferaces.claims import groups
from nova_saferaces.conductor import failures

#: For each server, the chosen host and then its alternates.
HostLists = List[List['objects.Selection']]

running: threads.Current[Operation] = threads.Current()


class TaskManager(Protocol):
    """What an operation uses of `manager.ComputeTaskManager`."""

    switches: conf.Switches
    releaser: failures.Releaser
    _bury_in_cell0: Callable[..., None]
    _cleanup_build_artifacts: Callable[..., None]
    _cleanup_when_reschedule_fails: Callable[..., None]
    _set_vm_state_and_notify: Callable[..., None]


@dataclasses.dataclass
class Operation:
    #: The servers that were sent to a host, failed or found deleted.
    done: set[str] = dataclasses.field(default_factory=set, init=False)
    may_have_reached_host: bool = dataclasses.field(default=False, init=False)
    #: What Nova is to use in place of its placement client.
    report_client: object = dataclasses.field(default=None, init=False)

    def after_scheduling(
        self, instance_uuids: Sequence[str], host_lists: HostLists
    ) -> None:
        """Called with the scheduler's answer."""

    def before_build(self, message: dict[str, Any]) -> None:
        """Called with the arguments of `build_and_run_instance`, to edit."""


def current() -> Operation:
    """Outside an operation it is a blank one, so callers need no test."""
    return running.get() or Operation()


def group_of(
    tasks: TaskManager, spec: objects.RequestSpec | None
) -> objects.InstanceGroup | None:
    """The request's server group, if it has one that we are to check."""
    return groups.group_of(spec) if tasks.switches.check_groups else None


def _recorded(name: str) -> Callable[..., object]:
    def send(self: ComputeAPI, *args: Any, **kwargs: Any) -> object:
        # Before sending, since a cast that raises may still be delivered.
        current().may_have_reached_host = True
        return getattr(super(ComputeAPI, self), name)(*args, **kwargs)

    return send


class ComputeAPI(rpcapi.ComputeAPI):
    """Records each message that hands a server to a compute host."""

    live_migration = _recorded('live_migration')
    prep_resize = _recorded('prep_resize')
    prep_snapshot_based_resize_at_dest = _recorded(
        'prep_snapshot_based_resize_at_dest'
    )
    rebuild_instance = _recorded('rebuild_instance')
    start_instance = _recorded('start_instance')
    unshelve_instance = _recorded('unshelve_instance')

    def build_and_run_instance(
        self, ctxt: RequestContext, **kwargs: Any
    ) -> None:
        current().may_have_reached_host = True
        current().before_build(kwargs)
        super().build_and_run_instance(ctxt, **kwargs)
