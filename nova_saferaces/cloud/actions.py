"""Servers' action logs: what was asked, and which hosts began to do it."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from nova.db.main import models
import sqlalchemy as sa

from nova_saferaces.db import engine

ACTIONS = models.InstanceAction.__table__
EVENTS = models.InstanceActionEvent.__table__


class Event(NamedTuple):
    name: str
    host: str | None
    #: `Success` or `Error`; None until it has finished.
    result: str | None


class Action(NamedTuple):
    id: int
    name: str
    request_id: str
    events: tuple[Event, ...] = ()


_LOGS = (
    sa.select(
        ACTIONS.c.instance_uuid,
        ACTIONS.c.id,
        ACTIONS.c.action,
        ACTIONS.c.request_id,
        EVENTS.c.event,
        EVENTS.c.host,
        EVENTS.c.result,
    )
    .select_from(ACTIONS.outerjoin(EVENTS))
    .where(ACTIONS.c.instance_uuid.in_(engine.many('uuids')))
    .order_by(ACTIONS.c.id, EVENTS.c.id)
)


def read(
    conn: sa.Connection, instance_uuids: Collection[str]
) -> dict[str, tuple[Action, ...]]:
    """Each server's actions, oldest first."""
    logs: dict[str, list[Action]] = {uuid: [] for uuid in instance_uuids}
    for chunk in engine.chunks(instance_uuids):
        for uuid, *row in conn.execute(_LOGS, {'uuids': chunk}):
            log, action, event = logs[uuid], Action(*row[:3]), Event(*row[3:])
            if log and log[-1].id == action.id:
                action = log.pop()
            events = (*action.events, event) if event.name else ()
            log.append(action._replace(events=events))
    return {uuid: tuple(log) for uuid, log in logs.items()}
