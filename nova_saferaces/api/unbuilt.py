"""A project's servers that are admitted, but that quota may not yet count."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
import contextlib
import dataclasses
import json
import threading
from typing import Any

import cachetools
from nova import objects
from nova.db.api import models
from nova.limit import utils as limit_utils
from nova.pci import request as pci_request
from nova.scheduler import utils
from oslo_config import cfg
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces.db import engine

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_BUILDS = models.BuildRequest.__table__
_MAPPINGS = models.InstanceMapping.__table__
_SPECS = models.RequestSpec.__table__

# Nova already counts a server that is mapped to a cell, and never will one
# that is deleted, even if a build request was left behind.
_UNMAPPED = sa.select(_BUILDS.c.instance_uuid).where(
    _BUILDS.c.project_id == sa.bindparam('project_id'),
    _MAPPINGS.c.instance_uuid == _BUILDS.c.instance_uuid,
    _MAPPINGS.c.cell_id.is_(None),
    _MAPPINGS.c.queued_for_delete.is_not(True),
)
_SPECS_OF = sa.select(_SPECS.c.instance_uuid, _SPECS.c.spec).where(
    _SPECS.c.instance_uuid.in_(engine.many('uuids'))
)

# In a burst, every request reads the same build requests.
_parsed: cachetools.LRUCache[str, Unbuilt] = cachetools.LRUCache(10000)
_parsed_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Unbuilt:
    """Stored as JSON in a lease's note. Release 0.2 fails on a new field."""

    user_id: str
    count: int
    #: For each server, as are the rest.
    cores: int
    ram: int
    #: What it will hold in placement. Empty if that is unknown or not counted.
    resources: dict[str, int]
    #: None while the API is still making its records.
    instance_uuid: str | None = None

    def as_note(self) -> str:
        return json.dumps(vars(self))


def of_flavor(
    flavor: objects.Flavor,
    image: dict[str, Any],
    is_bfv: bool,
    user_id: str,
    count: int,
) -> Unbuilt:
    resources = _resources(
        lambda: flavor, lambda: objects.ImageMeta.from_dict(image), is_bfv
    )
    return Unbuilt(user_id, count, flavor.vcpus, flavor.memory_mb, resources)


def of_notes(notes: Iterable[str | None]) -> list[Unbuilt]:
    found = []
    for note in notes:
        with _skipped_if_unreadable('a reservation'):
            stored = json.loads(note or '')
            found.append(
                Unbuilt(
                    stored['user_id'],
                    int(stored['count']),
                    int(stored['cores']),
                    int(stored['ram']),
                    {name: int(n) for name, n in stored['resources'].items()},
                    stored.get('instance_uuid'),
                )
            )
    return found


def of_build_requests(project_id: str) -> list[Unbuilt]:
    uuids = [uuid for (uuid,) in engine.rows(_UNMAPPED, project_id=project_id)]
    with _parsed_lock:
        found = {uuid: _parsed[uuid] for uuid in uuids if uuid in _parsed}
    for chunk in engine.chunks(set(uuids) - found.keys()):
        for uuid, text in engine.rows(_SPECS_OF, uuids=chunk):
            found[uuid] = Unbuilt('', 1, 0, 0, {}, uuid)
            with _skipped_if_unreadable(f'the size of server {uuid}'):
                found[uuid] = _of_spec(uuid, text)
            with _parsed_lock:
                _parsed[uuid] = found[uuid]
    return list(found.values())


def _of_spec(uuid: str, text: str) -> Unbuilt:
    # A whole spec is slow to load, and one from a newer Nova cannot be.
    spec = json.loads(text)['nova_object.data']
    flavor = spec['flavor']['nova_object.data']
    resources = _resources(
        lambda: objects.Flavor.obj_from_primitive(spec['flavor']),
        lambda: objects.ImageMeta.obj_from_primitive(spec['image']),
        spec.get('is_bfv', False),
    )
    cores, ram = int(flavor['vcpus']), int(flavor['memory_mb'])
    return Unbuilt(spec.get('user_id'), 1, cores, ram, resources, uuid)


def _resources(
    flavor: Callable[[], objects.Flavor],
    image: Callable[[], objects.ImageMeta],
    is_bfv: bool,
) -> dict[str, int]:
    """What Nova will ask placement for, but for ports and accelerators."""
    if CONF.quota.count_usage_from_placement or (
        limit_utils.use_unified_limits()
    ):
        with _skipped_if_unreadable("a server's flavor"):
            spec = objects.RequestSpec(
                flavor=flavor(), is_bfv=is_bfv, requested_resources=[]
            )
            with _skipped_if_unreadable("a server's image"):
                spec.image = image()
            spec.pci_requests = pci_request.get_pci_requests_from_flavor(
                spec.flavor
            )
            spec.generate_request_groups_from_pci_requests()
            request = utils.ResourceRequest.from_request_spec(spec)
            return dict(request.merged_resources())
    return {}


@contextlib.contextmanager
def _skipped_if_unreadable(what: str) -> Iterator[None]:
    """What one request has stored must never fail another."""
    try:
        yield
    except Exception as error:
        LOG.warning('Quota is counted without %s: %r', what, error)
