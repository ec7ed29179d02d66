"""Servers' action logs: what was asked, and which hosts began to do it."""

from __future__ import annotations

from collections.abc import Callable, Collection
import contextlib
from typing import Any, NamedTuple

from nova.context import RequestContext
from nova.db.main import models
import sqlalchemy as sa

from nova_saferaces import mode
from nova_saferaces.cloud import cells
from nova_saferaces.db import engine
from nova_saferaces.db import outages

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
_RESCHEDULED = ('compute__do_build_and_run_instance', 'compute_prep_resize')
_OF_ONE_NAME = (
    sa.select(EVENTS.c.id, EVENTS.c.result)
    .select_from(ACTIONS.join(EVENTS))
    .where(
        ACTIONS.c.instance_uuid == sa.bindparam('instance_uuid'),
        ACTIONS.c.request_id == sa.bindparam('request_id'),
        EVENTS.c.event == sa.bindparam('event'),
    )
    .order_by(EVENTS.c.id)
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


def action_event_finish(
    stock: Callable[..., models.InstanceActionEvent],
    context: RequestContext,
    values: dict[str, Any],
) -> models.InstanceActionEvent:
    """Nova finishes the first event of a name, however often it is asked.

    The hosts after the first of a reschedule would seem to work for ever.
    """

    def finish_next(conn: sa.Connection) -> None:
        found = conn.execute(_OF_ONE_NAME, values).all()
        still_open = [each.id for each in found if not each.result]
        if still_open and found[0].result:
            ending = {k: v for k, v in values.items() if k in EVENTS.c}
            conn.execute(EVENTS.update().filter_by(id=still_open[0]), ending)

    if values['event'] in _RESCHEDULED and not mode.is_shadow():
        # It only helps recovery, so must not fail the host's handler.
        with contextlib.suppress(*outages.ERRORS):
            cells.write(context, finish_next)
    return stock(context, values)
