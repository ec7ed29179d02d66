"""What follows the end of an operation, done with Nova's own code."""

from __future__ import annotations

import contextlib
from typing import Any

from nova import exception
from nova import notifications
from nova import objects
from nova.compute import api as compute_api
from nova.compute import rpcapi
from nova.context import RequestContext
from nova.network import neutron
from nova.virt import hardware
from oslo_config import cfg
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces.claims import release
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers
from nova_saferaces.cloud.servers import INSTANCES
from nova_saferaces.cloud.servers import MAPPINGS
from nova_saferaces.cloud.servers import Server
from nova_saferaces.db import cleanups
from nova_saferaces.db import engine
from nova_saferaces.recovery import operations
from nova_saferaces.recovery.operations import Operation
from nova_saferaces.recovery.plans import Step

LOG = logging.getLogger(__name__)

_ATTRIBUTES = ['flavor', 'info_cache', 'metadata', 'system_metadata']


def can_resend(every: cells.AllCells, op: Operation) -> bool:
    """The user's token was lost with the message, and Cinder needs one."""
    server = op.record.live
    if op.kind in ('confirm', 'soft delete') or cfg.CONF.cinder.auth_type:
        return True
    if server and server.vm_state == 'deleted':
        return True  # Its volumes are free already.
    disks = objects.BlockDeviceMappingList.get_by_instance_uuid(
        every.context_of(op.cell), op.uuid
    )
    return not any(each.is_volume for each in disks)


def new_home(
    every: cells.AllCells, op: Operation, server: Server
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The columns that place a finished operation's server: old, and new."""
    context, move = every.context_of(op.cell), op.move
    home: dict[str, Any] = dict.fromkeys(('host', 'node', 'compute_id'))
    if op.kind != 'offload' and move:
        if server.host != move.source:
            return {}, {}
        node = objects.ComputeNode.get_by_host_and_nodename(
            context, move.destination, move.destination_node
        )
        home.update(
            host=node.host, node=node.hypervisor_hostname, compute_id=node.id
        )
    query = sa.select(*(INSTANCES.c[name] for name in home))
    rows = cells.rows(context, query.where(INSTANCES.c.uuid == op.uuid))
    if not rows or rows[0].host != server.host:
        raise errors.ConcurrentChange()
    return dict(rows[0]._mapping), home


def follow_up(
    context: RequestContext, op: Operation, before: Server, step: Step
) -> None:
    """Never raises. A message that is not sent is lost, and so found again."""
    if step is not Step.RESEND and op.kind in ('resize', 'revert'):
        cleanups.run(
            f'restore the request spec of {op.uuid}',
            lambda: _restore_spec(context, op.uuid),
        )
    try:
        instance = objects.Instance.get_by_uuid(context, op.uuid, _ATTRIBUTES)
        if op.kind in ('delete', 'soft delete'):
            is_deleted = (
                step is Step.RESEND or instance.vm_state == 'soft-delete'
            )
            mapping = MAPPINGS.update().filter_by(instance_uuid=op.uuid)
            engine.change(mapping.values(queued_for_delete=is_deleted))
        if step is Step.RESEND:
            return _resend(context, op, instance)
        _drop_claim(context, op, instance, step)
        notifications.send_update_with_states(
            context,
            instance,
            *(before.vm_state, instance.vm_state),
            *(before.task_state, instance.task_state),
            service='conductor',
        )
    except Exception as error:
        cause = error_messages.describe(error)
        LOG.warning('Recovery: Cannot follow up on %s: %s', op.uuid, cause)


def watch_for_late_claim(context: RequestContext, op: Operation) -> None:
    """Have the sweep free what a stalled scheduler may yet claim for it."""
    if op.kind in operations.CLAIMING:
        server = servers.look_up_one(context, op.uuid)
        held = allocations.read(context, op.uuid)
        kept = release.providers_to_keep(context, server, held)
        facts = requests.facts_of(server, op.kind != 'boot', kept=kept)
        release.abandon({op.uuid: facts})


def _restore_spec(context: RequestContext, uuid: str) -> None:
    """Nova saves the new flavor early, and the next move would claim it."""
    with contextlib.suppress(exception.NotFound):
        spec = objects.RequestSpec.get_by_instance_uuid(context, uuid)
        instance = objects.Instance.get_by_uuid(context, uuid, _ATTRIBUTES)
        if spec.flavor.id != instance.flavor.id and not instance.task_state:
            spec.flavor = instance.flavor
            spec.pci_requests = instance.pci_requests
            spec.numa_topology = hardware.numa_get_constraints(
                instance.flavor, instance.image_meta
            )
            spec.save()


def _resend(
    context: RequestContext, op: Operation, instance: objects.Instance
) -> None:
    hosts = rpcapi.ComputeAPI()
    if not instance.host:
        compute_api.API().delete(context, instance)
    elif op.kind == 'delete':
        hosts.terminate_instance(context, instance, instance.get_bdms())
    elif op.kind == 'soft delete':
        hosts.soft_delete_instance(context, instance)
    elif op.kind == 'offload':
        # The host asks only whether the server has any accelerators.
        profile = instance.flavor.extra_specs.get('accel:device_profile')
        hosts.shelve_offload_instance(
            context, instance, accel_uuids=[profile] if profile else []
        )
    elif op.move:
        move = objects.Migration.get_by_uuid(context, op.move.uuid)
        if op.kind == 'confirm':
            hosts.confirm_resize(context, instance, move, move.source_compute)
        else:
            spec = _spec_for_revert(context, instance)
            hosts.revert_resize(
                context, instance, move, move.dest_compute, spec
            )


def _spec_for_revert(
    context: RequestContext, instance: objects.Instance
) -> objects.RequestSpec:
    """What its ports ask of placement is not stored with the spec."""
    spec = objects.RequestSpec.get_by_instance_uuid(context, instance.uuid)
    if instance.get_network_info().has_port_with_allocation():
        spec.requested_resources, spec.request_level_params = (
            neutron.API().get_requested_resource_for_instance(
                context, instance.uuid
            )
        )
    return spec


def _drop_claim(
    context: RequestContext,
    op: Operation,
    instance: objects.Instance,
    step: Step,
) -> None:
    """Settle what the destination of a move had set aside for the server."""
    move = op.move
    if not move or op.kind not in operations.MOVES:
        return
    claim = instance.migration_context
    if step is not Step.FAIL and claim and claim.migration_id == move.id:
        if step is Step.FINISH:
            instance.apply_migration_context()
            instance.save()
        instance.drop_migration_context()
    is_bound = op.kind == 'live migration' and instance.get_network_info()
    if step is Step.ROLL_BACK and is_bound and move.destination:
        neutron.API().setup_networks_on_host(
            context, instance, host=move.destination, teardown=True
        )
