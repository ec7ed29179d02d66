"""Ends an operation that the operator says nobody is working on.

No database can prove that: its next step may be waiting in a queue, or be a
disk copy that takes hours. So this is done only to servers that are named.
"""

from __future__ import annotations

from nova import exception
from nova import objects
from nova import servicegroup
from nova.compute import utils as compute_utils
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.cloud.cells import CELL0
from nova_saferaces.cloud.servers import MAPPINGS
from nova_saferaces.cloud.servers import MIGRATIONS
from nova_saferaces.db import engine
from nova_saferaces.tools.audit import records
from nova_saferaces.tools.audit import repair_journal
from nova_saferaces.tools.audit import rows
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.findings import Finding

# While a move is in one of these states, no host has touched the guest.
_EARLY_TASKS = ('migrating', 'rebuilding', 'resize_prep', 'unshelving')
_EARLY_STATUSES = ('accepted', 'queued', 'preparing')
_WHY = 'An operator gave up on this build, which was stuck in scheduling.'


def give_up(
    cloud: Cloud, finding: Finding, log: repair_journal.Writer
) -> None:
    record = finding.basis.record
    if record.has_twin:
        raise errors.WriteRefused(finding.remedy)
    if record.live and record.live.vm_state == 'building':
        held = finding.basis.consumers[record.uuid].amounts
        _refuse_if_a_host_is_away(cloud, str(record.live.cell_uuid), held)
    situation = record.situation

    def write(database: str, changes: list[rows.Values]) -> None:
        about = {'situation': situation, 'database': database, 'rows': changes}
        if changes:
            with log.before(finding, 'rows', **about):
                rows.write(cloud, database, changes)

    if record.server:
        cell = record.server.cell_uuid
        if record.live:
            write(cell, _endings(record.uuid, record.live))
        write(rows.API, _handing_to(cloud, cell, record))
        return
    if not record.has_mapping or record.cell:
        raise errors.WriteRefused(
            'Only a stale build request is left; delete the server'
        )
    changes = _handing_to(cloud, CELL0, record)
    with log.before(finding, 'burial'):
        _copy_to_cell0(cloud, record.uuid)
    situation = cloud.records.read_one(record.uuid).situation
    try:
        write(rows.API, changes)
    except errors.ConcurrentChange:
        remove_copy(cloud, record.uuid)
        raise


def remove_copy(cloud: Cloud, uuid: str) -> None:
    """Erase the record in cell0 of a server that is not mapped there."""
    context = cloud.cells.context_of(CELL0)
    objects.Instance.get_by_uuid(context, uuid).destroy(hard_delete=True)


def _refuse_if_a_host_is_away(
    cloud: Cloud, cell: str, held: allocations.Amounts
) -> None:
    """A host builds what waits in its queue, even for a server in ERROR."""
    context = cloud.cells.context_of(cell)
    for provider in held:
        node = cloud.topology.nodes.get(provider)
        if not node or node.is_deleted:
            continue
        try:
            service = objects.Service.get_by_compute_host(context, node.host)
        except exception.NotFound:
            continue
        if not servicegroup.API().service_is_up(service):
            raise errors.WriteRefused(
                f'{node.host} is down, and may build it when it comes back; '
                f'start that host, or delete the server'
            )


def _endings(uuid: str, server: servers.Server) -> list[rows.Values]:
    moves = server.open_migrations
    before = {'vm_state': server.vm_state, 'task_state': server.task_state}
    after = {
        'vm_state': server.vm_state if _is_intact(server) else 'error',
        'task_state': None,
    }
    key = {'uuid': uuid, 'deleted': 0, 'host': server.host}
    changes = [rows.change(servers.INSTANCES, key, before, after)]
    for move in moves:
        # An evacuation that is `done` has its source destroy the old copy.
        arrived = move.kind == 'evacuation' and move.source != server.host
        before = {'status': move.status}
        after = {'status': 'done' if arrived else 'error'}
        changes.append(rows.change(MIGRATIONS, {'id': move.id}, before, after))
    return changes


def _is_intact(server: servers.Server) -> bool:
    """Whether its vm_state is still the truth."""
    if server.vm_state in records.UNSETTLED:
        return False
    if (
        server.task_state is None
        or server.vm_state == 'shelved'
        or not server.host
    ):
        return True
    if server.task_state == 'rebuilding' and not server.open_migrations:
        return False  # A rebuild in place begins by destroying the guest.
    return server.task_state in _EARLY_TASKS and all(
        move.status in _EARLY_STATUSES or server.task_state == 'resize_prep'
        for move in server.open_migrations
    )


def _handing_to(
    cloud: Cloud, cell: str, record: records.Record
) -> list[rows.Values]:
    """Map it to `cell`, and delete its build request so none builds it."""
    key = {'instance_uuid': record.uuid}
    requests = servers.BUILD_REQUESTS
    query = sa.select(requests).where(requests.c.instance_uuid == record.uuid)
    changes = [
        rows.change(requests, key, rows.as_values(each), None)
        for each in engine.rows(query)
    ]
    if record.has_build_request and not changes:
        raise errors.ConcurrentChange()
    if record.has_mapping and not record.cell:
        mapped = {'cell_id': cloud.cells.mappings[cell].id}
        changes.append(rows.change(MAPPINGS, key, {'cell_id': None}, mapped))
    return changes


def _copy_to_cell0(cloud: Cloud, uuid: str) -> None:
    try:
        request = objects.BuildRequest.get_by_instance_uuid(
            cloud.context, uuid
        )
    except exception.BuildRequestNotFound:
        raise errors.ConcurrentChange() from None
    context = cloud.cells.context_of(CELL0)
    instance = request.get_new_instance(context)
    instance.vm_state, instance.task_state = 'error', None
    instance.create()
    # Deleting the server detaches its volumes by these.
    for mapping in request.block_device_mappings or ():
        values = {
            name: getattr(mapping, name)
            for name in mapping.fields
            if name in mapping and name not in ('id', 'instance')
        }
        values['instance_uuid'] = uuid
        objects.BlockDeviceMapping(context, **values).create()
    if request.tags:
        objects.TagList.create(context, uuid, [t.tag for t in request.tags])
    compute_utils.add_instance_fault_from_exc(
        context, instance, exception.NoValidHost(reason=_WHY)
    )
