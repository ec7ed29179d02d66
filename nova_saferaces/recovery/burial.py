"""The records of a boot that never reached a cell."""

from __future__ import annotations

import contextlib

from nova import exception
from nova import objects
from nova.context import RequestContext
from oslo_db import exception as db_exc

from nova_saferaces import errors
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers
from nova_saferaces.cloud.records import Record


def copy_to_cell0(every: cells.AllCells, uuid: str) -> None:
    context = every.context_of(cells.CELL0)
    # A conductor, or an earlier try, may have made the copy.
    with contextlib.suppress(db_exc.DBDuplicateEntry):
        _request(context, uuid).get_new_instance(context).create()


def complete_copy(every: cells.AllCells, cell: str, uuid: str) -> None:
    """Add what only the build request has. A delete frees volumes by it."""
    context = every.context_of(cell)
    request = _request(context, uuid)
    made = objects.BlockDeviceMappingList.get_by_instance_uuid(context, uuid)
    for mapping in list(request.block_device_mappings or ())[len(made) :]:
        values = {
            name: getattr(mapping, name)
            for name in mapping.fields
            if name in mapping and name not in ('id', 'instance')
        }
        values['instance_uuid'] = uuid
        objects.BlockDeviceMapping(context, **values).create()
    if request.tags:
        objects.TagList.create(context, uuid, [t.tag for t in request.tags])


def remove_unmapped_copy(every: cells.AllCells, uuid: str) -> None:
    if not servers.look_up_mappings([uuid])[uuid].is_buried:
        context = every.context_of(cells.CELL0)
        objects.Instance.get_by_uuid(context, uuid).destroy(hard_delete=True)


def remove_strays(every: cells.AllCells, record: Record) -> None:
    """Delete the records that no user can reach, but that use quota."""
    for cell in record.live_in:
        if cell != record.cell or record.delete_was_asked:
            remove_unbuilt(every.context_of(cell), record.uuid)


def remove_unbuilt(context: RequestContext, uuid: str) -> None:
    """Delete the server's record in the context's cell, if it has no host."""
    with contextlib.suppress(exception.InstanceNotFound):
        instance = objects.Instance.get_by_uuid(context, uuid)
        if instance.host or instance.launched_at:
            raise errors.WriteRefused(f'{uuid} has been built in another cell')
        instance.destroy()  # Refused if a host has taken it meanwhile.


def _request(context: RequestContext, uuid: str) -> objects.BuildRequest:
    try:
        return objects.BuildRequest.get_by_instance_uuid(context, uuid)
    except exception.BuildRequestNotFound:
        raise errors.ConcurrentChange() from None
