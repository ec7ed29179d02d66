"""A server's request as Nova has stored it, and what that leaves out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nova import exception
from nova import objects
from oslo_config import cfg

from nova_saferaces import errors
from nova_saferaces.cloud import allocations


def read(context: Any, server_uuid: str) -> Any:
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


def left_out(spec: Any, held: allocations.Amounts) -> Iterator[str]:
    """What the request is known to have had, and Nova has not stored."""
    if 'accel:device_profile' in spec.flavor.extra_specs:
        yield "the request's accelerators are left out"
    if any(name.startswith('NET_') for each in held.values() for name in each):
        yield "the resources of the server's ports are left out"
    if cfg.CONF.scheduler.query_placement_for_routed_network_aggregates:
        yield "the segments of the server's networks are left out"
    if not spec.obj_attr_is_set('is_bfv'):
        yield 'the request is too old to say whether it boots from a volume'
