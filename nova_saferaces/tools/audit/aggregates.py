"""Compares Nova's aggregates with placement's, and checks their zones."""

from __future__ import annotations

import collections
from collections.abc import Iterator
import datetime
import shlex
from typing import NamedTuple

from nova.db.api import models as api_models
import sqlalchemy as sa

from nova_saferaces.cloud import providers
from nova_saferaces.cloud.cells import Node
from nova_saferaces.db import engine
from nova_saferaces.db.tables import MIRRORS
from nova_saferaces.tools.audit.cloud import PATIENCE
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.findings import Finding
from nova_saferaces.tools.audit.findings import Kind

_AGGREGATES = api_models.Aggregate.__table__
_HOSTS = api_models.AggregateHost.__table__
_METADATA = api_models.AggregateMetadata.__table__


class Membership(NamedTuple):
    aggregate: str
    name: str
    node: Node
    in_nova: bool


def differences(cloud: Cloud) -> Iterator[Finding]:
    """Only Nova's own aggregates, and in them only compute nodes."""
    nodes_of = collections.defaultdict(set)
    for node in cloud.topology.live_nodes:
        if node.uuid in cloud.topology.providers:
            # As in the scheduler, a host's name is of either case.
            nodes_of[node.host.lower()].add(node.uuid)
    known = set().union(*nodes_of.values())
    names = dict(
        engine.rows(sa.select(_AGGREGATES.c.uuid, _AGGREGATES.c.name))
    )
    hosts = sa.select(_HOSTS.c.host).select_from(_HOSTS.join(_AGGREGATES))
    for uuid in cloud.pace.walk('Checking aggregates', list(names)):
        in_nova = {
            node
            for (host,) in engine.rows(hosts.where(_AGGREGATES.c.uuid == uuid))
            for node in nodes_of.get(host.lower(), ())
        }
        listed = providers.find(cloud.context, f'?member_of={uuid}', PATIENCE)
        in_placement = known & listed.keys()
        for odd in in_nova ^ in_placement:
            node = cloud.topology.nodes[odd]
            membership = Membership(uuid, names[uuid], node, odd in in_nova)
            if read_again(cloud, membership):
                yield _finding(membership)
            cloud.pace.step()


def hosts_in_two_zones() -> Iterator[Finding]:
    query = (
        sa.select(
            _HOSTS.c.host,
            _METADATA.c.value,
            _AGGREGATES.c.name,
            _AGGREGATES.c.id,
        )
        .select_from(_HOSTS.join(_AGGREGATES).join(_METADATA))
        .where(_METADATA.c.key == 'availability_zone', _METADATA.c.value != '')
    )
    by_host = collections.defaultdict(list)
    for row in engine.rows(query):
        by_host[row.host.lower()].append(row)
    for rows in by_host.values():
        if len({row.value for row in rows}) > 1:
            commands = ' or '.join(
                f'"openstack aggregate remove host {row.id} '
                f'{shlex.quote(row.host)}" ({row.name})'
                for row in sorted(rows, key=lambda row: row.name)
            )
            yield Finding(
                'two-zones',
                rows[0].host,
                'The host is in more than one availability zone',
                '; '.join(
                    sorted(f'in {r.value} by aggregate {r.name}' for r in rows)
                ),
                f'For the zone that it should leave, run {commands}. First '
                f'migrate away the servers that asked for that '
                f'zone, or all of its servers if the API is not protected',
            )


def read_again(
    cloud: Cloud, membership: Membership
) -> tuple[set[str], int] | None:
    """The node's aggregates and generation, if the difference has lasted."""
    state = providers.aggregates_of(cloud.context, membership.node.uuid)
    if not state or (membership.aggregate in state[0]) == membership.in_nova:
        return None
    joined = _joining(membership.aggregate, membership.node.host)
    if joined is None or bool(joined) != membership.in_nova:
        return None
    is_recent = any(map(cloud.is_recent, joined))
    return None if is_recent or _is_being_synced(cloud, membership) else state


def is_member(aggregate: str, host: str) -> bool:
    return bool(_joining(aggregate, host))


def _joining(aggregate: str, host: str) -> list[datetime.datetime] | None:
    """When the host joined, if it did; None if the aggregate is gone."""
    is_host = sa.and_(
        _HOSTS.c.aggregate_id == _AGGREGATES.c.id,
        sa.func.lower(_HOSTS.c.host) == host.lower(),
    )
    rows = engine.rows(
        sa.select(_HOSTS.c.id, _HOSTS.c.created_at)
        .select_from(_AGGREGATES.outerjoin(_HOSTS, is_host))
        .where(_AGGREGATES.c.uuid == aggregate)
    )
    if not rows:
        return None
    return [row.created_at for row in rows if row.id is not None]


def _is_being_synced(cloud: Cloud, membership: Membership) -> bool:
    """Whether a protected API is changing it, or the sweep is about to."""
    if not cloud.has_our_tables:
        return False
    query = sa.select(MIRRORS.c.id).where(
        MIRRORS.c.aggregate_uuid == membership.aggregate,
        MIRRORS.c.host == membership.node.host,
        MIRRORS.c.created_at > engine.Now() - engine.milliseconds(cloud.grace),
    )
    return bool(engine.rows(query))


def _finding(membership: Membership) -> Finding:
    node, name = membership.node, membership.name
    aggregate = f'aggregate {name} ({membership.aggregate})'
    if membership.in_nova:
        kind: Kind = 'member-only-in-nova'
        problem = (
            'Placement lacks the node in an aggregate that its host is in'
        )
        evidence = (
            f'Nova has host {node.host} in {aggregate}; placement does not '
            f'have provider {node.uuid} in it'
        )
        remedy = f'Add the provider to {name} in placement'
    else:
        kind = 'member-only-in-placement'
        problem = (
            'Placement has the node in an aggregate that its host is not in'
        )
        evidence = (
            f'Placement has provider {node.uuid} in {aggregate}; Nova does '
            f'not have host {node.host} in it'
        )
        remedy = f'Take the provider out of {name} in placement'
    repairable = not node.is_bare_metal
    if not repairable:
        # Operators sort these by hand, since they pass from host to host.
        remedy += ', unless this bare metal node is as it is on purpose'
    return Finding(
        kind, node.name, problem, evidence, remedy, repairable, membership
    )
