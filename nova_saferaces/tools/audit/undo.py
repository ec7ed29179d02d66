"""Puts back what a repair changed, where nothing has changed it since."""

from __future__ import annotations

import functools

from nova_saferaces import errors
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import providers
from nova_saferaces.cloud import rows
from nova_saferaces.cloud.records import Record
from nova_saferaces.coordination import aggregate_sync
from nova_saferaces.recovery import burial
from nova_saferaces.tools.audit import aggregates
from nova_saferaces.tools.audit import repair
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.repair_journal import Entry


def run(
    cloud: Cloud, entries: list[Entry], apply: bool
) -> list[repair.Outcome]:
    return repair.run_steps(
        (e['kind'], e['subject'], functools.partial(_undo, cloud, e, apply))
        for e in cloud.pace.walk('Undoing', entries[::-1])
    )


def _undo(cloud: Cloud, entry: Entry, apply: bool) -> repair.Result:
    undo, detail = _STEPS[entry['change']]
    if not apply:
        return repair.PLANNED, f'{detail}, unless it has changed since'
    is_membership = entry['change'] == 'membership'
    lease = requests.lease_name(entry['subject'])
    with cloud.lease(aggregate_sync.LEASE if is_membership else lease):
        if undo(cloud, entry):
            return repair.DONE, detail
    return repair.NOT_NEEDED, 'It is as it was before the repair'


def _allocations(cloud: Cloud, entry: Entry) -> bool:
    consumers = entry['consumers']
    now = {c: allocations.read(cloud.context, c) for c in consumers}

    def is_as(side: str) -> bool:
        return all(now[c].amounts == consumers[c][side] for c in consumers)

    def check() -> None:
        server = _unmoved(cloud, entry).live
        if server and (server.task_state or server.open_migrations):
            raise errors.ConcurrentChange()

    if is_as('before'):
        return False
    if not is_as('after'):
        raise errors.ConcurrentChange()
    check()
    changes = [
        allocations.Change(consumer, now[consumer], states['before'])
        for consumer, states in consumers.items()
    ]
    project, user = entry['owner']
    allocations.write(cloud.context, changes, (project, user), check)
    for consumer, states in consumers.items():
        # Placement forgets the type of a consumer that held nothing.
        if states['type'] and not states['after']:
            allocations.set_type(cloud.context, consumer, states['type'])
    return True


def _membership(cloud: Cloud, entry: Entry) -> bool:
    aggregate, was_in = entry['aggregate'], entry['before']
    state = providers.aggregates_of(cloud.context, entry['provider'])
    if state and (aggregate in state[0]) == was_in:
        return False
    if not state or aggregates.is_member(aggregate, entry['host']) == was_in:
        raise errors.ConcurrentChange()
    now, generation = state
    providers.set_aggregates(
        cloud.context, entry['provider'], now ^ {aggregate}, generation
    )
    return True


def _rows(cloud: Cloud, entry: Entry) -> bool:
    if entry['database'] not in (rows.API, *cloud.cells.mappings):
        raise errors.ConcurrentChange()
    changes = [
        {**each, 'before': each['after'], 'after': each['before']}
        for each in reversed(entry['rows'])
    ]
    if rows.are_made(cloud.cells, entry['database'], changes):
        return False
    server = _unmoved(cloud, entry).live
    reopened = [
        c['key'].get('id') for c in changes if c['table'] == 'migrations'
    ]
    if server and any(
        m.kind == 'evacuation' and m.id in reopened for m in server.migrations
    ):
        raise errors.WriteRefused(
            'An evacuation is never reopened: its source would destroy the '
            'guest at its next start'
        )
    rows.write(cloud.cells, entry['database'], changes)
    return True


def _burial(cloud: Cloud, entry: Entry) -> bool:
    record = _read(cloud, entry)
    if not record.live or not record.live.is_buried:
        return False
    if record.cell or not record.has_build_request:
        raise errors.ConcurrentChange()
    burial.remove_unmapped_copy(cloud.cells, record.uuid)
    return True


def _unmoved(cloud: Cloud, entry: Entry) -> Record:
    record = _read(cloud, entry)
    if record.situation != entry['situation']:
        raise errors.ConcurrentChange()
    return record


def _read(cloud: Cloud, entry: Entry) -> Record:
    record = cloud.records.read_one(entry['subject'])
    if not record.is_complete:
        raise errors.Failure('a cell that might own it did not answer')
    return record


_STEPS = {
    'allocations': (_allocations, 'Restore its allocations'),
    'membership': (_membership, "Restore the provider's aggregate"),
    'rows': (_rows, "Restore its state in Nova's database"),
    'burial': (_burial, 'Remove the copy of its build request from cell0'),
}
