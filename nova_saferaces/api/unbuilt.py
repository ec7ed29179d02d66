"""A project's servers that are admitted, but that quota may not yet count."""

from __future__ import annotations

import collections
from collections.abc import Iterable
import dataclasses
import json
from typing import Any

from nova import objects
from nova.db.api import models
from nova.scheduler import utils
from oslo_config import cfg
import sqlalchemy as sa

from nova_saferaces.claims import allocations
from nova_saferaces.claims import servers
from nova_saferaces.db import engine
from nova_saferaces.db import leases

CONF = cfg.CONF

_BUILD_REQUESTS = models.BuildRequest.__table__


@dataclasses.dataclass(frozen=True)
class Unbuilt:
    """Stored as JSON in a reservation's note."""

    user_id: str
    count: int
    #: For each server, as are the rest.
    cores: int
    ram: int
    resources: dict[str, int]
    #: None while the API is still making its records.
    instance_uuid: str | None = None

    def as_note(self) -> str:
        return json.dumps(vars(self))


def reservation_prefix(project_id: str) -> str:
    return f'admitted:{project_id}:'


def of_request(
    flavor: Any, image: Any, user_id: str, count: int, is_bfv: bool
) -> Unbuilt:
    spec = objects.RequestSpec(
        flavor=flavor,
        image=objects.ImageMeta.from_dict(image or {}),
        is_bfv=is_bfv,
    )
    return _of_spec(spec, user_id, count)


def read(context: Any) -> list[Unbuilt]:
    """Reservations first: one ends only once its build requests exist."""
    notes = leases.survivors(reservation_prefix(context.project_id))
    found = [Unbuilt(**json.loads(note or '')) for note in notes]
    query = sa.select(_BUILD_REQUESTS.c.instance_uuid).where(
        _BUILD_REQUESTS.c.project_id == context.project_id
    )
    uuids = sorted(row.instance_uuid for row in engine.rows(query))
    specs = models.RequestSpec.__table__
    for chunk in engine.chunks(uuids):
        for uuid, text in engine.rows(
            sa.select(specs.c.instance_uuid, specs.c.spec)
            .where(specs.c.instance_uuid.in_(chunk))
            .order_by(specs.c.instance_uuid)
        ):
            found.append(dataclasses.replace(_parse(text), instance_uuid=uuid))
    return found


def not_in_cells(context: Any, unbuilt: Iterable[Unbuilt]) -> list[Unbuilt]:
    """Those that counting in the cell databases misses."""
    unbuilt = list(unbuilt)
    uuids = [each.instance_uuid for each in unbuilt if each.instance_uuid]
    counted_cells = None
    if CONF.api.instance_list_per_project_cells:
        cells = objects.CellMappingList.get_by_project_id(
            context, context.project_id
        )
        counted_cells = {cell.uuid for cell in cells}
    answers = servers.ask_cells(
        context,
        lambda _, conn: servers.instance_rows(conn, uuids),
        counted_cells,
        cell0=True,
    )
    created = {row.uuid for rows in answers.values() for row in rows}
    return [each for each in unbuilt if each.instance_uuid not in created]


def not_in_placement(
    context: Any, unbuilt: Iterable[Unbuilt]
) -> list[Unbuilt]:
    """Those whose resources counting in placement misses."""
    return [
        each
        for each in unbuilt
        if not each.instance_uuid
        or not allocations.read(context, each.instance_uuid).amounts
    ]


def totals(unbuilt: Iterable[Unbuilt]) -> collections.Counter[str]:
    """Under both the legacy names and those of unified limits."""
    total: collections.Counter[str] = collections.Counter()
    for each in unbuilt:
        total['instances'] += each.count
        total['cores'] += each.count * each.cores
        total['ram'] += each.count * each.ram
        for name, amount in each.resources.items():
            total[f'class:{name}'] += each.count * amount
    return total


def _parse(text: str) -> Unbuilt:
    # Only what decides its size; a whole spec takes milliseconds to load.
    primitive = json.loads(text)
    stored = primitive['nova_object.data']
    primitive['nova_object.data'] = {
        name: stored[name]
        for name in ('flavor', 'image', 'is_bfv')
        if name in stored
    }
    spec = objects.RequestSpec.obj_from_primitive(primitive)
    return _of_spec(spec, stored.get('user_id'), 1)


def _of_spec(spec: Any, user_id: str, count: int) -> Unbuilt:
    resources = {}
    if CONF.quota.driver == 'nova.quota.UnifiedLimitsDriver':
        request = utils.ResourceRequest.from_request_spec(spec)
        resources = dict(request.merged_resources())
    return Unbuilt(
        user_id, count, spec.flavor.vcpus, spec.flavor.memory_mb, resources
    )
