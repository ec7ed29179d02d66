"""Decides what is wrong with a server's allocations. Reads nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
import dataclasses
from typing import NamedTuple

from nova_saferaces.claims import rules
from nova_saferaces.cloud.allocations import Allocations
from nova_saferaces.cloud.allocations import Amounts
from nova_saferaces.cloud.providers import Topology
from nova_saferaces.cloud.servers import Server
from nova_saferaces.cloud.sizes import Size
from nova_saferaces.tools.audit import findings
from nova_saferaces.tools.audit import wording
from nova_saferaces.tools.audit.findings import Finding
from nova_saferaces.tools.audit.records import UNSETTLED
from nova_saferaces.tools.audit.records import Record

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
    #: The server, and those of its migrations that hold anything.
    consumers: Mapping[str, Allocations]
    #: What each of those that are wrong should hold instead, once judged.
    mended: Mapping[str, Amounts] = {}


class Judge:
    """Judges a case that has not changed for the grace period."""

    def __init__(
        self,
        case: Case,
        topology: Topology,
        size_of: Callable[[Record], Size | None],
        is_named: bool = False,
    ) -> None:
        """`is_named`: the operator vouches for what cannot be proved."""
        self._case = case
        self._record = case.record
        self._uuid = case.record.uuid
        self._topology = topology
        self._size_of = size_of
        self._is_named = is_named
        #: What each of its migrations holds, which is the source of its move.
        self._sources = {
            consumer: each.amounts
            for consumer, each in case.consumers.items()
            if each.amounts
        }
        self._held = self._sources.pop(self._uuid, {})

    def verdict(self) -> Finding | None:
        server = self._record.live
        if self._record.is_busy:
            return self._of_busy(server)
        if not server:
            return self._of_gone() if self._held or self._sources else None
        return self._of_idle(server)

    def _of_idle(self, server: Server) -> Finding | None:
        if not server.host or server.vm_state == 'shelved_offloaded':
            return self._of_hostless(server)
        return self._of_placed(server)

    def _of_busy(self, server: Server | None) -> Finding | None:
        remedy = (
            f'Once sure that no service is still at work on it: '
            f'repair --give-up {self._uuid}'
        )
        if (
            not server
            or self._record.has_build_request
            or (server.vm_state == 'building' and not server.host)
        ):
            return self._report(
                findings.STUCK_SCHEDULING,
                'The build has neither reached a host nor failed',
                remedy,
            )
        if _awaits_confirmation(server):
            return self._of_unconfirmed(server)
        if self._record.has_twin:
            return self._report(
                findings.STUCK_OPERATION,
                'The server has a live record outside its own cell',
                'Remove the record that the cross-cell resize left behind',
            )
        if (
            server.open_migrations
            or server.vm_state in (*UNSETTLED, 'shelved_offloaded')
            or (server.task_state or '').startswith(_CLAIMING_TASKS)
        ):
            return self._report(
                findings.STUCK_OPERATION,
                'A build, rebuild, move, shelve or delete stopped half way',
                remedy,
            )
        found = self._of_idle(server)
        return found and self._report(
            found.kind,
            found.problem,
            f'Wait for {server.task_state} to end, or reset the state of the '
            f'server; then run repair',
        )

    def _of_unconfirmed(self, server: Server) -> Finding | None:
        if self._held and server.open_migrations[0].uuid in self._sources:
            return None
        return self._report(
            findings.MISSING,
            'An unconfirmed resize does not hold both of its hosts',
            'Confirm or revert the resize, then run repair',
        )

    def _of_gone(self) -> Finding | None:
        record, topology = self._record, self._topology
        amounts = (self._held, *self._sources.values())
        held = [item for each in amounts for item in each.items()]
        is_proved = all(rules.is_of_this_nova(topology, *e) for e in held)
        if record.has_mapping and not (record.cell or record.server):
            kind = findings.UNBUILT
            problem = 'A build that was deleted on its way holds an allocation'
        elif record.server or record.is_archived or record.delete_was_asked:
            kind = findings.ORPHANED
            problem = 'A deleted server or its migration holds an allocation'
        elif any(topology.is_on_a_node(provider) for provider, _ in held):
            kind, is_proved = findings.UNKNOWN, False
            problem = 'A consumer that no cell knows holds part of a node'
        else:
            return None  # Another service's consumer, on its own providers.
        if is_proved or self._is_named:
            return self._mend(kind, problem, {})
        return self._report(
            kind,
            problem,
            f'If neither another service nor a guest on that host owns it: '
            f'repair --consumer {self._uuid}',
        )

    def _of_hostless(self, server: Server) -> Finding | None:
        keep = rules.on_evacuated_hosts(server, self._topology, self._held)
        if keep == self._held and not self._sources:
            return None
        if server.vm_state == 'shelved_offloaded':
            kind, what = findings.ORPHANED, 'An offloaded server'
        else:
            kind, what = findings.UNBUILT, 'A server without a host'
        problem = f'{what} holds an allocation'
        if server.vm_state not in ('error', 'shelved_offloaded'):
            return self._report(
                kind,
                problem,
                'If its guest runs on that host, restore the host in its '
                'record; otherwise reset it to ERROR and run repair',
            )
        return self._mend(kind, problem, keep)

    def _of_placed(self, server: Server) -> Finding | None:
        node = server.node_uuid or self._topology.bare_metal.get(
            server.nodename or ''
        )
        if node is None or node not in self._topology.providers:
            return self._report(
                findings.WRONG_HOST if self._held else findings.MISSING,
                "The server's node is not registered in Nova and placement",
                f'Start nova-compute on {server.host}, then run repair',
            )
        due = rules.Entitlement(
            server, node, self._topology, lambda: self._size_of(self._record)
        )
        own = due.on_own_host(self._held)
        stray = due.on_other_hosts(self._held)
        if due.has_its_flavor(own) and not stray and not self._sources:
            return None

        kind, problem = self._name_the_fault(due, own, bool(stray))
        if stray and rules.guest_may_have_left(server) and not self._is_named:
            return self._report(
                kind,
                problem,
                f'A live migration failed, so the guest may be on either '
                f'host. If it is on {server.host}: '
                f'repair --give-up {self._uuid}',
            )
        if not own and server.nodename in self._topology.bare_metal:
            return self._report(
                kind,
                problem,
                'Nova reserves a bare metal node that is in use. Set '
                '[workarounds] skip_reserve_in_use_ironic_nodes on its host, '
                'then use "nova-manage placement heal_allocations --force"',
            )
        right = due.corrected(self._held, self._sources)
        if right is None:
            return self._report(
                kind,
                problem,
                'Its devices or its flavor cannot be worked out; shelve and '
                'unshelve it, or use "openstack resource provider allocation '
                'set"',
            )
        return self._mend(kind, problem, right)

    def _name_the_fault(
        self, due: rules.Entitlement, own: Amounts, has_stray: bool
    ) -> tuple[str, str]:
        if self._sources:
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

    def _mend(self, kind: str, problem: str, right: Amounts) -> Finding:
        """The server is to hold `right`, and its migrations nothing."""
        mended = {self._uuid: right} if right != self._held else {}
        mended.update({migration: {} for migration in self._sources})
        remedy = wording.remedy(self._uuid, self._topology, mended)
        return dataclasses.replace(
            self._report(kind, problem, remedy),
            repairable=True,
            basis=self._case._replace(mended=mended),
        )

    def _report(self, kind: str, problem: str, remedy: str) -> Finding:
        evidence = wording.evidence(
            self._record, self._topology, self._held, self._sources
        )
        case = self._case._replace(mended={})
        return Finding(kind, self._uuid, problem, evidence, remedy, basis=case)


def _awaits_confirmation(server: Server) -> bool:
    statuses = [move.status for move in server.open_migrations[:1]]
    task = server.task_state or ''
    return (
        server.vm_state == 'resized'
        and statuses == ['finished']
        and not task.startswith(_CLAIMING_TASKS)
    )
