"""What is compared, read from the databases with names in place of UUIDs."""

import collections
import dataclasses
import json

from nova import context as nova_context
from nova.db.api import api as api_db
from nova.db.main import api as cell_db
from placement import db_api as placement_db
import sqlalchemy as sa

Server = collections.namedtuple(
    'Server', 'status task host node flavor zone group faults migrations'
)


@dataclasses.dataclass
class State:
    servers: dict
    #: {consumer: {node: {resource class: amount}}}
    allocations: dict
    #: {quota: (used, limit)}
    quota: dict
    #: {group: (policy, most members on a host)}
    groups: dict
    #: {aggregate: its hosts in Nova}
    aggregates: dict
    #: {aggregate: its nodes in placement}
    provider_aggregates: dict
    #: {aggregate: zone}
    zones: dict
    #: {host: 'up', 'down' or 'disabled'}
    hosts: dict


_SERVERS = """
    SELECT uuid, display_name, vm_state, task_state, host, node, flavor,
        availability_zone, instances.deleted,
        (SELECT count(*) FROM instance_faults f WHERE f.instance_uuid = uuid)
    FROM instances JOIN instance_extra ON instance_uuid = uuid"""
_MIGRATIONS = 'SELECT instance_uuid, uuid, status FROM migrations ORDER BY id'
_HOSTS = """
    SELECT host, CASE WHEN forced_down THEN 'down'
        WHEN disabled THEN 'disabled' ELSE 'up' END
    FROM services WHERE topic = 'compute' AND deleted = 0"""
_MEMBERS = """
    SELECT instance_uuid, name FROM instance_group_member
    JOIN instance_groups g ON g.id = group_id"""
_GROUPS = """
    SELECT name, policy, rules FROM instance_groups g
    JOIN instance_group_policy ON g.id = group_id"""
_AGGREGATE_HOSTS = """
    SELECT name, host FROM aggregate_hosts
    JOIN aggregates a ON a.id = aggregate_id ORDER BY host"""
_ZONES = """
    SELECT name, value FROM aggregate_metadata
    JOIN aggregates a ON a.id = aggregate_id
    WHERE key = 'availability_zone'"""
_AGGREGATE_NODES = """
    SELECT a.uuid, p.name FROM resource_provider_aggregates
    JOIN placement_aggregates a ON a.id = aggregate_id
    JOIN resource_providers p ON p.id = resource_provider_id
    ORDER BY p.name"""
# A node's devices are alike, so which of them is taken is not compared.
_ALLOCATIONS = """
    SELECT consumer_id, root.name, class.name, sum(used) FROM allocations
    JOIN resource_providers p ON p.id = resource_provider_id
    JOIN resource_providers root ON root.id = p.root_provider_id
    JOIN resource_classes class ON class.id = resource_class_id
    GROUP BY 1, 2, 3"""


def read(cloud):
    servers, consumers = _servers(cloud)
    allocations = {}
    for consumer, node, resource, used in _in_placement(_ALLOCATIONS):
        held = allocations.setdefault(consumers.get(consumer, 'unknown'), {})
        held.setdefault(node, {})[resource] = used
    hosts = _lists(_in_api(_AGGREGATE_HOSTS))
    nodes = _lists(_in_placement(_AGGREGATE_NODES))
    return State(
        servers=servers,
        allocations=allocations,
        quota=_quota(cloud, servers),
        groups={
            name: (
                policy,
                int(json.loads(rules or '{}').get('max_server_per_host', 1)),
            )
            for name, policy, rules in _in_api(_GROUPS)
        },
        aggregates={name: hosts[name] for name in cloud.aggregates},
        provider_aggregates={
            name: nodes[aggregate['uuid']]
            for name, aggregate in cloud.aggregates.items()
        },
        zones=dict(_in_api(_ZONES)),
        hosts=dict(sorted(_in_cells(cloud, _HOSTS))),
    )


def server_ids(cloud):
    return dict(_in_cells(cloud, 'SELECT display_name, uuid FROM instances'))


def _servers(cloud):
    """The servers that exist, and a name for all that may hold resources."""
    servers, consumers = {}, {}
    groups = dict(_in_api(_MEMBERS))
    moves = _lists(
        (server, move) for server, *move in _in_cells(cloud, _MIGRATIONS)
    )
    for row in _in_cells(cloud, _SERVERS):
        uuid, name, *where, flavor, zone, deleted, faults = row
        consumers[uuid] = name
        for number, (migration, _) in enumerate(moves[uuid]):
            consumers[migration] = f'{name} migration {number}'
        if not deleted:
            servers[name] = Server(
                *where,
                json.loads(flavor)['cur']['nova_object.data']['flavorid'],
                zone,
                groups.get(uuid),
                faults,
                [status for _, status in moves[uuid]],
            )
    for (instance,) in _in_api('SELECT instance FROM build_requests'):
        name = json.loads(instance)['nova_object.data']['display_name']
        servers[name] = Server('unbuilt', *[None] * 6, 0, [])
    return dict(sorted(servers.items())), consumers


def _quota(cloud, servers):
    shown = cloud.call('GET', '/limits').json()['limits']['absolute']
    members = collections.Counter(
        server.group
        for server in servers.values()
        if server.group and server.status != 'soft-delete'
    )
    return {
        'instances': (shown['totalInstancesUsed'], shown['maxTotalInstances']),
        'cores': (shown['totalCoresUsed'], shown['maxTotalCores']),
        'ram': (shown['totalRAMUsed'], shown['maxTotalRAMSize']),
        'server_groups': (
            shown['totalServerGroupsUsed'],
            shown['maxServerGroups'],
        ),
        'server_group_members': (
            max(members.values(), default=0),
            shown['maxServerGroupMembers'],
        ),
    }


def _lists(pairs):
    lists = collections.defaultdict(list)
    for key, value in pairs:
        lists[key].append(value)
    return lists


def _rows(engine, query):
    with engine.connect() as connection:
        return list(map(tuple, connection.execute(sa.text(query))))


def _in_api(query):
    return _rows(api_db.get_engine(), query)


def _in_placement(query):
    return _rows(placement_db.get_placement_engine(), query)


def _in_cells(cloud, query):
    context = nova_context.RequestContext(is_admin=True, overwrite=False)
    rows = []
    for cell in cloud.cell_mappings.values():
        nova_context.set_target_cell(context, cell)
        rows += _rows(cell_db.get_engine(context=context), query)
    return rows
