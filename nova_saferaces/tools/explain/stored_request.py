"""A server's request as Nova has stored it, and what that leaves out."""

from __future__ import annotations

from collections.abc import Iterator
import uuid

from nova import exception
from nova import objects
from nova.context import RequestContext
from oslo_config import cfg
from oslo_utils import uuidutils
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.cloud.cells import AllCells


def find_server(cells: AllCells, name_or_uuid: str) -> str:
    if uuidutils.is_uuid_like(name_or_uuid):
        return str(uuid.UUID(name_or_uuid))
    table = servers.INSTANCES
    query = sa.select(table.c.uuid, table.c.display_name).where(
        table.c.display_name == name_or_uuid, table.c.deleted == 0
    )
    # MySQL's comparison ignores case.
    found = sorted(
        {
            row.uuid
            for row in cells.rows(query)
            if row.display_name == name_or_uuid
        }
    )
    if len(found) == 1:
        return found[0]
    if found:
        raise errors.Failure(
            f'{len(found)} servers are named {name_or_uuid!r}; give a '
            f'UUID, such as {found[0]}'
        )
    doubt = ''.join(f', but {cause}' for cause in cells.down.values())
    raise errors.Failure(f'no server is named {name_or_uuid!r}{doubt}')


def read(context: RequestContext, server_uuid: str) -> objects.RequestSpec:
    """The stored request, for this one server."""
    try:
        spec = objects.RequestSpec.get_by_instance_uuid(context, server_uuid)
    except exception.RequestSpecNotFound:
        raise errors.Failure(f'no server has the UUID {server_uuid}') from None
    spec.num_instances = 1
    # Nova does not store these, and makes them again for each request.
    spec.requested_resources = []
    spec.generate_request_groups_from_pci_requests()
    return spec


def left_out(
    spec: objects.RequestSpec, held: allocations.Amounts
) -> Iterator[str]:
    """What the request is known to have had, and Nova has not stored."""
    if 'accel:device_profile' in spec.flavor.extra_specs:
        yield "the request's accelerators are left out"
    if any(name.startswith('NET_') for each in held.values() for name in each):
        yield "the resources of the server's ports are left out"
    if cfg.CONF.scheduler.query_placement_for_routed_network_aggregates:
        yield "the segments of the server's networks are left out"
    if not spec.obj_attr_is_set('is_bfv'):
        yield 'the request is too old to say whether it boots from a volume'
