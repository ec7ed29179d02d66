"""A build that failed on one host and moves on to an alternate."""

from __future__ import annotations

from collections.abc import Callable
import dataclasses
import functools
from typing import Any

from nova import objects
from nova.context import RequestContext
from oslo_log import log as logging

from nova_saferaces import errors
from nova_saferaces.claims import rules
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.conductor import alternates
from nova_saferaces.conductor import failures
from nova_saferaces.conductor import operation
from nova_saferaces.db import cleanups

LOG = logging.getLogger(__name__)


@dataclasses.dataclass
class Reschedule(operation.Operation):
    """One call of `build_instances`."""

    tasks: operation.TaskManager
    context: RequestContext
    #: The call's other arguments.
    message: dict[str, Any]
    _group_rules: dict[str, str] | None = None

    def run(self, stock: Callable[..., None]) -> None:
        context, message = self.context, self.message
        uuid, spec = message['instances'][0].uuid, message.get('request_spec')
        try:
            group = operation.group_of(self.tasks, spec)
            host_lists = message.get('host_lists')
            if host_lists and self.tasks.switches.idempotent_claims:
                server = servers.look_up_one_in_cell(context, uuid)
                if _has_moved_on(server, message['filter_properties']):
                    LOG.warning('Dropping a repeated reschedule of %s', uuid)
                    return
                # A host that was given no alternates sends None for them.
                selections = _from_held(context, uuid, host_lists[0] or [])
                message['host_lists'] = [selections]
                self.report_client = alternates.ClaimingClient(
                    spec, group, selections
                )
            self._group_rules = group.rules if group else None
            with operation.running.set(self):
                stock(context, **message)
        except Exception as error:
            if not self.may_have_reached_host:
                fail = functools.partial(self._fail, error)
                cleanups.run(f'end the failed build of {uuid}', fail)
            raise
        finally:
            # Nova claims the alternate, and only then notices a deletion.
            self.tasks.releaser.free_if_deleted(context, uuid)

    def before_build(self, message: dict[str, Any]) -> None:
        # Nova makes the request spec anew, and drops its group's rules.
        if self._group_rules and message['request_spec'].instance_group:
            message['request_spec'].instance_group._rules = self._group_rules

    def _fail(self, error: Exception) -> None:
        """Fail a server that Nova would leave in BUILD for ever."""
        context, instance = self.context, self.message['instances'][0]
        spec = self.message.get('request_spec')
        networks = self.message.get('requested_networks')
        server = servers.look_up_one_in_cell(context, instance.uuid)
        if server.awaits_first_host:
            fail = self.tasks._cleanup_when_reschedule_fails
            args = (context, instance, error, spec, networks)
            failures.while_handling(error, fail, *args)


def _has_moved_on(server: servers.Server, properties: dict[str, Any]) -> bool:
    """Whether another attempt was made since this message left."""
    if not server.host:
        return server.vm_state == 'error' and not server.task_state
    # A lagging database may still show the node that failed.
    tried = map(tuple, (properties.get('retry') or {}).get('hosts', ()))
    return (
        server.vm_state != 'building'
        or (server.host, server.nodename) not in tried
    )


def _from_held(
    context: RequestContext,
    instance_uuid: str,
    selections: list[objects.Selection],
) -> list[objects.Selection]:
    """The alternates from the one that the server already holds, if any."""
    try:
        held = allocations.read(context, instance_uuid)
    except errors.PlacementUnavailable:
        return selections
    for position, selection in enumerate(selections):
        request = alternates.request_of(selection)
        if request and rules.includes(
            held.amounts, allocations.amounts_of(request)
        ):
            return selections[position:]
    return selections
