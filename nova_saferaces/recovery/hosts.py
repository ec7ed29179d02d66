"""Whether a compute host may still have an operation's next message."""

from __future__ import annotations

from collections.abc import Collection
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
_OPEN = (
    sa.select(
        EVENTS.c.host,
        sa.func.max(EVENTS.c.id).label('id'),
        sa.func.max(EVENTS.c.start_time).label('start_time'),
    )
    .select_from(INSTANCES.join(ACTIONS).join(EVENTS))
    .where(
        _IS_LIVE,
        _IS_BUSY,
        INSTANCES.c.launched_at.is_(None),
        EVENTS.c.result.is_(None),
    )
    .group_by(EVENTS.c.host)
    .subquery()
)
# A build that began after all the open ones, and has ended, has left a slot
# free. Without this, one dead build would hold its host's others for ever.
_HAS_A_SLOT = sa.exists().where(
    EVENTS.c.id > _OPEN.c.id,
    EVENTS.c.start_time > _OPEN.c.start_time,
    EVENTS.c.host == _OPEN.c.host,
    EVENTS.c.event == 'compute__do_build_and_run_instance',
    EVENTS.c.result.is_not(None),
)
_BUILDING = sa.union(
    sa.select(_OPEN.c.host).where(~_HAS_A_SLOT),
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
        once = functools.lru_cache(None)
        self._rows = once(self._read)
        self._owners = once(self._find_owners)
        self._service = once(self._find_service)

    def involved_in(self, op: Operation) -> set[str]:
        """The hosts to which its next message may have been sent."""
        if op.uuid not in self._involved:
            self._involved[op.uuid] = self._find(op)
        return self._involved[op.uuid]

    def that_is_down(self, op: Operation) -> str | None:
        for host in sorted(self.involved_in(op)):
            if not any(map(conductors.is_up, self._service(op.cell, host))):
                return host
        return None

    def are_handlers_dead(self, op: Operation) -> bool:
        """To force a host down is to tell Nova that it has been stopped."""
        return all(
            service.forced_down
            for handler in op.open_handlers
            for service in self._service(op.cell, handler.host)
        )

    def that_has_it_queued(self, op: Operation) -> str | None:
        """A host that runs only so many at once, and is at work on others."""
        server, move = op.record.live, op.move
        # Not one whose handler has failed, which clears the task state.
        is_waiting = server and (
            server.task_state or server.vm_state == 'error'
        )
        if op.kind == 'boot' and is_waiting:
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
        # It still holds the hosts that it was evacuated from.
        left = {m.source for m in server.migrations if m.status == 'done'}
        hosts -= left - {server.host, move and move.destination}
        if op.kind == 'evacuation':
            hosts -= {move.source if move else server.host}
        return set(filter(None, hosts))

    def _claimed_by(self, op: Operation) -> set[str]:
        held = allocations.read(self._context, op.uuid).amounts
        return {
            h for provider in held for h in self._owners(op.cell, provider)
        }

    def _find_owners(self, cell: str, provider: str) -> list[str]:
        found = providers.find(self._context, f'?uuid={provider}').values()
        is_root = cells.NODES.c.uuid.in_([each.root for each in found])
        nodes = cells.nodes(self._cells.context_of(cell), is_root)
        return [node.host for node in nodes]

    def _find_service(self, cell: str, host: str | None) -> list[sa.Row]:
        query = sa.select(SERVICES).filter_by(
            deleted=0, topic='compute', host=host
        )
        return self._read(cell, query)

    def _read(self, cell: str, query: sa.Select) -> list[sa.Row]:
        return cells.rows(self._cells.context_of(cell), query)
