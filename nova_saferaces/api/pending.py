"""The builds and changes of a project that quota may not yet count.

A build is known by its reservation, and then by its build request. Of a
resize, revert, restore or unshelve, only a message says at first what the
server will become. So the API leaves a note among the leases, which counts
while the server's task state is that request's.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
import contextlib
import dataclasses
import json
import threading
from typing import Any

import cachetools
from nova import objects
from nova import utils as nova_utils
from nova.compute import instance_actions
from nova.context import RequestContext
from nova.db.api import models
from nova.db.main import models as main_models
from nova.limit import utils as limit_utils
from nova.pci import request as pci_request
from nova.scheduler import utils
from oslo_config import cfg
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import error_messages
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers
from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db import outages
from nova_saferaces.db.tables import LEASES

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_SPECS = models.RequestSpec.__table__
_ACTIONS = main_models.InstanceAction.__table__

# Nova already counts a server that is mapped to a cell, and never will one
# that is deleted, even if a build request was left behind.
_UNMAPPED = sa.select(servers.BUILD_REQUESTS.c.instance_uuid).where(
    servers.BUILD_REQUESTS.c.project_id == sa.bindparam('project_id'),
    servers.MAPPINGS.c.instance_uuid == servers.BUILD_REQUESTS.c.instance_uuid,
    servers.MAPPINGS.c.cell_id.is_(None),
    servers.MAPPINGS.c.queued_for_delete.is_not(True),
)
_SPECS_OF = sa.select(_SPECS.c.instance_uuid, _SPECS.c.spec).where(
    _SPECS.c.instance_uuid.in_(engine.many('uuids'))
)

# In a burst, every request reads the same build requests.
_parsed: cachetools.LRUCache[str, Size] = cachetools.LRUCache(10000)
_parsed_lock = threading.Lock()

# Seconds after which a change that is still under way is left uncounted.
_CHANGE_TERM = 3600


@dataclasses.dataclass(frozen=True)
class Size:
    """The servers that a request builds, or what it makes of an existing one.

    Stored as JSON in a lease's note. Release 0.2 fails on a new field.
    """

    user_id: str
    count: int
    #: This and the following amounts are for one server.
    cores: int
    ram: int
    #: What it will hold in placement. Empty if that is unknown or not counted.
    resources: dict[str, int]
    #: None while the API is still making its records.
    instance_uuid: str | None = None

    def as_note(self) -> str:
        return json.dumps(vars(self))


@dataclasses.dataclass(frozen=True)
class PlannedServer:
    """What each of a request's servers is to become."""

    context: RequestContext
    flavor: objects.Flavor
    is_bfv: bool
    #: A boot has an image, and any other request a server.
    image: dict[str, Any] | None = None
    instance: objects.Instance | None = None

    @property
    def project_id(self) -> str:
        return str((self.instance or self.context).project_id)

    def size(self, count: int) -> Size:
        flavor, image = self.flavor, self.image or {}
        if self.instance:
            stored = self.instance.system_metadata
            image = nova_utils.get_image_from_system_metadata(stored)
        resources = _resources(
            lambda: flavor,
            lambda: objects.ImageMeta.from_dict(image),
            self.is_bfv,
        )
        user_id = (self.instance or self.context).user_id
        return Size(user_id, count, flavor.vcpus, flavor.memory_mb, resources)


def of_notes(notes: Iterable[str | None]) -> list[Size]:
    found = []
    for note in notes:
        with _skipped_if_unreadable('a reservation'):
            stored = json.loads(note or '')
            found.append(
                Size(
                    stored['user_id'],
                    int(stored['count']),
                    int(stored['cores']),
                    int(stored['ram']),
                    {name: int(n) for name, n in stored['resources'].items()},
                    stored.get('instance_uuid'),
                )
            )
    return found


def of_build_requests(project_id: str) -> list[Size]:
    uuids = [uuid for (uuid,) in engine.rows(_UNMAPPED, project_id=project_id)]
    with _parsed_lock:
        found = {uuid: _parsed[uuid] for uuid in uuids if uuid in _parsed}
    for chunk in engine.chunks(set(uuids) - found.keys()):
        for uuid, text in engine.rows(_SPECS_OF, uuids=chunk):
            found[uuid] = Size('', 1, 0, 0, {}, uuid)
            with _skipped_if_unreadable(f'the size of server {uuid}'):
                found[uuid] = _of_spec(uuid, text)
            with _parsed_lock:
                _parsed[uuid] = found[uuid]
    return list(found.values())


