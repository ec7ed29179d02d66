"""Decides what is wrong with a server's allocations. Reads nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
import itertools
from typing import NamedTuple

from nova.compute import power_state

from nova_saferaces.cloud.allocations import Amounts
from nova_saferaces.tools.audit import entitlement
from nova_saferaces.tools.audit import findings
from nova_saferaces.tools.audit import wording
from nova_saferaces.tools.audit.findings import Finding
from nova_saferaces.tools.audit.ledger import Holding
from nova_saferaces.tools.audit.records import UNSETTLED
from nova_saferaces.tools.audit.records import Record
from nova_saferaces.tools.audit.records import Row
from nova_saferaces.tools.audit.sizes import Size
from nova_saferaces.tools.audit.topology import Topology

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


class Case(NamedTuple):
    record: Record
    #: By consumer: the server, and those of its migrations that hold any.
    holdings: Mapping[str, Holding]
    #: What each of those that are wrong should hold instead, once judged.
    mended: Mapping[str, Amounts] = {}


def judge(
    case: Case,
    topology: Topology,
    size_of: Callable[[Record], Size | None],
    is_named: bool = False,
) -> Finding | None:
    """What is wrong with a case that has not changed for the grace period.

    `is_named` means that the operator vouches for what cannot be proved.
    """
    return _Judge(case, topology, size_of, is_named).verdict()


class _Judge:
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
        if self._record.is_busy:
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
            or row.vm_state in (*UNSETTLED, 'shelved_offloaded')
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
            topology.is_on_a_node(provider)
            or entitlement.OF_A_HOST.isdisjoint(resources)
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
        keep = entitlement.on_evacuated_hosts(row, self._topology, self._held)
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
        due = entitlement.Entitlement(
            row, node, self._topology, lambda: self._size_of(self._record)
        )
        own = due.on_own_host(self._held)
        stray = due.on_other_hosts(self._held)
        if due.has_its_flavor(own) and not stray and not self._by_moves:
            return None

        kind, problem = self._name_the_fault(due, own, bool(stray))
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
        right = due.corrected(self._held, self._by_moves)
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
        self, due: entitlement.Entitlement, own: Amounts, has_stray: bool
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
        if due.has_its_flavor_twice(own):
            return findings.DOUBLED, 'The server holds its flavor twice'
        return findings.WRONG_SIZE, 'The server does not hold its own flavor'

    def _with_moves_freed(self, right: Amounts) -> dict[str, Amounts]:
        return {self._uuid: right, **{move: {} for move in self._by_moves}}

    def _mend(
        self, kind: str, problem: str, right: Mapping[str, Amounts]
    ) -> Finding:
        now = {self._uuid: self._held, **self._by_moves}
        mended = {
            c: held for c, held in right.items() if held != now.get(c, {})
        }
        return Finding(
            kind,
            self._uuid,
            problem,
            self._evidence(),
            wording.remedy(self._uuid, self._topology, mended),
            repairable=True,
            basis=self._case._replace(mended=mended),
        )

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
        return wording.evidence(
            self._record, self._topology, self._held, self._by_moves
        )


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
