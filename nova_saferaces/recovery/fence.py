"""Keeps a request that recovery has ended from going on.

A compute host starts each handler by recording an event, through a conductor.
The fence is an event of our own under the request's action. It is written
only if no other event has appeared, and with the action's row locked. A
conductor writes a host's event, which waits for that lock, and then looks for
the fence. So either recovery sees the handler, or the handler is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
import contextlib
from typing import Any

from nova import exception
from nova.context import RequestContext
from nova.db.main import models
from oslo_config import cfg
from oslo_log import log as logging
from oslo_utils import timeutils
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.cloud import actions
from nova_saferaces.cloud import cells
from nova_saferaces.cloud.actions import ACTIONS
from nova_saferaces.cloud.actions import EVENTS
from nova_saferaces.cloud.actions import Action
from nova_saferaces.db import cleanups
from nova_saferaces.db import outages

LOG = logging.getLogger(__name__)

EVENT = 'saferaces_recovery'

_FENCE = (
    sa.select(EVENTS.c.id)
    .select_from(ACTIONS.join(EVENTS))
    .where(
        ACTIONS.c.instance_uuid == sa.bindparam('server'),
        ACTIONS.c.request_id == sa.bindparam('request'),
        EVENTS.c.event == EVENT,
    )
)


def is_on(action: Action) -> bool:
    return any(event.name == EVENT for event in action.events)


def put(
    conn: sa.Connection,
    instance_uuid: str,
    log: Sequence[Action],
    fenced: Sequence[Action],
    why: str,
) -> None:
    """Fence these actions, or raise if the action log is no longer `log`.

    The transaction must not have read yet, or it would miss new events.
    """
    of_theirs = ACTIONS.c.id.in_([action.id for action in fenced])
    # Locks do not reach another Galera node. A changed row conflicts there
    # at commit, and the message may be 'Error' already.
    for message in (EVENT, 'Error'):
        conn.execute(ACTIONS.update().where(of_theirs).values(message=message))
    if actions.read(conn, [instance_uuid])[instance_uuid] != log:
        raise errors.ConcurrentChange()
    for action in fenced:
        if not is_on(action):
            add_event(conn, action.id, why)


def add_event(conn: sa.Connection, action_id: int, why: str) -> None:
    now = timeutils.utcnow()
    conn.execute(
        EVENTS.insert().values(
            action_id=action_id,
            event=EVENT,
            host=cfg.CONF.host,
            start_time=now,
            finish_time=now,
            result='Error',
            details=why,
        )
    )


def refuses(context: RequestContext, instance_uuid: str, step: str) -> bool:
    """Whether the context's request is fenced, in the context's cell."""
    request = context.request_id
    values = {'server': instance_uuid, 'request': request}
    if not outages.ride_out(
        lambda: cells.in_cell(
            context, lambda conn: conn.execute(_FENCE, values).first()
        )
    ):
        return False
    text = 'Refusing %s of server %s: request %s is fenced'
    LOG.warning(text, step, instance_uuid, request)
    metrics.count(metrics.LATE_MESSAGE_REFUSED)
    return True


def action_event_start(
    stock: Callable[..., models.InstanceActionEvent],
    context: RequestContext,
    values: dict[str, Any],
) -> models.InstanceActionEvent:
    event = stock(context, values)
    with contextlib.ExitStack() as stack:
        # Its handler will not run, and must not seem to be running.
        stack.callback(_remove, context, event.id)
        if refuses(context, values['instance_uuid'], values['event']):
            raise refusal(context)
        stack.pop_all()
    return event


def _remove(context: RequestContext, event_id: int) -> None:
    removal = EVENTS.delete().where(EVENTS.c.id == event_id)
    cleanups.run(
        f'remove an event of {context.request_id}',
        lambda: cells.write(context, lambda conn: conn.execute(removal)),
    )


def refusal(context: RequestContext) -> Exception:
    """After any other exception a host clears the server's task state, which
    may be a later operation's by now."""
    return exception.UnexpectedTaskStateError(
        f'Request {context.request_id} has been ended.'
    )
