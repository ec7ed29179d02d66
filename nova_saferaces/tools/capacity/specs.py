"""Makes the request that Nova's API would make of what an operator names."""

from __future__ import annotations

from collections.abc import Sequence
import contextlib
from typing import Any, TypeVar
import uuid

from keystoneauth1 import loading
from nova import exception
from nova import objects
from nova.context import RequestContext
from nova.image import glance
from nova.pci import request as pci_request
from nova.virt import hardware
from oslo_config import cfg
from oslo_utils import uuidutils

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces.claims.request import field

CONF = cfg.CONF

T = TypeVar('T')


def for_flavor(
    context: RequestContext,
    name: str,
    zone: str | None,
    image: str | None,
    group: str | None,
    project: str | None,
    boot_from_volume: bool,
) -> objects.RequestSpec:
    flavor = _flavor(context, name)
    meta = objects.ImageMeta.from_dict(
        _image(context, image) if image else {'disk_format': 'raw'}
    )
    for need, has, unit in (
        (field(meta, 'min_ram'), flavor.memory_mb, 'MB of memory'),
        (
            field(meta, 'min_disk'),
            0 if boot_from_volume else flavor.root_gb,
            'GB of disk',
        ),
    ):
        if 0 < has < (need or 0):
            raise errors.Failure(
                f'the image needs {need} {unit}, and the flavor has {has}'
            )
    its_group = _group(context, group) if group else None
    policy = hardware.get_pci_numa_policy_constraint(flavor, meta)
    spec = objects.RequestSpec.from_components(
        context,
        str(uuid.uuid4()),
        meta,
        flavor,
        hardware.numa_get_constraints(flavor, meta),
        pci_request.get_pci_requests_from_flavor(flavor, policy),
        {},
        its_group,
        _zone(context, zone) if zone else CONF.default_schedule_zone,
        project_id=project or (its_group.project_id if its_group else 'none'),
    )
    spec.is_bfv = boot_from_volume
    if not spec.requested_resources:
        spec.generate_request_groups_from_pci_requests()
    return spec


def _flavor(context: RequestContext, name: str) -> objects.Flavor:
    for find in (objects.Flavor.get_by_flavor_id, objects.Flavor.get_by_name):
        with contextlib.suppress(exception.NotFound):
            return find(context, name)
    raise errors.Failure(f'no flavor has the name or ID {name!r}')


def _zone(context: RequestContext, name: str) -> str:
    """Nova's scheduler would take a zone that it does not know for any."""
    find = objects.AggregateList.get_by_metadata
    found = find(context, key='availability_zone', value=name)
    if not (found or name == CONF.default_availability_zone):
        raise errors.Failure(f'no availability zone is named {name!r}')
    return name


def _group(context: RequestContext, name: str) -> objects.InstanceGroup:
    with contextlib.suppress(exception.InstanceGroupNotFound):
        return objects.InstanceGroup.get_by_uuid(context, name.strip().lower())
    every = objects.InstanceGroupList.get_all(context)
    return _only(
        [each for each in every if each.name == name], 'server group', name
    )


def _image(context: RequestContext, name: str) -> dict[str, Any]:
    # Nova asks with its user's token, and a command has none.
    context = context.elevated()
    context.user_auth_plugin = loading.load_auth_from_conf_options(
        CONF, 'placement'
    )
    try:
        if uuidutils.is_uuid_like(name.strip()):
            return dict(
                glance.API().get(context, str(uuid.UUID(name.strip())))
            )
        listed = glance.API().get_all(context, filters={'name': name})
    except exception.ImageNotFound:
        listed = []
    except Exception as error:
        raise errors.Failure(
            f'cannot read the image with the [placement] credentials: '
            f'{error_messages.one_line(error)}'
        ) from error
    return _only(
        [each for each in listed if each['name'] == name], 'image', name
    )


def _only(found: Sequence[T], kind: str, name: str) -> T:
    if not found:
        raise errors.Failure(f'no {kind} has the name or ID {name!r}')
    if len(found) > 1:
        raise errors.Failure(
            f'{len(found)} {kind}s are named {name!r}; give an ID'
        )
    return found[0]
