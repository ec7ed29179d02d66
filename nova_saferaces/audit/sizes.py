"""What a server's flavor and image ask of placement."""

from __future__ import annotations

from typing import Any, NamedTuple

from nova import exception
from nova import objects
from nova.compute import utils as compute_utils
from nova.scheduler import utils as scheduler_utils


class Size(NamedTuple):
    resources: dict[str, int]
    #: Whether that is all, and all of it comes from the node itself. Only a
    #: scheduler can choose among a node's devices.
    is_plain: bool


def read(cell_context: Any, uuid: str) -> Size | None:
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
                is_bfv=compute_utils.is_volume_backed_instance(
                    cell_context, instance
                ),
            )
        )
    except (exception.NovaException, ValueError):
        return None
    resources = request.merged_resources()
    needs_devices = (
        request.suffixed_groups_from_flavor
        or 'VGPU' in resources
        or 'accel:device_profile' in instance.flavor.extra_specs
        or (instance.pci_requests and instance.pci_requests.requests)
        or instance.get_network_info().has_port_with_allocation()
    )
    return Size(resources, is_plain=not needs_devices)
