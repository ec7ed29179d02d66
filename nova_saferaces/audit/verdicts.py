"""Decides what a server and its migrations should hold. Reads nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
import functools
import itertools
from typing import NamedTuple

from nova.compute import power_state

from nova_saferaces.audit import findings
from nova_saferaces.audit.findings import Finding
from nova_saferaces.audit.ledger import Holding
from nova_saferaces.audit.records import Move
from nova_saferaces.audit.records import Record
from nova_saferaces.audit.records import Row
from nova_saferaces.audit.sizes import Size
from nova_saferaces.audit.topology import Topology
from nova_saferaces.audit.topology import spell
from nova_saferaces.claims.allocations import Amounts

# The task states in which Nova claims, moves or frees an allocation. Others,
# such as a snapshot's, can rightly last for hours.
_CLAIMING_TASKS = (
    'deleting',
    'migrating',
    'rebuild',
    'resize',
    'shelving',
    'unshelving',
)
_UNSETTLED = ('building', 'deleted', 'resized')
_CPUS = ('VCPU', 'PCPU')
_OF_A_HOST = {*_CPUS, 'MEMORY_MB'}


class Case(NamedTuple):
    record: Record
    #: By consumer: the server, and those of its migrations that hold any.
    holdings: Mapping[str, Holding]
    #: What each of those that are wrong should hold instead, once judged.
    mended: Mapping[str, Amounts] = {}


def is_busy(record: Record) -> bool:
    """Whether Nova may be working on it, or waits for a confirmation."""
    row = record.live
    return record.has_build_request or bool(
        row
        and (
            record.has_twin
            or row.task_state
            or row.vm_state in _UNSETTLED
            or row.open_moves
        )
    )


def judge(
    case: Case,
    topology: Topology,
    size_of: Callable[[Record], Size | None],
    is_named: bool = False,
) -> Finding | None:
    """What is wrong with a case that has not changed for the grace period.

    `is_named` means that the operator vouches for what cannot be proved.
    """
    return _Trial(case, topology, size_of, is_named).verdict()


class _Trial:
    def __init__(
        self,
        case: Case,
        topology: Topology,
        size_of: Callable[[Record], Size | None],
        is_named: bool,
    ) -> None:
        self._case = case
        self._record = case.record
        self._uuid = case.record.uuid
        self._topology = topology
        self._size_of = size_of
        self._is_named = is_named
        self._by_moves = {
            consumer: holding.amounts
            for consumer, holding in case.holdings.items()
            if holding.amounts
        }
        self._held = self._by_moves.pop(self._uuid, {})

    def verdict(self) -> Finding | None:
        row = self._record.live
        if is_busy(self._record):
            return self._of_busy(row)
        if not row:
            return self._of_gone() if self._held or self._by_moves else None
        return self._of_idle(row)

    def _of_idle(self, row: Row) -> Finding | None:
        if not row.host or row.vm_state == 'shelved_offloaded':
            return self._of_hostless(row)
        return self._of_placed(row)

    def _of_busy(self, row: Row | None) -> Finding | None:
        remedy = (
            f'Once sure that no service is still at work on it: '
            f'repair --give-up {self._uuid}'
        )
        if (
            not row
            or self._record.has_build_request
            or (row.vm_state == 'building' and not row.host)
        ):
            return self._report(
                findings.STUCK_SCHEDULING,
                'The build has neither reached a host nor failed',
                remedy,
            )
        if _awaits_confirmation(row):
            return self._of_unconfirmed(row)
        if self._record.has_twin:
            return self._report(
                findings.STUCK_OPERATION,
                'The server has a live record outside its own cell',
                'Remove the record that the cross-cell resize left behind',
            )
        if (
            row.open_moves
            or row.vm_state in (*_UNSETTLED, 'shelved_offloaded')
            or (row.task_state or '').startswith(_CLAIMING_TASKS)
        ):
            return self._report(
                findings.STUCK_OPERATION,
                'A build, rebuild, move, shelve or delete stopped half way',
                remedy,
            )
        found = self._of_idle(row)
        return found and self._report(
            found.kind,
            found.problem,
            f'Wait for {row.task_state} to end, or reset the state of the '
            f'server; then run repair',
        )

    def _of_unconfirmed(self, row: Row) -> Finding | None:
        if self._held and row.open_moves[0].uuid in self._by_moves:
            return None
        return self._report(
            findings.MISSING,
            'An unconfirmed resize does not hold both of its hosts',
            'Confirm or revert the resize, then run repair',
        )

    def _of_gone(self) -> Finding | None:
        record = self._record
        nothing: dict[str, Amounts] = {
            consumer: {} for consumer in self._case.holdings
        }
        topology = self._topology
        held = [
            each
            for holding in self._case.holdings.values()
            for each in holding.amounts.items()
        ]
        # Another Nova on the same placement may have taken the server over.
        is_proved = all(
            topology.is_on_a_node(provider) or _OF_A_HOST.isdisjoint(resources)
            for provider, resources in held
        )
        if record.has_mapping and not (record.cell or record.row):
            kind = findings.UNBUILT
            problem = 'A build that was deleted on its way holds an allocation'
        elif record.row or record.is_archived or record.delete_was_asked:
            kind = findings.ORPHANED
            problem = 'A deleted server or its migration holds an allocation'
        elif any(topology.is_on_a_node(provider) for provider, _ in held):
            kind, is_proved = findings.UNKNOWN, False
            problem = 'A consumer that no cell knows holds part of a node'
        else:
            return None  # Another service's consumer, on its own providers.
        if is_proved or self._is_named:
            return self._mend(kind, problem, nothing)
        return self._report(
            kind,
            problem,
            f'If neither another service nor a guest on that host owns it: '
            f'repair --consumer {self._uuid}',
        )

    def _of_hostless(self, row: Row) -> Finding | None:
        keep = self._on_evacuated_hosts(row, self._held)
        if keep == self._held and not self._by_moves:
            return None
        if row.vm_state == 'shelved_offloaded':
            kind, what = findings.ORPHANED, 'An offloaded server'
        else:
            kind, what = findings.UNBUILT, 'A server without a host'
        problem = f'{what} holds an allocation'
        if row.vm_state not in ('error', 'shelved_offloaded'):
            return self._report(
                kind,
                problem,
                'If its guest runs on that host, restore the host in its '
                'record; otherwise reset it to ERROR and run repair',
            )
        return self._mend(kind, problem, self._with_moves_freed(keep))

    def _of_placed(self, row: Row) -> Finding | None:
        node = row.node_uuid or self._topology.bare_metal.get(row.node or '')
        if node is None or node not in self._topology.providers:
            return self._report(
                findings.WRONG_HOST if self._held else findings.MISSING,
                "The server's node is not registered in Nova and placement",
                f'Start nova-compute on {row.host}, then run repair',
            )
        own = self._in_tree(node, self._held)
        stray = self._on_other_hosts(row, node, self._held)
        fits = bool(own) and self._fits(row, own)
        if fits and not stray and not self._by_moves:
            return None

        kind, problem = self._name_the_fault(row, own, bool(stray))
        if stray and _guest_may_have_left(row) and not self._is_named:
            return self._report(
                kind,
                problem,
                f'A live migration failed, so the guest may be on either '
                f'host. If it is on {row.host}: repair --give-up {self._uuid}',
            )
        if not own and row.node in self._topology.bare_metal:
            return self._report(
                kind,
                problem,
                'Nova reserves a bare metal node that is in use. Set '
                '[workarounds] skip_reserve_in_use_ironic_nodes on its host, '
                'then use "nova-manage placement heal_allocations --force"',
            )
        kept = _without(self._held, stray)
        right = kept if fits else self._right_holding(row, node, kept)
        if right is None:
            return self._report(
                kind,
                problem,
                'Its devices or its flavor cannot be worked out; shelve and '
                'unshelve it, or use "openstack resource provider allocation '
                'set"',
            )
        return self._mend(kind, problem, self._with_moves_freed(right))

    def _name_the_fault(
        self, row: Row, own: Amounts, has_stray: bool
    ) -> tuple[str, str]:
        if self._by_moves:
            return (
                findings.MIGRATION,
                'A migration that is over still holds an allocation',
            )
        if not own and has_stray:
            return (
                findings.WRONG_HOST,
                'The server holds another host instead of its own',
            )
        if not own:
            return findings.MISSING, 'The server holds nothing on its host'
        if has_stray:
            return findings.DOUBLED, 'The server also holds another host'
        if _measure(own) == (2 * row.vcpus, 2 * row.memory_mb):
            return findings.DOUBLED, 'The server holds its flavor twice'
        return findings.WRONG_SIZE, 'The server does not hold its own flavor'

    def _right_holding(
        self, row: Row, node: str, kept: Amounts
    ) -> Amounts | None:
        """What a server should hold, given that `kept` lacks its flavor."""
        evacuated = self._on_evacuated_hosts(row, kept)
        for move in reversed(row.moves):
            if not (move.has_failed or move.status == 'reverted'):
                break
            # Finish Nova's rollback, which brings the devices back too.
            source = self._by_moves.get(move.uuid, {})
            own = self._in_tree(node, source)
            if own and self._fits(row, own):
                stray = self._on_other_hosts(row, node, source)
                return {**evacuated, **_without(source, stray)}
        size = self._size
        if not size or not size.is_plain or not size.resources:
            return None
        if any(self._topology.root_of(p) != p for p in self._held):
            return None
        elsewhere = {p: held for p, held in kept.items() if p != node}
        shared = _without(elsewhere, evacuated)
        extras = {
            name: amount
            for name, amount in kept.get(node, {}).items()
            if name not in (*_OF_A_HOST, 'DISK_GB')
        }
        flavor = {
            name: amount
            for name, amount in size.resources.items()
            if not any(name in held for held in shared.values())
        }
        return {**elsewhere, node: {**extras, **flavor}}

    def _fits(self, row: Row, own: Amounts) -> bool:
        """By CPUs and memory: how disks are counted has changed over time."""
        cpus, memory = _measure(own)
        classes = {name for resources in own.values() for name in resources}
        # Loading a flavor is slow, so the usual shapes are known by sight:
        # the plain one, one with an emulator thread, and bare metal.
        spare = (0, 1) if 'PCPU' in classes else (0,)
        if memory == row.memory_mb and cpus - (row.vcpus or 0) in spare:
            return True
        if row.node in self._topology.bare_metal and not cpus and not memory:
            return True
        size = self._size
        return bool(size and (cpus, memory) == _measure({'': size.resources}))

    @functools.cached_property
    def _size(self) -> Size | None:
        return self._size_of(self._record)

    def _in_tree(self, root: str, amounts: Amounts) -> Amounts:
        return {
            provider: resources
            for provider, resources in amounts.items()
            if self._topology.root_of(provider) == root
        }

    def _on_other_hosts(
        self, row: Row, node: str, amounts: Amounts
    ) -> Amounts:
        """Neither on shared storage nor on a host that it is owed."""
        root_of = self._topology.root_of
        hosts = {
            root_of(provider)
            for provider, resources in amounts.items()
            if self._topology.is_on_a_node(provider)
            or not _OF_A_HOST.isdisjoint(resources)
        } - {node}
        others = {
            p: held for p, held in amounts.items() if root_of(p) in hosts
        }
        return _without(others, self._on_evacuated_hosts(row, others))

    def _on_evacuated_hosts(self, row: Row, amounts: Amounts) -> Amounts:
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
            if any(self._is_source(move, provider) for move in moves)
        }

    def _is_source(self, move: Move, provider: str) -> bool:
        root = self._topology.root_of(provider)
        node = self._topology.nodes.get(root)
        if not move.source_node:
            return bool(node and node.host == move.source)
        name = node.name if node else self._topology.providers[root].name
        return name == move.source_node

    def _with_moves_freed(self, right: Amounts) -> dict[str, Amounts]:
        return {self._uuid: right, **{move: {} for move in self._by_moves}}

    def _mend(
        self, kind: str, problem: str, right: Mapping[str, Amounts]
    ) -> Finding:
        now = {self._uuid: self._held, **self._by_moves}
        mended = {
            c: held for c, held in right.items() if held != now.get(c, {})
        }
        remedy = ', and '.join(
            self._step(*change) for change in mended.items()
        )
        return Finding(
            kind,
            self._uuid,
            problem,
            self._evidence(),
            remedy[:1].upper() + remedy[1:],
            repairable=True,
            basis=self._case._replace(mended=mended),
        )

    def _step(self, consumer: str, held: Amounts) -> str:
        if consumer != self._uuid:
            return f'free migration {consumer}'
        if held:
            return f'have it hold {self._topology.describe(held)}'
        return 'free what it holds'

    def _report(self, kind: str, problem: str, remedy: str) -> Finding:
        return Finding(
            kind,
            self._uuid,
            problem,
            self._evidence(),
            remedy,
            basis=self._case._replace(mended={}),
        )

    def _evidence(self) -> str:
        describe = self._topology.describe
        record, row = self._record, self._record.row
        facts = [_state_of(record)]
        if record.changed_at:
            facts.append(f'last changed {record.changed_at:%F %T} UTC')
        facts.append(f'holds {describe(self._held)}')
        for move in row.moves if row else ():
            if move.uuid in self._by_moves or (row and move in row.open_moves):
                facts.append(
                    f'{move.kind} {move.uuid} is {move.status} and holds '
                    f'{describe(self._by_moves.get(move.uuid, {}))}'
                )
        return '; '.join(facts)


def _state_of(record: Record) -> str:
    row = record.row
    if row and row.is_deleted:
        return 'deleted'
    if row:
        state = '/'.join(filter(None, (row.vm_state, row.task_state)))
        place = 'in cell0' if row.is_buried else f'on {row.host or "no host"}'
        size = spell({'VCPU': row.vcpus, 'MEMORY_MB': row.memory_mb})
        return f'{state} {place}, with a flavor of {size}'
    if record.has_build_request:
        return 'a build request, in no cell'
    if record.is_archived:
        return 'deleted and archived'
    return 'mapped, but in no cell' if record.has_mapping else 'in no database'


def _awaits_confirmation(row: Row) -> bool:
    statuses = [move.status for move in row.open_moves[:1]]
    task = row.task_state or ''
    return (
        row.vm_state == 'resized'
        and statuses == ['finished']
        and not task.startswith(_CLAIMING_TASKS)
    )


def _guest_may_have_left(row: Row) -> bool:
    """A live migration can fail after the switch, unknown to Nova."""
    seen_here = row.power_state in (power_state.RUNNING, power_state.PAUSED)
    if seen_here and row.vm_state != 'error':
        return False
    return any(
        move.kind == 'live-migration'
        and move.destination not in (None, row.host)
        for move in itertools.takewhile(
            lambda m: m.has_failed, row.moves[::-1]
        )
    )


def _measure(amounts: Amounts) -> tuple[int, int]:
    held = amounts.values()
    return (
        sum(resources.get(name, 0) for resources in held for name in _CPUS),
        sum(resources.get('MEMORY_MB', 0) for resources in held),
    )


def _without(amounts: Amounts, some: Amounts) -> Amounts:
    return {p: held for p, held in amounts.items() if p not in some}
