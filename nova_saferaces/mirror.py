"""Keeps placement's copy of aggregate membership equal to Nova's.

The two are written one after the other. A row in `saferaces_mirrors`,
made before the first write and removed after the second, lets the sweep
finish a change that a crash or an outage cut short.
"""

from __future__ import annotations

from typing import Any
import uuid

from nova import context as nova_context
from nova import exception
from nova import objects
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import placement
from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db.tables import MIRRORS

LOG = logging.getLogger(__name__)

#: One lease covers all aggregates, since the zone rule spans them.
LEASE = 'aggregates'

# A write that timed out may still be running in placement, so a sweep that
# finds all well this soon after the change looks again next time.
_DOUBT = 120


def owe(aggregate_uuid: str, host: str) -> str:
    """Note that this membership is about to change; returns the note's id."""
    note = uuid.uuid4().hex

    def insert(conn: sa.engine.Connection) -> None:
        conn.execute(MIRRORS.delete().where(MIRRORS.c.id == note))
        conn.execute(
            MIRRORS.insert().values(
                id=note,
                aggregate_uuid=aggregate_uuid,
                host=host,
                created_at=engine.Now(),
            )
        )

    engine.write(insert)
    return note


def forget(note: str) -> None:
    engine.change(MIRRORS.delete().where(MIRRORS.c.id == note))


def copy_membership(context: Any, aggregate_uuid: str, host: str) -> None:
    """Make placement agree with Nova on every node of `host`."""
    try:
        hosts = objects.Aggregate.get_by_uuid(context, aggregate_uuid).hosts
    except exception.AggregateNotFound:
        hosts = []
    is_member = host in hosts
    client = placement.Client()
    for node_name in _node_names(context, host):
        try:
            if is_member:
                client.aggregate_add_host(context, aggregate_uuid, node_name)
            else:
                client.aggregate_remove_host(
                    context, aggregate_uuid, node_name
                )
        except exception.ResourceProviderNotFound:
            LOG.warning('Node %s has no resource provider', node_name)


def finish_interrupted(context: Any) -> None:
    age = (engine.Now() - MIRRORS.c.created_at).label('age')
    for note in engine.rows(sa.select(MIRRORS, age)):
        with leases.hold(LEASE, wait=1) as lease:
            still_owed = sa.select(MIRRORS.c.id).where(MIRRORS.c.id == note.id)
            if not engine.rows(still_owed):
                continue
            try:
                copy_membership(context, note.aggregate_uuid, note.host)
            except exception.NovaException as error:
                LOG.warning('Cannot mirror host %s: %s', note.host, error)
                continue
            lease.check()
            if note.age > engine.milliseconds(_DOUBT):
                forget(note.id)


def _node_names(context: Any, host: str) -> list[str]:
    try:
        cells = [objects.HostMapping.get_by_host(context, host).cell_mapping]
    except exception.HostMappingNotFound:
        cells = objects.CellMappingList.get_all(context)
    for cell in cells:
        with nova_context.target_cell(context, cell) as cell_context:
            try:
                nodes = objects.ComputeNodeList.get_all_by_host(
                    cell_context, host
                )
            except exception.ComputeHostNotFound:
                continue
        return [node.hypervisor_hostname for node in nodes]
    return []
