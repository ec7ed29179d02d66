"""Puts the evidence about a server, and its mending, into words."""

from __future__ import annotations

from collections.abc import Mapping

from nova_saferaces.cloud.allocations import Amounts
from nova_saferaces.cloud.providers import Topology
from nova_saferaces.tools.audit.records import Record


def evidence(
    record: Record,
    topology: Topology,
    held: Amounts,
    by_migrations: Mapping[str, Amounts],
) -> str:
    facts = [_state_of(record)]
    if record.changed_at:
        facts.append(f'last changed {record.changed_at:%F %T} UTC')
    facts.append(f'holds {_describe(topology, held)}')
    if server := record.server:
        facts += [
            f'{move.kind} {move.uuid} is {move.status} and holds '
            f'{_describe(topology, by_migrations.get(move.uuid, {}))}'
            for move in server.migrations
            if move.uuid in by_migrations or move in server.open_migrations
        ]
    return '; '.join(facts)


def remedy(
    server_uuid: str, topology: Topology, mended: Mapping[str, Amounts]
) -> str:
    def step(consumer: str, held: Amounts) -> str:
        if consumer != server_uuid:
            return f'free migration {consumer}'
        if held:
            return f'have it hold {_describe(topology, held)}'
        return 'free what it holds'

    text = ', and '.join(step(*change) for change in mended.items())
    return text[:1].upper() + text[1:]


def _state_of(record: Record) -> str:
    server = record.server
    if server and server.deleted:
        return 'deleted'
    if server:
        state = '/'.join(filter(None, (server.vm_state, server.task_state)))
        place = (
            'in cell0'
            if server.is_buried
            else f'on {server.host or "no host"}'
        )
        size = spell({'VCPU': server.vcpus, 'MEMORY_MB': server.memory_mb})
        return f'{state} {place}, with a flavor of {size}'
    if record.has_build_request:
        return 'a build request, in no cell'
    if record.is_archived:
        return 'deleted and archived'
    return 'mapped, but in no cell' if record.has_mapping else 'in no database'


def _describe(topology: Topology, amounts: Amounts) -> str:
    """For example `MEMORY_MB=512 VCPU=1 on host1`."""
    parts = [
        f'{spell(amounts[uuid])} on {topology.providers[uuid].name}'
        for uuid in sorted(amounts, key=topology.providers.__getitem__)
    ]
    return ' and '.join(parts) or 'nothing'


def spell(resources: Mapping[str, int]) -> str:
    return ' '.join(f'{name}={n}' for name, n in sorted(resources.items()))
