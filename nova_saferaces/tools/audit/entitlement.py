"""Which allocations a live server has a right to. Reads nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
import functools

from nova_saferaces.cloud.allocations import Amounts
from nova_saferaces.tools.audit.records import Move
from nova_saferaces.tools.audit.records import Row
from nova_saferaces.tools.audit.sizes import Size
from nova_saferaces.tools.audit.topology import Topology

_CPUS = ('VCPU', 'PCPU')
#: No shared provider offers these.
OF_A_HOST = frozenset({*_CPUS, 'MEMORY_MB'})


class Entitlement:
    """Of a server on `node`. Each method sorts the amounts it is given."""

    def __init__(
        self,
        row: Row,
        node: str,
        topology: Topology,
        read_size: Callable[[], Size | None],
    ) -> None:
        self._row = row
        self._node = node
        self._topology = topology
        self._read_size = functools.lru_cache(None)(read_size)

    def on_own_host(self, amounts: Amounts) -> Amounts:
        return {
            provider: resources
            for provider, resources in amounts.items()
            if self._topology.root_of(provider) == self._node
        }

    def on_other_hosts(self, amounts: Amounts) -> Amounts:
        """Neither on shared storage nor on a host that it is owed."""
        root_of = self._topology.root_of
        hosts = {
            root_of(provider)
            for provider, resources in amounts.items()
            if self._topology.is_on_a_node(provider)
            or not OF_A_HOST.isdisjoint(resources)
        } - {self._node}
        others = {
            p: held for p, held in amounts.items() if root_of(p) in hosts
        }
        return _without(
            others, on_evacuated_hosts(self._row, self._topology, others)
        )

    def has_its_flavor(self, amounts: Amounts) -> bool:
        """By CPUs and memory: how disks are counted has changed over time."""
        row, own = self._row, self.on_own_host(amounts)
        if not own:
            return False
        cpus, memory = _measure(own)
        classes = {name for resources in own.values() for name in resources}
        # Loading a flavor is slow, so the usual shapes are known by sight:
        # the plain one, one with an emulator thread, and bare metal.
        spare = (0, 1) if 'PCPU' in classes else (0,)
        if memory == row.memory_mb and cpus - (row.vcpus or 0) in spare:
            return True
        if row.node in self._topology.bare_metal and not cpus and not memory:
            return True
        size = self._read_size()
        return bool(size and (cpus, memory) == _measure({'': size.resources}))

    def has_its_flavor_twice(self, amounts: Amounts) -> bool:
        twice = (2 * self._row.vcpus, 2 * self._row.memory_mb)
        return _measure(self.on_own_host(amounts)) == twice

    def corrected(
        self, held: Amounts, by_moves: Mapping[str, Amounts]
    ) -> Amounts | None:
        """What it should hold instead; None if that cannot be worked out."""
        kept = self._without_other_hosts(held)
        if self.has_its_flavor(held):
            return kept
        evacuated = on_evacuated_hosts(self._row, self._topology, kept)
        for move in reversed(self._row.moves):
            if not (move.has_failed or move.status == 'reverted'):
                break
            # Finish Nova's rollback, which brings the devices back too.
            source = by_moves.get(move.uuid, {})
            if self.has_its_flavor(source):
                return {**evacuated, **self._without_other_hosts(source)}
        if any(self._topology.root_of(p) != p for p in held):
            return None
        return self._with_its_flavor(kept, evacuated)

    def _without_other_hosts(self, amounts: Amounts) -> Amounts:
        return _without(amounts, self.on_other_hosts(amounts))

    def _with_its_flavor(
        self, kept: Amounts, evacuated: Amounts
    ) -> Amounts | None:
        size, node = self._read_size(), self._node
        if not size or not size.is_plain or not size.resources:
            return None
        elsewhere = {p: held for p, held in kept.items() if p != node}
        shared = _without(elsewhere, evacuated)
        extras = {
            name: amount
            for name, amount in kept.get(node, {}).items()
            if name not in (*OF_A_HOST, 'DISK_GB')
        }
        flavor = {
            name: amount
            for name, amount in size.resources.items()
            if not any(name in held for held in shared.values())
        }
        return {**elsewhere, node: {**extras, **flavor}}


def on_evacuated_hosts(
    row: Row, topology: Topology, amounts: Amounts
) -> Amounts:
    """Held until that host comes back and destroys its copy."""
    moves = [
        move
        for move in row.moves
        if move.kind == 'evacuation'
        and (move.status == 'done' or move.is_open)
    ]
    return {
        provider: resources
        for provider, resources in amounts.items()
        if any(_is_source(move, topology, provider) for move in moves)
    }


def _is_source(move: Move, topology: Topology, provider: str) -> bool:
    root = topology.root_of(provider)
    node = topology.nodes.get(root)
    if not move.source_node:
        return bool(node and node.host == move.source)
    name = node.name if node else topology.providers[root].name
    return name == move.source_node


def _measure(amounts: Amounts) -> tuple[int, int]:
    held = amounts.values()
    return (
        sum(resources.get(name, 0) for resources in held for name in _CPUS),
        sum(resources.get('MEMORY_MB', 0) for resources in held),
    )


def _without(amounts: Amounts, some: Amounts) -> Amounts:
    return {p: held for p, held in amounts.items() if p not in some}
