"""Keeps a conductor that was only slow from undoing the end of a boot.

Recovery deletes the boot's build request, which Nova would take to mean that
its user has deleted the server.
"""

from __future__ import annotations

from collections.abc import Callable

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.context import RequestContext
import sqlalchemy as sa

from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers
from nova_saferaces.cloud.servers import MAPPINGS
from nova_saferaces.conductor import operation
from nova_saferaces.db import engine
from nova_saferaces.recovery import burial
from nova_saferaces.recovery import fence

_CELL = sa.bindparam('cell')
# It has that cell already if an earlier try committed but lost its reply.
_MAP = (
    MAPPINGS.update()
    .where(MAPPINGS.c.instance_uuid == sa.bindparam('server'))
    .where(sa.or_(MAPPINGS.c.cell_id.is_(None), MAPPINGS.c.cell_id == _CELL))
    .values(cell_id=_CELL)
)


def map_or_discard(
    instance: objects.Instance, cell: objects.CellMapping
) -> bool:
    """False if it has another cell, or no mapping: that is left to Nova."""
    is_mapped = engine.change(_MAP, server=instance.uuid, cell=cell.id)
    return bool(is_mapped) or discard_if_buried(instance, cell)


def discard_if_buried(
    instance: objects.Instance, cell: objects.CellMapping
) -> bool:
    """Delete the record in `cell` of a server that is mapped to cell0."""
    uuid = instance.uuid
    if cell.is_cell0() or not servers.look_up_mappings([uuid])[uuid].is_buried:
        return False
    admin = nova_context.get_admin_context()
    with nova_context.target_cell(admin, cell) as context:
        burial.remove_unbuilt(context, uuid)
    operation.current().done.add(uuid)
    return True


def take_build_request(
    build_request: objects.BuildRequest, instance: objects.Instance
) -> bool:
    """Whether the server is still this conductor's to build."""
    if instance.uuid in operation.current().done:
        return False
    try:
        build_request.destroy()
    except exception.BuildRequestNotFound:
        return False
    return True


def was_ended(
    context: RequestContext,
    instance: objects.Instance,
    cell: objects.CellMapping,
) -> bool:
    if instance.uuid in operation.current().done:
        return True
    with nova_context.target_cell(context, cell) as in_cell:
        return fence.refuses(in_cell, instance.uuid, 'the build')


def destroy_mapping(
    stock: Callable[[objects.InstanceMapping], None],
    mapping: objects.InstanceMapping,
) -> None:
    cell = operation.running.get() and mapping.cell_mapping
    if not cell or cell.uuid != cells.CELL0:
        stock(mapping)
