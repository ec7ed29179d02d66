"""Replays a request without writing anything, and puts that into rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nova.context import RequestContext
from nova.scheduler import weights

from nova_saferaces.cloud import allocations
from nova_saferaces.cloud.cells import AllCells
from nova_saferaces.cloud.cells import Node
from nova_saferaces.tools import simulation
from nova_saferaces.tools.explain import conditions
from nova_saferaces.tools.explain import replay


class Row(NamedTuple):
    kind: str
    name: str
    hosts: int | None = None
    weight: float | None = None
    detail: str | dict[str, float] | None = None


class Account:
    def __init__(
        self,
        context: RequestContext,
        cells: AllCells,
        server_uuid: str,
        host: str | None,
    ) -> None:
        self._uuid = server_uuid
        spec = simulation.stored_request(context, server_uuid)
        self._nodes = cells.nodes()
        #: What the replay leaves out, and why.
        self.gaps = list(cells.down.values())
        self._asked: list[Node] = []
        if host is not None:
            self._asked = simulation.nodes_named(
                host, self._nodes.values(), self.gaps
            )
        asked = [node.uuid for node in self._asked]
        with simulation.host_manager(cells.down) as hosts:
            self._replay = replay.Replay(context, spec, hosts, asked)
        offered = self._replay.candidates
        self._conditions = offered and conditions.Conditions(context, offered)
        self._held = allocations.read(context, self._uuid).amounts
        self.gaps += simulation.left_out(spec, self._held)
        self._ranked = [weighed.obj.uuid for weighed in self._replay.ranked]
        #: Whether the host asked about, or else any, could take it.
        self.has_host = any(not asked or n in asked for n in self._ranked)

    def rows(self, top: int, recorded: Sequence[Row]) -> Iterator[Row]:
        caveat = 'any ports or requested host are not replayed'
        yield Row('server', self._uuid, detail=f'{self._where()}; {caveat}')
        yield from recorded
        if recorded:
            detail = 'the rows below schedule it again, on the cloud as it is'
            yield Row('simulation', 'now', detail=detail)
        for warning in simulation.other_filters():
            yield Row('warning', 'filters', detail=warning)
        yield from self._steps()
        for weighed in self._replay.ranked[:top]:
            yield self._weighed('best', weighed)
        for node in self._asked:
            if node.uuid in self._ranked:
                ahead = self._ranked.index(node.uuid)
                row = self._weighed('in', self._replay.ranked[ahead])
                yield row._replace(hosts=ahead)
            else:
                yield Row('out', str(node), detail=self._why_out(node))
        for gap in self.gaps:
            yield Row('unknown', 'left out', detail=gap)

    def _where(self) -> str:
        nodes = [str(self._nodes[p]) for p in self._held if p in self._nodes]
        if held := ', '.join(nodes):
            return f'holds an allocation on {held}, which counts as used'
        return 'is placed' if self._held else 'holds no allocation'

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