def _of_spec(uuid: str, text: str) -> Size:
    # A whole spec is slow to load, and one from a newer Nova cannot be.
    spec = json.loads(text)['nova_object.data']
    flavor = spec['flavor']['nova_object.data']
    resources = _resources(
        lambda: objects.Flavor.obj_from_primitive(spec['flavor']),
        lambda: objects.ImageMeta.obj_from_primitive(spec['image']),
        spec.get('is_bfv', False),
    )
    cores, ram = int(flavor['vcpus']), int(flavor['memory_mb'])
    return Size(spec.get('user_id'), 1, cores, ram, resources, uuid)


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


def _newest(
    column: sa.Column, *conditions: sa.ColumnElement
) -> sa.ScalarSelect:
    table = column.table
    return (
        sa.select(column)
        .where(table.c.instance_uuid == servers.INSTANCES.c.uuid, *conditions)
        .order_by(table.c.id.desc())
        .limit(1)
        .scalar_subquery()
    )


_SETS_A_TASK = _ACTIONS.c.action.not_in(
    [instance_actions.LOCK, instance_actions.UNLOCK]
)
_STATES = sa.select(
    servers.INSTANCES.c.uuid,
    servers.INSTANCES.c.vm_state,
    servers.INSTANCES.c.task_state,
    servers.INSTANCES.c.vcpus,
    servers.INSTANCES.c.memory_mb,
    _newest(_ACTIONS.c.action, _SETS_A_TASK).label('action'),
    _newest(_ACTIONS.c.request_id, _SETS_A_TASK).label('request_id'),
    _newest(servers.MIGRATIONS.c.uuid).label('migration_uuid'),
).where(
    servers.INSTANCES.c.uuid.in_(engine.many('uuids')),
    servers.INSTANCES.c.deleted == 0,
    servers.INSTANCES.c.hidden.is_not(True),
)


def record_change(server: PlannedServer, size: Size) -> None:
    """Nova has accepted the request by now, so this must not fail it."""
    name = _change_prefix(server.project_id) + server.context.request_id
    try:
        leases.Lease(name, size.as_note(), _CHANGE_TERM).try_acquire()
    except outages.ERRORS as error:
        LOG.warning(
            'The change to server %s is not counted until it is done: %s',
            size.instance_uuid,
            error_messages.describe(error),
        )


def read_changes(project_id: str) -> dict[str, Size]:
    """What each server will become, by lease name. Some may be finished."""
    return {
        name: size
        for name, note in leases.live(_change_prefix(project_id)).items()
        for size in of_notes([note])
        if size.instance_uuid
    }


def changes_under_way(
    changes: dict[str, Size], states: dict[str | None, sa.Row]
) -> list[Size]:
    """Also deletes the notes of the changes that have finished."""
    found = []
    for name, size in changes.items():
        state = states.get(size.instance_uuid)
        if (
            state
            and state.task_state
            and name.endswith(f':{state.request_id}')
        ):
            found.append(size)
        elif state:
            engine.change(LEASES.delete().where(LEASES.c.name == name))
    return found


def states_of(
    context: RequestContext,
    sizes: Collection[Size],
    cell_uuids: Collection[str] | None = None,
) -> dict[str | None, sa.Row]:
    """The rows of those servers that are in a cell, by UUID."""
    if not sizes:
        return {}

    def read_cell(_: str, conn: sa.engine.Connection) -> list[sa.Row]:
        return [
            row
            for chunk in engine.chunks(size.instance_uuid for size in sizes)
            for row in conn.execute(_STATES, {'uuids': chunk})
        ]

    answers = cells.ask_cells(context, read_cell, cell_uuids, cell0=True)
    return {row.uuid: row for rows in answers.values() for row in rows}


def _change_prefix(project_id: str) -> str:
    return f'changing:{project_id}:'
