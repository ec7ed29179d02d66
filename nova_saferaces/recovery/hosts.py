"""Whether a compute host may still have an operation's next message."""

from __future__ import annotations

from collections.abc import Callable, Collection
from concurrent import futures
import functools

from nova.context import RequestContext
import sqlalchemy as sa

from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import providers
from nova_saferaces.cloud.actions import ACTIONS
from nova_saferaces.cloud.actions import EVENTS
from nova_saferaces.cloud.servers import INSTANCES
from nova_saferaces.cloud.servers import MIGRATIONS
from nova_saferaces.recovery import conductors
from nova_saferaces.recovery import operations
from nova_saferaces.recovery.conductors import SERVICES
from nova_saferaces.recovery.operations import Operation

_PINGS_AT_ONCE = 16

_IS_LIVE = INSTANCES.c.deleted == 0
_IS_BUSY = sa.or_(
    INSTANCES.c.vm_state == 'building', INSTANCES.c.task_state.is_not(None)
)
_BUILDING = sa.union(
    sa.select(EVENTS.c.host)
    .select_from(INSTANCES.join(ACTIONS).join(EVENTS))
    .where(
        _IS_LIVE,
        _IS_BUSY,
        INSTANCES.c.launched_at.is_(None),
        EVENTS.c.result.is_(None),
    ),
    # Under native threads, snapshots take the same slots as builds.
    sa.select(INSTANCES.c.host).where(
        _IS_LIVE, INSTANCES.c.task_state.startswith('image')
    ),
)
_MIGRATING = sa.select(MIGRATIONS.c.source_compute).where(
    MIGRATIONS.c.deleted == 0,
    MIGRATIONS.c.status.in_(('preparing', 'running')),
)


class Hosts:
    """Reads each thing once, so make one for each look at the cloud."""

    def __init__(self, context: RequestContext, every: cells.AllCells) -> None:
        self._context = context
        self._cells = every
        self._involved: dict[str, set[str]] = {}
        self._answers: dict[tuple[str, str], bool] = {}
        self._rows: Callable[[str, sa.Select], list[sa.Row]] = (
            functools.lru_cache(None)(self._read)
        )

    def involved_in(self, op: Operation) -> set[str]:
        """The hosts to which its next message may have been sent."""
        if op.uuid not in self._involved:
            self._involved[op.uuid] = self._find(op)
        return self._involved[op.uuid]

    def that_is_down(self, op: Operation) -> str | None:
        down = (
            h for h in sorted(self.involved_in(op)) if not self._is_up(op, h)
        )
        return next(down, None)

    def that_has_it_queued(self, op: Operation) -> str | None:
        """A host that runs only so many at once, and is at work on others."""
        server, move = op.record.live, op.move
        if op.kind == 'boot' and server and server.task_state:
            query, hosts = _BUILDING, self.involved_in(op)
        elif move and move.status == 'queued':
            query, hosts = _MIGRATING, {str(move.source)}
        else:
            return None
        busy = {host for (host,) in self._rows(op.cell, query)}
        return min(hosts & busy, default=None)

    def ping(self, ops: Collection[Operation]) -> None:
        """A host that answers has started on all that was in its queue."""
        hosts = {(op.cell, h) for op in ops for h in self.involved_in(op)}

        def answers(cell: str, host: str) -> bool:
            context = self._cells.context_of(cell)
            return conductors.ping(context, 'compute', host) is not None

        with futures.ThreadPoolExecutor(_PINGS_AT_ONCE) as pool:
            calls = {each: pool.submit(answers, *each) for each in hosts}
        self._answers = {each: call.result() for each, call in calls.items()}

    def that_is_silent(self, op: Operation) -> str | None:
        """Call `ping` first."""
        hosts = sorted(self.involved_in(op))
        return next((h for h in hosts if not self._answers[op.cell, h]), None)

    def _find(self, op: Operation) -> set[str]:
        server, move = op.record.live, op.move
        if not server or op.cell == cells.CELL0:
            return set()
        hosts = {server.host, *(each.host for each in op.open_handlers)}
        if op.kind in operations.CLAIMING:
            hosts.update(self._claimed_by(op))
        if move and op.kind not in ('delete', 'soft delete'):
            hosts.update((move.source, move.destination))
        if op.kind == 'evacuation':
            hosts -= {move.source if move else server.host}
            # It also holds the hosts that it was evacuated from before.
            left = {m.source for m in server.migrations if m.status == 'done'}
            hosts -= left - {move and move.destination}
        return set(filter(None, hosts))

    def _claimed_by(self, op: Operation) -> set[str]:
        roots = {
            provider.root
            for uuid in allocations.read(self._context, op.uuid).amounts
            for provider in providers.find(
                self._context, f'?uuid={uuid}'
            ).values()
        }
        context = self._cells.context_of(op.cell)
        nodes = cells.nodes(context, cells.NODES.c.uuid.in_(sorted(roots)))
        return {node.host for node in nodes}

    def _is_up(self, op: Operation, host: str) -> bool:
        query = sa.select(SERVICES).where(
            SERVICES.c.deleted == 0,
            SERVICES.c.topic == 'compute',
            SERVICES.c.host == host,
        )
        return any(map(conductors.is_up, self._read(op.cell, query)))

    def _read(self, cell: str, query: sa.Select) -> list[sa.Row]:
        return cells.rows(self._cells.context_of(cell), query)
