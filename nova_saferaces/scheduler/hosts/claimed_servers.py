"""Shows filters a server that has claimed a host and may be in no cell."""

from __future__ import annotations

import contextlib
import functools

from nova import context as nova_context
from nova import exception
from nova import objects


def stand_in(instance_uuid: str) -> objects.Instance:
    """Its fields load on first use, from the build request or the cell."""
    context = nova_context.get_admin_context()
    stub = objects.Instance(context, uuid=instance_uuid)
    record = functools.lru_cache(None)(
        lambda: _record_of(context, instance_uuid)
    )
    stub.obj_load_attr = lambda name: setattr(
        stub, name, getattr(record(), name)
    )
    return stub


def _record_of(
    context: nova_context.RequestContext, instance_uuid: str
) -> objects.Instance:
    # In this order, since the build request is deleted once it is in a cell.
    with contextlib.suppress(exception.BuildRequestNotFound):
        request = objects.BuildRequest.get_by_instance_uuid(
            context, instance_uuid
        )
        return request.instance
    with contextlib.suppress(exception.InstanceMappingNotFound):
        cell = objects.InstanceMapping.get_by_instance_uuid(
            context, instance_uuid
        ).cell_mapping
        if cell:
            with nova_context.target_cell(context, cell) as cell_context:
                return objects.Instance.get_by_uuid(
                    cell_context, instance_uuid
                )
    raise exception.InstanceNotFound(instance_id=instance_uuid)
