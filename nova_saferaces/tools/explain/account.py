"""Replays a request without writing anything, and puts that into rows."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
from typing import NamedTuple

from nova.context import RequestContext
from nova.scheduler import weights
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud.cells import AllCells
from nova_saferaces.cloud.cells import Node
from nova_saferaces.tools import connectivity
from nova_saferaces.tools.explain import conditions
from nova_saferaces.tools.explain import replay
from nova_saferaces.tools.explain import stored_request

_NEVER_STORED = 'any ports or requested host are not replayed'


class Row(NamedTuple):
    kind: str
    name: str
    hosts: int | None = None
    weight: float | None = None
    detail: str | dict[str, float] | None = None


class Account:
    def __init__(
        self, context: RequestContext, server: str, host: str | None
    ) -> None:
        self._context = context
        cells = AllCells(context, connectivity.PATIENCE)
        self._uuid = stored_request.find_server(cells, server)
        spec = stored_request.read(context, self._uuid)
        self._nodes = cells.nodes()
        #: What the replay leaves out, and why.
        self.gaps = list(cells.down.values())
        self._asked = self._nodes_of(host) if host is not None else []
        self._replay = replay.Replay(
            context, spec, cells.down, [node.uuid for node in self._asked]
        )
        offered = self._replay.candidates
        self._conditions = offered and conditions.Conditions(context, offered)
        self._held = allocations.read(context, self._uuid).amounts
        self.gaps += stored_request.left_out(spec, self._held)
        self._ranks = {
            weighed.obj.uuid: rank
            for rank, weighed in enumerate(self._replay.ranked, 1)
        }

    @property
    def has_host(self) -> bool:
        """Whether the host asked about, or else any, could take it."""
        if self._asked:
            return any(node.uuid in self._ranks for node in self._asked)
        return bool(self._ranks)

    def rows(self, top: int) -> Iterator[Row]:
        yield Row(
            'server', self._uuid, detail=f'{self._where()}; {_NEVER_STORED}'
        )
        yield from self._steps()
        for weighed in self._replay.ranked[:top]:
            yield self._weighed('best', weighed)
        for node in self._asked:
            if node.uuid in self._ranks:
                rank = self._ranks[node.uuid]
                row = self._weighed('in', self._replay.ranked[rank - 1])
                yield row._replace(hosts=rank - 1)
            else:
                yield Row('out', str(node), detail=self._why_out(node))
        for gap in self.gaps:
            yield Row('unknown', 'left out', detail=gap)

    def _nodes_of(self, host: str) -> list[Node]:
        found = [
            node
            for node in self._nodes.values()
            if host.lower() in (node.host.lower(), str(node.name).lower())
        ]
        if not found:
            doubt = ''.join(f', but {gap}' for gap in self.gaps)
            raise errors.Failure(f'no compute host is named {host!r}{doubt}')
        return found

    def _where(self) -> str:
        held = [str(self._nodes[p]) for p in self._held if p in self._nodes]
        if not held:
            return 'holds no allocation' if not self._held else 'is placed'
        return (
            f'holds an allocation on {", ".join(held)}, which counts as used'
        )

    def _steps(self) -> Iterator[Row]:
        yield Row('step', 'compute nodes', len(self._nodes))
        for step in self._replay.steps:
            left = len(step.left & self._nodes.keys())
            detail = None
            if self._conditions and step.name == replay.PLACEMENT:
                detail = self._conditions.describe()
            elif step.name == replay.REQUEST:
                detail = step.reason
            yield Row('step', step.name, left, detail=detail)
            if not left:
                return

    def _weighed(self, kind: str, weighed: weights.WeighedHost) -> Row:
        state = weighed.obj
        return Row(
            kind,
            str(self._nodes.get(state.uuid, state.host)),
            weight=round(weighed.weight, 3),
            detail=self._replay.shares[state.uuid],
        )

    def _why_out(self, node: Node) -> str:
        step = next(s for s in self._replay.steps if node.uuid not in s.left)
        if self._conditions and step.name == replay.PLACEMENT:
            reason = self._conditions.why_not(node.uuid)
            own = "; the server's own allocation counts as used"
            return reason + (own if node.uuid in self._held else '')
        said = step.said.get(node.uuid)
        return f'{step.reason}: {said}' if said else step.reason


@contextlib.contextmanager
def never_committing() -> Iterator[None]:
    """Nova mends some old records as it loads them. Roll that back."""

    def roll_back(conn: sa.Connection) -> None:
        conn.connection.rollback()

    sa.event.listen(sa.engine.Engine, 'commit', roll_back)
    try:
        yield
    finally:
        sa.event.remove(sa.engine.Engine, 'commit', roll_back)
