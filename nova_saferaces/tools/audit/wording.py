"""Puts the evidence about a server, and its mending, into words."""

from __future__ import annotations

from collections.abc import Mapping

from nova_saferaces.cloud.allocations import Amounts
from nova_saferaces.tools.audit.records import Record
from nova_saferaces.tools.audit.topology import Topology
from nova_saferaces.tools.audit.topology import spell


def evidence(
    record: Record,
    topology: Topology,
    held: Amounts,
    by_moves: Mapping[str, Amounts],
) -> str:
    facts = [_state_of(record)]
    if record.changed_at:
        facts.append(f'last changed {record.changed_at:%F %T} UTC')
    facts.append(f'holds {topology.describe(held)}')
    if row := record.row:
        facts += [
            f'{move.kind} {move.uuid} is {move.status} and holds '
            f'{topology.describe(by_moves.get(move.uuid, {}))}'
            for move in row.moves
            if move.uuid in by_moves or move in row.open_moves
        ]
    return '; '.join(facts)


def remedy(
    server: str, topology: Topology, mended: Mapping[str, Amounts]
) -> str:
    def step(consumer: str, held: Amounts) -> str:
        if consumer != server:
            return f'free migration {consumer}'
        if held:
            return f'have it hold {topology.describe(held)}'
        return 'free what it holds'

    text = ', and '.join(step(*change) for change in mended.items())
    return text[:1].upper() + text[1:]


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
