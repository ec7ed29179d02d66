"""The rules for what a server and its migrations may hold. Reads nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
import dataclasses
import functools
import itertools

from nova.compute import power_state

from nova_saferaces.cloud import servers
from nova_saferaces.cloud.allocations import Allocations
from nova_saferaces.cloud.allocations import Amounts
from nova_saferaces.cloud.allocations import Change
from nova_saferaces.cloud.providers import Topology
from nova_saferaces.cloud.servers import Migration
from nova_saferaces.cloud.servers import Server
from nova_saferaces.cloud.sizes import Size
from nova_saferaces.db import claim_journal

#: A migration in any other status may hold its source. That includes
#: `reverted`, which is over but is set before the source is handed back.
STATUSES_THAT_HOLD_NOTHING = servers.SUCCEEDED

_CPUS = ('VCPU', 'PCPU')
#: No shared provider offers these.
OF_A_HOST = frozenset({*_CPUS, 'MEMORY_MB'})


def with_claim(held: Amounts, claim: Amounts) -> Amounts:
    """Add `claim`. As in Nova, a provider already held is not doubled."""
    return {**claim, **held}


def addition(consumer: str, before: Allocations, claim: Amounts) -> Change:
    return Change(consumer, before, with_claim(before.amounts, claim))


def includes(
    held: Amounts, claim: Amounts, kept: Collection[str] = ()
) -> bool:
    """Whether `claim` was added to what a server held on providers `kept`."""
    return bool(claim) and all(
        held.get(provider) == amounts
        or (provider in kept and provider in held)
        for provider, amounts in claim.items()
    )


def after_failed_move(
    held: Amounts, kept: Collection[str], own_tree: Collection[str]
) -> Amounts:
    """What it had before the move, and any provider of its own node.

    A port that was attached since then holds one of the latter.
    """
    return {p: held[p] for p in held if p in kept or p in own_tree}


def is_as_requested(server: Server, facts: claim_journal.Facts) -> bool:
    """Whether it has the host and newest migration that the request saw."""
    seen = (facts.epoch, facts.source)
    return server.reachable and (server.epoch, server.host) == seen


def may_free_destination(
    server: Server, facts: claim_journal.Facts, must_be_idle: bool
) -> bool:
    """Whether the move that `facts` describe has provably come to nothing."""
    is_busy = must_be_idle and (server.task_state or server.is_moving)
    return is_as_requested(server, facts) and not is_busy


def may_hand_back_source(server: Server, facts: claim_journal.Facts) -> bool:
    """Unlike `may_free_destination`, for a migration known to have failed."""
    return is_as_requested(server, facts) and not server.task_state


def is_dead_build(server: Server, entry: claim_journal.Entry) -> bool:
    """Whether no host can ever use the claim of this build."""
    if not server.tracked:
        return entry.facts.tracked  # Only deletion takes its mapping away.
    if not server.reachable:
        return False
    # ERROR alone is no proof: an operator may set it during a build.
    was_failed_by_conductor = (
        entry.state == claim_journal.ABANDONED
        and server.vm_state == 'error'
        and not (server.host or server.task_state or server.migration)
    )
    return server.is_buried or server.deleted or was_failed_by_conductor


@dataclasses.dataclass
class Entitlement:
    """What an idle server on a node has a right to, as the audit sees it."""

    _server: Server
    _node: str
    _topology: Topology
    _read_size: Callable[[], Size | None]

    def __post_init__(self) -> None:
        self._read_size = functools.lru_cache(None)(self._read_size)

    def on_own_host(self, amounts: Amounts) -> Amounts:
        return {
            provider: resources
            for provider, resources in amounts.items()
            if self._topology.root_of(provider) == self._node
        }

    def on_other_hosts(self, amounts: Amounts) -> Amounts:
        """Neither shared storage nor a host that it was evacuated from."""
        root_of = self._topology.root_of
        hosts = {
            root_of(provider)
            for provider, resources in amounts.items()
            if is_on_a_host(self._topology, provider, resources)
        } - {self._node}
        others = {
            p: held for p, held in amounts.items() if root_of(p) in hosts
        }
        return _without(
            others, on_evacuated_hosts(self._server, self._topology, others)
        )

    def has_its_flavor(self, amounts: Amounts) -> bool:
        """By CPUs and memory: how disks are counted has changed over time."""
        server, own = self._server, self.on_own_host(amounts)
        if not own:
            return False
        cpus, memory = _measure(own)
        classes = {name for resources in own.values() for name in resources}
        # Loading a flavor is slow, so first test for the usual shapes:
        # the plain one, one with an emulator thread, and bare metal.
        spare = (0, 1) if 'PCPU' in classes else (0,)
        if memory == server.memory_mb and cpus - (server.vcpus or 0) in spare:
            return True
        is_bare_metal = server.nodename in self._topology.bare_metal
        if is_bare_metal and not cpus and not memory:
            return True
        size = self._read_size()
        return bool(size and (cpus, memory) == _measure({'': size.resources}))

    def has_its_flavor_twice(self, amounts: Amounts) -> bool:
        twice = (2 * self._server.vcpus, 2 * self._server.memory_mb)
        return _measure(self.on_own_host(amounts)) == twice

    def corrected(
        self, held: Amounts, by_migrations: Mapping[str, Amounts]
    ) -> Amounts | None:
        """What it should hold instead; None if that cannot be worked out."""
        kept = self._without_other_hosts(held)
        if self.has_its_flavor(held):
            return kept
        evacuated = on_evacuated_hosts(self._server, self._topology, kept)
        for move in reversed(self._server.migrations):
            if not (move.has_failed or move.status == 'reverted'):
                break
            # Finish Nova's rollback, which brings the devices back too.
            source = by_migrations.get(move.uuid, {})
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


def is_on_a_host(
    topology: Topology, provider: str, resources: Collection[str]
) -> bool:
    """As opposed to shared. Nova may have archived the host's node."""
    return topology.is_on_a_node(provider) or not OF_A_HOST.isdisjoint(
        resources
    )


def is_of_this_nova(
    topology: Topology, provider: str, resources: Collection[str]
) -> bool:
    """Whether a deleted server's allocation there can be freed unasked.

    Unlike `is_on_a_host`, false for a host that has no node here: another
    Nova on the same placement may have taken the server over.
    """
    return topology.is_on_a_node(provider) or OF_A_HOST.isdisjoint(resources)


def guest_may_have_left(server: Server) -> bool:
    """A live migration can fail after the switch, unknown to Nova."""
    seen_here = server.power_state in (power_state.RUNNING, power_state.PAUSED)
    if seen_here and server.vm_state != 'error':
        return False
    return any(
        move.kind == 'live-migration'
        and move.destination not in (None, server.host)
        for move in itertools.takewhile(
            lambda m: m.has_failed, server.migrations[::-1]
        )
    )


def on_evacuated_hosts(
    server: Server, topology: Topology, amounts: Amounts
) -> Amounts:
    """Held until that host comes back and destroys its copy."""
    moves = [
        move
        for move in server.migrations
        if move.kind == 'evacuation'
        and (move.status == 'done' or move.is_open)
    ]
    return {
        provider: resources
        for provider, resources in amounts.items()
        if any(_is_source(move, topology, provider) for move in moves)
    }


def _is_source(move: Migration, topology: Topology, provider: str) -> bool:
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
