"""What a server's flavor and image ask of placement."""

from __future__ import annotations

from typing import NamedTuple

from nova import exception
from nova import objects
from nova.context import RequestContext
from nova.db.main import models as cell_models
from nova.network import model as network
from nova.scheduler import utils as scheduler_utils
import sqlalchemy as sa

from nova_saferaces.cloud import cells

_DISKS = cell_models.BlockDeviceMapping.__table__
_OF_CHILD_PROVIDERS = frozenset({'VGPU', 'MEM_ENCRYPTION_CONTEXT'})


class Size(NamedTuple):
    resources: dict[str, int]
    #: Whether that is all, and all of it comes from the node itself. Only a
    #: scheduler can choose among a node's devices.
    is_plain: bool


def read(cell_context: RequestContext, uuid: str) -> Size | None:
    """None if the server is gone, or Nova cannot make sense of it."""
    try:
        instance = objects.Instance.get_by_uuid(
            cell_context,
            uuid,
            ['flavor', 'info_cache', 'pci_requests', 'system_metadata'],
        )
        request = scheduler_utils.ResourceRequest.from_request_spec(
            objects.RequestSpec(
                flavor=instance.flavor,
                image=instance.image_meta,
                is_bfv=_boots_from_volume(cell_context, instance),
            )
        )
    except (exception.NovaException, ValueError):
        return None
    resources = request.merged_resources()
    ports = instance.get_network_info()
    needs_devices = (
        request.suffixed_groups_from_flavor
        or not _OF_CHILD_PROVIDERS.isdisjoint(resources)
        or 'accel:device_profile' in instance.flavor.extra_specs
        or (instance.pci_requests and instance.pci_requests.requests)
        or ports.has_port_with_allocation()
        or any(p['vnic_type'] in network.VNIC_TYPES_ACCELERATOR for p in ports)
    )
    return Size(resources, is_plain=not needs_devices)


def _boots_from_volume(
    cell_context: RequestContext, instance: objects.Instance
) -> bool:
    # Not through Nova's objects, which write to old rows as they load them.
    query = sa.select(_DISKS.c.destination_type).where(
        _DISKS.c.instance_uuid == instance.uuid,
        _DISKS.c.boot_index == 0,
        _DISKS.c.deleted == 0,
    )
    root = cells.rows(cell_context, query)
    return root[0][0] == 'volume' if root else not instance.image_ref
