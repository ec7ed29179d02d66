"""What a new cloud needs on record: cells, accounts, an image, flavors."""

from __future__ import annotations

from typing import Any
import uuid

from keystoneauth1 import adapter

from lab import mariadb
from lab import services
from lab.processes import Command
from lab.site import Site
from lab.site import program
from lab.support_config import REGION

IMAGE_ID = '1ab00000-0000-4000-8000-000000000001'
# Name, which is also the ID: virtual CPUs and megabytes of memory.
FLAVORS = {'small': (1, 1024), 'medium': (2, 2048), 'large': (16, 48 * 1024)}

_CELL0_UUID = str(uuid.UUID(int=0))


def map_cells_and_hosts(site: Site) -> None:
    """What nova-manage cell_v2 would write, without its start-up time."""
    cells = [(_CELL0_UUID, 'cell0', 'none:///')] + [
        (str(uuid.uuid4()), cell, site.transport_url(cell))
        for cell in site.spec.cells
    ]
    with mariadb.connect(site, 'nova_api') as connection:
        cursor = connection.cursor()
        for cell_uuid, name, transport_url in cells:
            database_url = site.database_url(f'nova_{name}')
            cursor.execute(
                'INSERT INTO cell_mappings (created_at, uuid, name, '
                'transport_url, database_connection, disabled) '
                'VALUES (UTC_TIMESTAMP(), %s, %s, %s, %s, 0)',
                (cell_uuid, name, transport_url, database_url),
            )
        for service in services.of(site.spec).values():
            if service.kind == 'compute':
                cursor.execute(
                    'INSERT INTO host_mappings (created_at, host, cell_id) '
                    'SELECT UTC_TIMESTAMP(), %s, id FROM cell_mappings '
                    'WHERE name = %s',
                    (service.name, service.cell),
                )


def mark_nodes_mapped(site: Site) -> None:
    with mariadb.connect(site) as connection:
        for cell in site.spec.cells:
            connection.query(f'UPDATE nova_{cell}.compute_nodes SET mapped=1')


def keystone_bootstrap(site: Site) -> Command:
    url = site.url('keystone') + '/v3'
    return Command(
        [
            program('keystone-manage'),
            f'--config-file={site.etc / "keystone.conf"}',
            'bootstrap',
            f'--bootstrap-region-id={REGION}',
            f'--bootstrap-public-url={url}',
            f'--bootstrap-internal-url={url}',
        ],
        # Not an argument, which any user could read in the process list.
        {'OS_BOOTSTRAP_PASSWORD': site.password},
    )


def create_service_account(site: Site, identity: adapter.Adapter) -> None:
    names = {'name': 'service', 'domain_id': 'default'}
    project = _create(identity, 'project', **names)
    user = _create(identity, 'user', password=site.password, **names)
    for role in identity.get('/roles').json()['roles']:
        if role['name'] in ('admin', 'service'):
            identity.put(
                f'/projects/{project}/users/{user}/roles/{role["id"]}'
            )


def create_catalog(site: Site, identity: adapter.Adapter) -> None:
    for name, service_type, url in (
        ('nova', 'compute', site.url('api') + '/v2.1'),
        ('glance', 'image', site.url('glance')),
        ('neutron', 'network', site.url('neutron')),
        ('placement', 'placement', site.url('placement')),
    ):
        service = _create(identity, 'service', name=name, type=service_type)
        _create(
            identity,
            'endpoint',
            service_id=service,
            interface='public',
            region_id=REGION,
            url=url,
        )


def create_image(images: adapter.Adapter) -> None:
    image = {
        'id': IMAGE_ID,
        'name': 'blank',
        'visibility': 'public',
        'disk_format': 'raw',
        'container_format': 'bare',
    }
    images.post('/v2/images', json=image)
    images.put(
        f'/v2/images/{IMAGE_ID}/file',
        data=bytes(1024),
        headers={'Content-Type': 'application/octet-stream'},
    )


def create_flavors(compute: adapter.Adapter) -> None:
    for name, (vcpus, ram) in FLAVORS.items():
        flavor = {'id': name, 'name': name, 'vcpus': vcpus, 'ram': ram}
        compute.post('/flavors', json={'flavor': {**flavor, 'disk': 1}})


def _create(identity: adapter.Adapter, kind: str, **fields: Any) -> str:
    return identity.post(f'/{kind}s', json={kind: fields}).json()[kind]['id']
