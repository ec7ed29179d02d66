"""Read a snapshot from the lab's databases, in one transaction."""

from __future__ import annotations

import collections
import time
from typing import Any, Callable, Dict, List

import os_resource_classes
import pymysql

from lab import mariadb
from lab.cloud import Lab
from lab.faults import snapshot as snap
from lab.faults.history import Fence
from lab.launch import Launch

Query = Callable[[str], List[Dict[str, Any]]]

BUILD_REQUESTS = """
SELECT instance_uuid AS uuid,
  JSON_VALUE(instance, '$."nova_object.data".display_name') AS name
FROM nova_api.build_requests"""
INSTANCES = """
SELECT uuid, display_name, vm_state, task_state, i.host,
  vcpus, memory_mb, root_gb, f.id AS fault_id, f.message AS fault
FROM {cell}.instances i LEFT JOIN {cell}.instance_faults f ON f.id =
  (SELECT MAX(id) FROM {cell}.instance_faults WHERE instance_uuid = i.uuid)
WHERE i.deleted = 0"""
MIGRATIONS = """
SELECT m.uuid, instance_uuid AS server, migration_type AS kind, status,
  source_compute AS source
FROM nova_cell1.migrations m
JOIN nova_cell1.instances i ON i.uuid = instance_uuid AND i.deleted = 0
ORDER BY m.id"""
USABLE_HOSTS = """
SELECT host FROM nova_cell1.services
WHERE topic = 'compute' AND NOT disabled AND NOT forced_down"""
INVENTORIES = """
SELECT p.name AS host, resource_class_id AS class,
  FLOOR((total - reserved) * allocation_ratio) AS amount
FROM placement.inventories
JOIN placement.resource_providers p ON p.id = resource_provider_id"""
ALLOCATIONS = """
SELECT consumer_id, p.name AS host, resource_class_id AS class, used,
  c.id IS NOT NULL AS consumer_exists
FROM placement.allocations
JOIN placement.resource_providers p ON p.id = resource_provider_id
LEFT JOIN placement.consumers c ON c.uuid = consumer_id
ORDER BY host, class"""
MIRRORED = """
SELECT p.name AS host, a.uuid FROM placement.resource_provider_aggregates
JOIN placement.resource_providers p ON p.id = resource_provider_id
JOIN placement.placement_aggregates a ON a.id = aggregate_id"""
EVENTS = """
SELECT a.instance_uuid, e.event, e.finish_time
FROM (SELECT MAX(id) AS id FROM nova_cell1.instance_actions WHERE deleted = 0
  GROUP BY instance_uuid) latest
JOIN nova_cell1.instance_actions a USING (id)
JOIN nova_cell1.instance_actions_events e ON e.action_id = a.id"""
FENCES = """
SELECT a.instance_uuid AS server, a.request_id AS request, a.action, e.host,
  TIMESTAMPDIFF(SECOND, '1970-01-01', COALESCE(e.created_at, e.start_time)) at
FROM instance_actions_events e JOIN instance_actions a ON a.id = e.action_id
WHERE e.event = 'saferaces_recovery'"""


def fences(lab: Lab) -> list[Fence]:
    found = []
    for cell in 'nova_cell0', 'nova_cell1':
        for row in lab.sql(cell, FENCES):
            row['at'] -= Launch.of(lab.site, row.pop('host')).skew
            found.append(Fence(**row))
    return found


def is_fenced(lab: Lab, request: str) -> bool:
    try:
        return any(fence.request == request for fence in fences(lab))
    except pymysql.MySQLError:
        # MariaDB is being restarted.
        return False


def read(lab: Lab, with_events: bool = False) -> snap.Snapshot:
    started = time.time()
    with mariadb.connect(lab.site) as connection:
        cursor = connection.cursor()

        def query(statement: str) -> list[dict[str, Any]]:
            cursor.execute(statement)
            return list(cursor.fetchall())

        query('START TRANSACTION WITH CONSISTENT SNAPSHOT')
        return snap.Snapshot(
            started,
            _hosts(query),
            _servers(query),
            [snap.Migration(**row) for row in query(MIGRATIONS)],
            _allocations(query),
            _aggregates(query),
            _events(query) if with_events else [],
        )


def _events(query: Query) -> list[snap.Event]:
    return [
        snap.Event(
            row['instance_uuid'], row['event'], bool(row['finish_time'])
        )
        for row in query(EVENTS)
    ]


def _resource_class(row: dict[str, Any]) -> str:
    # Placement numbers the standard classes in this order.
    return os_resource_classes.STANDARDS[row['class']]


def _hosts(query: Query) -> list[snap.Host]:
    usable = {row['host'] for row in query(USABLE_HOSTS)}
    hosts: dict[str, snap.Host] = {}
    for row in query(INVENTORIES):
        name = row['host']
        host = hosts.setdefault(name, snap.Host(name, {}, name in usable))
        host.capacity[_resource_class(row)] = int(row['amount'])
    for row in query(MIRRORED):
        hosts[row['host']].placement_aggregates.append(row['uuid'])
    return [hosts[name] for name in sorted(hosts)]


def _servers(query: Query) -> list[snap.Server]:
    servers = {}
    for cell in 'nova_cell0', 'nova_cell1':
        for row in query(INSTANCES.format(cell=cell)):
            servers[row['uuid']] = snap.Server(
                row['uuid'],
                row['vm_state'],
                row['host'],
                {
                    'VCPU': row['vcpus'],
                    'MEMORY_MB': row['memory_mb'],
                    'DISK_GB': row['root_gb'],
                },
                row['task_state'],
                row['display_name'],
                buried=cell == 'nova_cell0',
                fault=row['fault'] or '',
                fault_id=row['fault_id'],
            )
    # While a build request exists, it is what the API shows.
    for row in query(BUILD_REQUESTS):
        servers[row['uuid']] = snap.Server(
            row['uuid'], 'building', None, {}, 'scheduling', row['name']
        )
    return list(servers.values())


def _allocations(query: Query) -> list[snap.Allocation]:
    found: dict[tuple[str, str], snap.Allocation] = {}
    for row in query(ALLOCATIONS):
        key = (row['consumer_id'], row['host'])
        empty = snap.Allocation(*key, {}, bool(row['consumer_exists']))
        held = found.setdefault(key, empty).resources
        name = _resource_class(row)
        held[name] = held.get(name, 0) + row['used']
    return list(found.values())


def _aggregates(query: Query) -> list[snap.Aggregate]:
    hosts = collections.defaultdict(list)
    metadata: dict[int, dict[str, str]] = collections.defaultdict(dict)
    for row in query('SELECT * FROM nova_api.aggregate_hosts ORDER BY host'):
        hosts[row['aggregate_id']].append(row['host'])
    for row in query('SELECT * FROM nova_api.aggregate_metadata'):
        metadata[row['aggregate_id']][row['key']] = row['value']
    return [
        snap.Aggregate(
            row['uuid'], row['name'], hosts[row['id']], metadata[row['id']]
        )
        for row in query('SELECT * FROM nova_api.aggregates ORDER BY id')
    ]
