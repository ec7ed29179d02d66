"""Decides what is wrong with a server's allocations. Reads nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
import dataclasses
from typing import NamedTuple, Tuple, Union

from nova_saferaces.claims import rules
from nova_saferaces.cloud.allocations import Allocations
from nova_saferaces.cloud.allocations import Amounts
from nova_saferaces.cloud.providers import Topology
from nova_saferaces.cloud.records import UNSETTLED
from nova_saferaces.cloud.records import Record
from nova_saferaces.cloud.servers import Server
from nova_saferaces.cloud.sizes import Size
from nova_saferaces.tools.audit.findings import REPAIR
from nova_saferaces.tools.audit.findings import Finding
from nova_saferaces.tools.audit.findings import Kind

# The task states in which Nova claims, moves or frees an allocation. Others,
# such as a snapshot's, can rightly last for hours.
_CLAIMING_TASKS = (
    'deleting',
    'migrating',
    'rebuild',
    'resize',
    'shelving',
    'soft-deleting',
    'unshelving',
)

_THEN = f'then run "{REPAIR}"'

#: Advice for the operator, or else what repair is to have the server hold.
#: Its migrations then hold nothing.
_Remedy = Union[str, Amounts]
#: The kind, the problem and the remedy.
_Fault = Tuple[Kind, str, _Remedy]


class Case(NamedTuple):
    record: Record
    #: The server, and those of its migrations that hold anything.
    consumers: Mapping[str, Allocations]
    #: What each of those that are wrong should hold instead, once judged.
    mended: Mapping[str, Amounts] = {}


@dataclasses.dataclass
class Judge:
    """Judges a case that has not changed for the grace period."""

    case: Case
    topology: Topology
    size_of: Callable[[Record], Size | None]
    #: Whether the operator vouches for what cannot be proved.
    is_named: bool = False

    def __post_init__(self) -> None:
        self._record = self.case.record
        self._uuid = self._record.uuid
        #: What each of its migrations holds, which is the source of its move.
        self._sources = {
            consumer: each.amounts
            for consumer, each in self.case.consumers.items()
            if each.amounts
        }
        self._held = self._sources.pop(self._uuid, {})

    def verdict(self) -> Finding | None:
        server = self._record.live
        if self._record.is_busy:
            fault = self._of_busy(server)
        else:
            fault = self._of_idle(server) if server else self._of_gone()
        if not fault:
            return None
        kind, problem, remedy = fault
        uuid, evidence = self._uuid, self._evidence()
        if isinstance(remedy, str):
            case = self.case._replace(mended={})
            return Finding(kind, uuid, problem, evidence, remedy, basis=case)
        mended = {uuid: remedy} if remedy != self._held else {}
        mended.update({migration: {} for migration in self._sources})
        plan, case = self._in_words(mended), self.case._replace(mended=mended)
        return Finding(kind, uuid, problem, evidence, plan, True, case)

    def _of_busy(self, server: Server | None) -> _Fault | None:
        wait = 'Wait, or reset the state of the server'
        if (
            not server
            or self._record.has_build_request
            or (server.vm_state == 'building' and not server.host)
        ):
            problem = 'The build has neither reached a host nor failed'
            return 'stuck-in-scheduling', problem, wait
        if _awaits_confirmation(server):
            if self._held and server.open_migrations[0].uuid in self._sources:
                return None
            problem = 'An unconfirmed resize does not hold both of its hosts'
            advice = f'Confirm or revert the resize, {_THEN}'
            return 'missing-allocation', problem, advice
        if self._record.has_twin:
            problem = 'The server has a live record outside its own cell'
            advice = 'Remove the record that the cross-cell resize left behind'
            return 'stuck-operation', problem, advice
        if (
            server.open_migrations
            or server.vm_state in (*UNSETTLED, 'shelved_offloaded')
            or (server.task_state or '').startswith(_CLAIMING_TASKS)
        ):
            problem = (
                'A build, rebuild, move, shelve or delete stopped half way'
            )
            return 'stuck-operation', problem, wait
        advice = (
            f'Wait for {server.task_state} to end, or reset the state of the '
            f'server; {_THEN}'
        )
        fault = self._of_idle(server)
        return fault and (*fault[:2], advice)

    def _of_gone(self) -> _Fault | None:
        record, topology = self._record, self.topology
        amounts = (self._held, *self._sources.values())
        held = [item for each in amounts for item in each.items()]
        if not held:
            return None
        is_proved = all(rules.is_of_this_nova(topology, *e) for e in held)
        if record.has_mapping and not (record.cell or record.server):
            kind: Kind = 'unbuilt-allocation'
            problem = 'A build that was deleted on its way holds an allocation'
        elif record.server or record.is_archived or record.delete_was_asked:
            kind = 'orphaned-allocation'
            problem = 'A deleted server or its migration holds an allocation'
        elif any(topology.is_on_a_node(provider) for provider, _ in held):
            kind, is_proved = 'unknown-consumer', False
            problem = 'A consumer that no cell knows holds part of a node'
        else:
            return None  # Another service's consumer, on its own providers.
        advice = (
            f'If neither another service nor a guest on that host owns it: '
            f'"{REPAIR} --kind {kind} --consumer {self._uuid}"'
        )
        return kind, problem, {} if is_proved or self.is_named else advice

    def _of_hostless(self, server: Server) -> _Fault | None:
        keep = rules.on_evacuated_hosts(server, self.topology, self._held)
        if keep == self._held and not self._sources:
            return None
        if server.vm_state == 'shelved_offloaded':
            problem = 'An offloaded server holds an allocation'
            return 'orphaned-allocation', problem, keep
        problem = 'A server without a host holds an allocation'
        advice = (
            'If its guest runs on that host, restore the host in its record; '
            f'otherwise run '
            f'"openstack server set --state error {self._uuid}", {_THEN}'
        )
        remedy: _Remedy = keep if server.vm_state == 'error' else advice
        return 'unbuilt-allocation', problem, remedy

    def _of_idle(self, server: Server) -> _Fault | None:
        if not server.host or server.vm_state == 'shelved_offloaded':
            return self._of_hostless(server)
        topology = self.topology
        node = server.node_uuid or topology.bare_metal.get(
            server.nodename or ''
        )
        if node is None or node not in topology.providers:
            return (
                'wrong-host' if self._held else 'missing-allocation',
                "The server's node is not registered in Nova and placement",
                f'Start nova-compute on {server.host}, {_THEN}',
            )
        due = rules.Entitlement(
            server, node, topology, lambda: self.size_of(self._record)
        )
        own = due.on_own_host(self._held)
        stray = due.on_other_hosts(self._held)
        if due.has_its_flavor(own) and not stray and not self._sources:
            return None

        kind, problem = self._name_the_fault(due, own, stray)
        if stray and rules.guest_may_have_left(server) and not self.is_named:
            remedy: _Remedy = (
                f'A live migration failed, so the guest may be on either '
                f'host. If it is on {server.host}: '
                f'"{REPAIR} --kind {kind} --give-up {self._uuid}"'
            )
        elif not own and server.nodename in topology.bare_metal:
            remedy = (
                'Nova reserves a bare metal node that is in use. Set '
                '[workarounds] skip_reserve_in_use_ironic_nodes on its host, '
                f'then run "nova-manage placement heal_allocations --force '
                f'--instance {self._uuid}"'
            )
        elif (right := due.corrected(self._held, self._sources)) is not None:
            remedy = right
        else:
            remedy = (
                'Its devices or its flavor cannot be worked out; shelve and '
                'unshelve it, or set its allocations in placement by hand'
            )
        return kind, problem, remedy

    def _name_the_fault(
        self, due: rules.Entitlement, own: Amounts, stray: Amounts
    ) -> tuple[Kind, str]:
        if self._sources:
            problem = 'A migration that is over still holds an allocation'
            return 'migration-allocation', problem
        if not own and stray:
            problem = 'The server holds another host instead of its own'
            return 'wrong-host', problem
        if not own:
            return 'missing-allocation', 'The server holds nothing on its host'
        if stray:
            return 'doubled-allocation', 'The server also holds another host'
        if due.has_its_flavor_twice(own):
            return 'doubled-allocation', 'The server holds its flavor twice'
        return 'wrong-size', 'The server does not hold its own flavor'

    def _evidence(self) -> str:
        record = self._record
        facts = [_state_of(record)]
        if record.changed_at:
            facts.append(f'last changed {record.changed_at:%F %T} UTC')
        facts.append(f'holds {self._describe(self._held)}')
        if server := record.server:
            facts += [
                f'{move.kind} {move.uuid} is {move.status} and holds '
                f'{self._describe(self._sources.get(move.uuid, {}))}'
                for move in server.migrations
                if move.uuid in self._sources or move in server.open_migrations
            ]
        return '; '.join(facts)

    def _in_words(self, mended: Mapping[str, Amounts]) -> str:
        steps = [f'free migration {uuid}' for uuid in self._sources]
        if right := mended.get(self._uuid):
            steps.insert(0, f'have it hold {self._describe(right)}')
        elif self._uuid in mended:
            steps.insert(0, 'free what it holds')
        text = ', and '.join(steps)
        return text[:1].upper() + text[1:]

    def _describe(self, amounts: Amounts) -> str:
        """For example `MEMORY_MB=512 VCPU=1 on host1`."""
        providers = self.topology.providers
        parts = [
            f'{spell(amounts[uuid])} on {providers[uuid].name}'
            for uuid in sorted(amounts, key=providers.__getitem__)
        ]
        return ' and '.join(parts) or 'nothing'


def spell(resources: Mapping[str, int]) -> str:
    return ' '.join(f'{name}={n}' for name, n in sorted(resources.items()))


def _state_of(record: Record) -> str:
    server = record.server
    if server and server.deleted:
        return 'deleted'
    if server:
        state = '/'.join(filter(None, (server.vm_state, server.task_state)))
        host = server.host or 'no host'
        place = 'in cell0' if server.is_buried else f'on {host}'
        size = spell({'VCPU': server.vcpus, 'MEMORY_MB': server.memory_mb})
        return f'{state} {place}, with a flavor of {size}'
    if record.has_build_request:
        return 'a build request, in no cell'
    if record.is_archived:
        return 'deleted and archived'
    return 'mapped, but in no cell' if record.has_mapping else 'in no database'


def _awaits_confirmation(server: Server) -> bool:
    statuses = [move.status for move in server.open_migrations[:1]]
    task = server.task_state or ''
    return (
        server.vm_state == 'resized'
        and statuses == ['finished']
        and not task.startswith(_CLAIMING_TASKS)
    )
