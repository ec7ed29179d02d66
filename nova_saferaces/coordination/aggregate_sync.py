"""Keeps placement's copy of aggregate membership equal to Nova's.

The two are written one after the other. A row in `saferaces_mirrors`,
made before the first write and removed after the second, lets the sweep
finish a change that a crash or an outage cut short.
"""

from __future__ import annotations

from collections.abc import Sequence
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


def record_change(aggregate_uuid: str, host: str, joins: bool = True) -> str:
    """Record a change of membership before it is made, and return its id."""
    change_id = (_JOINS if joins else _LEAVES) + uuid.uuid4().hex[1:]

    def insert(conn: sa.engine.Connection) -> None:
        conn.execute(MIRRORS.delete().where(MIRRORS.c.id == change_id))
        conn.execute(
            MIRRORS.insert().values(
                id=change_id,
                aggregate_uuid=aggregate_uuid,
                host=host,
                created_at=engine.Now(),
            )
        )

    engine.write(insert)
    return change_id


def forget_change(change_id: str) -> None:
    cleanups.run(
        f'forget aggregate change {change_id}',
        lambda: engine.change(
            MIRRORS.delete().where(MIRRORS.c.id == change_id)
        ),
    )


def has_host(aggregate: objects.Aggregate, host: str) -> bool:
    # MySQL ignores case, and finds the nodes of host1 under HOST1.
    return host.lower() in {member.lower() for member in aggregate.hosts}


def finish_change(
    context: RequestContext,
    change_id: str,
    aggregate_uuid: str,
    host: str,
    node_names: Sequence[str] | None = None,
) -> None:
    """Finish a change that Nova made, or undo one that it did not make."""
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
    for node_name in node_names:
        try:
            if is_member:
                client.aggregate_add_host(context, aggregate_uuid, node_name)
            else:
                client.aggregate_remove_host(
                    context, aggregate_uuid, node_name
                )
        except exception.ResourceProviderNotFound:
            LOG.warning('Node %s has no resource provider', node_name)


def finish_interrupted(context: RequestContext) -> None:
    age = (engine.Now() - MIRRORS.c.created_at).label('age')
    for change in engine.rows(sa.select(MIRRORS, age)):
        try:
            _finish(context, change)
        except (exception.NovaException, errors.CellDown) as error:
            LOG.warning(
                'Cannot sync the aggregates of host %s: %r', change.host, error
            )


def _finish(context: RequestContext, change: sa.Row) -> None:
    # Before the lease, so that a cell that is down holds up nobody else.
    node_names = _node_names(context, change.host)
    with leases.hold(LEASE, wait=1) as lease:
        still_pending = sa.select(MIRRORS.c.id).where(
            MIRRORS.c.id == change.id
        )
        if engine.rows(still_pending):
            finish_change(
                context,
                change.id,
                change.aggregate_uuid,
                change.host,
                node_names,
            )
            lease.check()
            if change.age > engine.milliseconds(_RECHECK_FOR):
                forget_change(change.id)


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
