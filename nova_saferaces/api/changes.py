"""Resizes, reverts, restores and unshelves that quota may not yet count.

At first only a message says what the server will become. So the API leaves a
note among the leases, which counts while the server's task is that request's.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from nova import context as nova_context
from nova.compute import instance_actions
from nova.db.main import models
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import error_messages
from nova_saferaces.api import unbuilt
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers
from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db import outages
from nova_saferaces.db.tables import LEASES

LOG = logging.getLogger(__name__)

# Seconds after which a change that is still under way is left uncounted.
_TERM = 3600

_INSTANCES = servers.INSTANCES
_ACTIONS = models.InstanceAction.__table__


def _newest(column: sa.Column[Any], *conditions: Any) -> Any:
    table = column.table
    return (
        sa.select(column)
        .where(table.c.instance_uuid == _INSTANCES.c.uuid, *conditions)
        .order_by(table.c.id.desc())
        .limit(1)
        .scalar_subquery()
    )


_SETS_A_TASK = _ACTIONS.c.action.not_in(
    [instance_actions.LOCK, instance_actions.UNLOCK]
)
_STATES = sa.select(
    _INSTANCES.c.uuid,
    _INSTANCES.c.vm_state,
    _INSTANCES.c.task_state,
    _INSTANCES.c.vcpus,
    _INSTANCES.c.memory_mb,
    _newest(_ACTIONS.c.action, _SETS_A_TASK).label('action'),
    _newest(_ACTIONS.c.request_id, _SETS_A_TASK).label('request_id'),
    _newest(servers.MIGRATIONS.c.uuid).label('migration_uuid'),
).where(
    _INSTANCES.c.uuid.in_(engine.many('uuids')),
    _INSTANCES.c.deleted == 0,
    _INSTANCES.c.hidden.is_not(True),
)


def record(project_id: str, request_id: str, size: unbuilt.Unbuilt) -> None:
    """Nova has accepted the request by now, so this must not fail it."""
    name = _prefix(project_id) + request_id
    try:
        leases.Lease(name, size.as_note(), _TERM).try_acquire()
    except outages.ERRORS as error:
        LOG.warning(
            'The change to server %s is not counted until it is done: %s',
            size.instance_uuid,
            error_messages.describe(error),
        )


def read(project_id: str) -> dict[str, unbuilt.Unbuilt]:
    """What each server will become, by lease name. Some are over."""
    return {
        name: size
        for name, note in leases.live(_prefix(project_id)).items()
        for size in unbuilt.of_notes([note])
        if size.instance_uuid
    }


def under_way(
    changes: dict[str, unbuilt.Unbuilt], states: dict[str | None, Any]
) -> list[unbuilt.Unbuilt]:
    """Also deletes the notes of those that are seen to be over."""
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
    context: nova_context.RequestContext,
    sizes: Collection[unbuilt.Unbuilt],
    cell_uuids: Collection[str] | None = None,
) -> dict[str | None, Any]:
    """The rows of those servers that are in a cell, by UUID."""
    if not sizes:
        return {}

    def read_cell(_: str, conn: sa.engine.Connection) -> list[Any]:
        return [
            row
            for chunk in engine.chunks(size.instance_uuid for size in sizes)
            for row in conn.execute(_STATES, {'uuids': chunk})
        ]

    answers = cells.ask_cells(context, read_cell, cell_uuids, cell0=True)
    return {row.uuid: row for rows in answers.values() for row in rows}


def _prefix(project_id: str) -> str:
    return f'changing:{project_id}:'
