"""Asks every worker of every conductor what it is working on.

A worker that answers has also started on all that was in its queue before,
and its answer shows that it enforces the fence.
"""

from __future__ import annotations

from concurrent import futures
import functools
from typing import Any, NamedTuple

from nova import rpc
from nova import servicegroup
from nova.context import RequestContext
from nova.db.main import models
from oslo_config import cfg
import oslo_messaging as messaging
from oslo_utils import timeutils
import sqlalchemy as sa

from nova_saferaces import error_messages
from nova_saferaces import threads
from nova_saferaces.cloud import cells
from nova_saferaces.coordination import service_registry

CONF = cfg.CONF

SERVICES = models.Service.__table__
#: Seconds to wait for the answer to one ping.
PING_TIMEOUT = 10
# Seconds after which a conductor that is down is taken to be gone. Before
# that it may be paused, which nothing outside its machine can tell.
_LONGEST_PAUSE = 900
# The broker hands pings to the workers in turn, but others may ping too.
_PINGS_A_WORKER = 8

# The newest call for each cell. One may hang until its broker is back.
_calls: dict[str, futures.Future[Answer]] = {}


class Answer(NamedTuple):
    #: The conductor that is at work on each server.
    working_on: dict[str, str]
    #: Why the fence may not hold, if so.
    doubt: str | None = None
    #: A conductor that is down, but may only be paused.
    absent: str | None = None
    #: Whether no conductor is registered in the cell.
    is_empty: bool = False


class RollCall:
    """Asks each conductor once, when its answer is first needed."""

    def __init__(self, every: cells.AllCells) -> None:
        self._cells = every
        self._answers: dict[str, Answer] = {}

    def about(self, cell: str) -> Answer:
        """From the cell's own conductors, and from those above all cells."""
        mappings = self._cells.mappings
        own = [u for u, c in mappings.items() if cells.is_own_database(c)]
        above = {cells.CELL0, *own}
        if all(self._of(each).is_empty for each in above):
            # A cell's conductors do that work too, and we cannot tell whose.
            above = set(mappings)
        answers = [self._of(each) for each in sorted({cell, *above})]
        return Answer(
            {u: host for a in answers for u, host in a.working_on.items()},
            next((a.doubt for a in answers if a.doubt), None),
            next((a.absent for a in answers if a.absent), None),
        )

    def _of(self, cell: str) -> Answer:
        if cell not in self._answers:
            if cell not in _calls or _calls[cell].done():
                _calls[cell] = threads.start(
                    functools.partial(self._ask, cell)
                )
            try:
                answer = _calls[cell].result(3 * PING_TIMEOUT)
            except Exception as error:
                cause = error_messages.describe(error)
                name = self._cells.name_of(cell)
                answer = Answer({}, f'cannot ask in cell {name}: {cause}')
            self._answers[cell] = answer
        return self._answers[cell]

    def _ask(self, cell: str) -> Answer:
        context = self._cells.context_of(cell)
        query = sa.select(SERVICES).where(
            SERVICES.c.deleted == 0, SERVICES.c.binary == 'nova-conductor'
        )
        rows = [row for row in cells.rows(context, query) if not _is_gone(row)]
        calls = [
            threads.start(functools.partial(_ask_workers, context, row.host))
            for row in rows
        ]
        working_on: dict[str, str] = {}
        absent = None
        for row, call in zip(rows, calls):
            name, workers = f'conductor {row.host}', call.result()
            if workers is None and not is_up(row):
                absent = f'{name} is down, and may only be paused'
            elif workers is None:
                return Answer({}, f'not every worker of {name} answered')
            elif not all(workers):
                return Answer({}, f'{name} is stock, or too old to fence')
            for worker in workers or ():
                working_on.update(dict.fromkeys(worker['working_on'], name))
        # Last, through the queue that they all share.
        if not _introduction(ping(context, 'conductor')):
            return Answer({}, 'a conductor is stock, or does not answer')
        return Answer(working_on, absent=absent, is_empty=not rows)


def is_up(service: sa.Row) -> bool:
    """By its heartbeat alone: a host that is forced down may be at work."""
    row = {**service._mapping, 'forced_down': False}
    return bool(servicegroup.API().service_is_up(row))


def ping(
    context: RequestContext, topic: str, host: str | None = None
) -> dict[str, Any] | None:
    """On the broker of the context's cell. None if there was no answer."""
    target = messaging.Target(topic=topic, namespace='baseapi', version='1.0')
    client = rpc.ClientRouter(rpc.get_client(target)).client(context)
    client = client.prepare(server=host, timeout=PING_TIMEOUT, retry=0)
    try:
        return dict(client.call(context, 'ping', arg=service_registry.WORK))
    except messaging.MessagingException:
        return None


def _introduction(answer: dict[str, Any] | None) -> dict[str, Any]:
    return (answer or {}).get(service_registry.QUESTION, {})


def _is_gone(service: sa.Row) -> bool:
    seen = service.last_seen_up or service.created_at
    return not is_up(service) and timeutils.is_older_than(seen, _LONGEST_PAUSE)


def _ask_workers(
    context: RequestContext, host: str
) -> list[dict[str, Any]] | None:
    """Each worker's answer, empty for a stock one; None if any is silent."""
    workers: dict[str, dict[str, Any]] = {}
    expected, sent = 1, 0
    while len(workers) < expected:
        answer, sent = ping(context, 'conductor', host), sent + 1
        if answer is None or sent > _PINGS_A_WORKER * expected:
            return None
        if not (worker := _introduction(answer)):
            return [{}]
        workers[worker['worker']], expected = worker, worker['workers']
    return list(workers.values())
