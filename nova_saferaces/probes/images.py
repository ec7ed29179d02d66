"""The image that the probes boot, and the least flavor it fits."""

from __future__ import annotations

import dataclasses
import math
from typing import Any
from urllib import parse

from nova_saferaces.probes import cloud as cloud_api
from nova_saferaces.probes import errors
from nova_saferaces.probes import hosts

LEAST_RAM_MB = 256
NOT_BOOTABLE = ('aki', 'ari')


@dataclasses.dataclass(frozen=True)
class Image:
    id: str
    name: str
    least_size: hosts.Resources


def choose(cloud: cloud_api.Cloud, wanted: str | None) -> Image:
    """The image of this name or ID, or else the smallest public one."""
    image = _find(cloud, wanted) if wanted else _smallest(cloud)
    size = int(image.get('virtual_size') or image.get('size') or 0)
    return Image(
        id=image['id'],
        name=image.get('name') or image['id'],
        least_size={
            'VCPU': 1,
            'MEMORY_MB': max(LEAST_RAM_MB, image.get('min_ram') or 0),
            'DISK_GB': max(
                1, image.get('min_disk') or 0, math.ceil(size / 2**30)
            ),
        },
    )


def _find(cloud: cloud_api.Cloud, wanted: str) -> dict[str, Any]:
    # Without eq:, glance takes what precedes a colon for an operator.
    listed = cloud.image.get('/images', name=f'eq:{wanted}', status='active')
    named = [image for image in listed['images'] if image['name'] == wanted]
    if len(named) > 1:
        raise errors.CannotTell(f'several images are named {wanted}')
    if named:
        return named[0]
    path = f'/images/{parse.quote(wanted, safe="")}'
    reply = cloud.image.request('GET', path, allow=[404])
    if reply.status != 200 or reply.body.get('status') != 'active':
        raise errors.CannotTell(f'there is no active image {wanted}')
    return reply.body


def _smallest(cloud: cloud_api.Cloud) -> dict[str, Any]:
    # Public only: an administrator also sees every tenant's own images.
    listed = cloud.image.get(
        '/images', visibility='public', status='active', sort='size:asc'
    )['images']
    for image in listed:
        if image['size'] and image['disk_format'] not in NOT_BOOTABLE:
            return image
    raise errors.CannotTell('there is no public image; name one with --image')
