"""Keeps placement's copy of aggregate membership equal to Nova's.

The two are written one after the other. A row in `saferaces_mirrors`,
made before the first write and removed after the second, lets the sweep
finish a change that a crash or an outage cut short.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
import uuid

from nova import exception
from nova import objects
from nova.context import RequestContext
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import placement
from nova_saferaces.db import cleanups
from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db.tables import MIRRORS

LOG = logging.getLogger(__name__)

#: One lease covers all aggregates, since the zone rule spans them.
LEASE = 'aggregates'

# A write that timed out may still be running in placement, so a sweep that
# finds all well this soon after the change looks again next time.
_RECHECK_FOR = 120

# A change's id starts with one of these, unless release 0.2 wrote it.
_JOINS, _LEAVES = '+', '-'

_INSERT = MIRRORS.insert().values(created_at=engine.Now())
_HAS_ID = MIRRORS.c.id == sa.bindparam('id')
_DELETE = MIRRORS.delete().where(_HAS_ID)


class Change(NamedTuple):
    id: str
    aggregate_uuid: str
    host: str


def record_change(
    aggregate_uuid: str, host: str, joins: bool = True
) -> Change:
    """Record a change of membership before it is made."""
    change_id = (_JOINS if joins else _LEAVES) + uuid.uuid4().hex[1:]
    change = Change(change_id, aggregate_uuid, host)

    def insert(conn: sa.engine.Connection) -> None:
        # The row exists if an earlier try committed but lost its reply.
        conn.execute(_DELETE, {'id': change.id})
        conn.execute(_INSERT, change._asdict())

    engine.write(insert)
    return change


def forget_change(change: Change) -> None:
    cleanups.run(
        f'forget aggregate change {change.id}',
        lambda: engine.change(_DELETE, id=change.id),
    )


def has_host(aggregate: objects.Aggregate, host: str) -> bool:
    # MySQL ignores case, and finds the nodes of host1 under HOST1.
    return host.lower() in {member.lower() for member in aggregate.hosts}


def finish_change(
    context: RequestContext,
    change: Change,
    node_names: Sequence[str] | None = None,
) -> None:
    """Finish a change that Nova made, or undo one that it did not make."""
    change_id, aggregate_uuid, host = change
    is_member = _is_member(context, aggregate_uuid, host)
    if change_id.startswith(_JOINS) and not is_member:
        return
    if node_names is None:
        node_names = _node_names(context, host)
    if change_id.startswith(_LEAVES) and is_member:
        # Nova takes only the first node out of placement before it commits.
        node_names = node_names[:1]
    copy_membership(context, aggregate_uuid, host, node_names)


def copy_membership(
    context: RequestContext,
    aggregate_uuid: str,
    host: str,
    node_names: Sequence[str] | None = None,
) -> None:
    """Make placement agree with Nova on every node of `host`."""
    if node_names is None:
        node_names = _node_names(context, host)
    is_member = _is_member(context, aggregate_uuid, host)
    client = placement.Client()
    write = (
        client.aggregate_add_host
        if is_member
        else client.aggregate_remove_host
    )
    for node_name in node_names:
        try:
            write(context, aggregate_uuid, node_name)
        except exception.ResourceProviderNotFound:
            LOG.warning('Node %s has no resource provider', node_name)


def finish_interrupted(context: RequestContext) -> None:
    age = (engine.Now() - MIRRORS.c.created_at).label('age')
    for row in engine.rows(sa.select(MIRRORS, age)):
        change = Change(row.id, row.aggregate_uuid, row.host)
        try:
            _finish(context, change, row.age)
        except (exception.NovaException, errors.CellDown) as error:
            LOG.warning(
                'Cannot sync the aggregates of host %s: %r', change.host, error
            )


def _finish(context: RequestContext, change: Change, age: int) -> None:
    # Before the lease, so that a cell that is down holds up nobody else.
    node_names = _node_names(context, change.host)
    with leases.hold(LEASE, wait=1) as lease:
        if engine.rows(sa.select(MIRRORS.c.id).where(_HAS_ID), id=change.id):
            finish_change(context, change, node_names)
            lease.check()
            if age > engine.milliseconds(_RECHECK_FOR):
                forget_change(change)


def _is_member(
    context: RequestContext, aggregate_uuid: str, host: str
) -> bool:
    try:
        return has_host(
            objects.Aggregate.get_by_uuid(context, aggregate_uuid), host
        )
    except exception.AggregateNotFound:
        return False


def _node_names(context: RequestContext, host: str) -> list[str]:
    try:
        mapped = [objects.HostMapping.get_by_host(context, host).cell_mapping]
    except exception.HostMappingNotFound:
        mapped = objects.CellMappingList.get_all(context)
    wanted = {cell.uuid for cell in mapped if not cell.is_cell0()}
    is_its_node = cells.NODES.c.host == host
    answers = cells.find_nodes(context, is_its_node, wanted)
    names = [
        node.name
        for nodes in answers.values()
        for node in nodes
        # MySQL also ignores accents and trailing spaces.
        if node.host.lower() == host.lower()
    ]
    if not names and wanted - answers.keys():
        raise errors.CellDown(', '.join(sorted(wanted - answers.keys())))
    return names
