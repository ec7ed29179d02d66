"""Configuration of keystone, glance, neutron, placement and their clients."""

from __future__ import annotations

from typing import Any

from cryptography import fernet
import yaml

from lab import ini
from lab import services
from lab.site import PREFIX
from lab.site import Site
from lab.spec import Settings

CLOUD_NAME = 'lab'
REGION = 'RegionOne'


def write(site: Site) -> None:
    for name, settings in (
        ('keystone.conf', _keystone(site)),
        ('glance-api.conf', _glance(site)),
        ('neutron.conf', _neutron(site)),
        ('placement.conf', _placement(site)),
    ):
        ini.write(site.etc / name, common(site), settings)
    cloud = {
        'auth': credentials(site, 'admin'),
        'region_name': REGION,
        'identity_api_version': 3,
    }
    (site.etc / 'clouds.yaml').write_text(
        yaml.safe_dump({'clouds': {CLOUD_NAME: cloud}})
    )


def has_keystone(site: Site) -> bool:
    return 'keystone' in services.of(site.spec)


def credentials(site: Site, account: str) -> dict[str, Any]:
    """Of 'admin' or 'service', each a user with a project of that name."""
    return {
        'auth_url': site.url('keystone') + '/v3',
        'username': account,
        'password': site.password,
        'project_name': account,
        'user_domain_name': 'Default',
        'project_domain_name': 'Default',
    }


def service_account(site: Site) -> dict[str, Any]:
    return {'auth_type': 'password', **credentials(site, 'service')}


def common(site: Site) -> Settings:
    return {
        'keystone_authtoken': {
            **service_account(site),
            'www_authenticate_uri': site.url('keystone'),
            'interface': 'public',
            # Without servers, each process caches tokens by itself.
            'memcached_servers': '',
            'token_cache_time': 3600,
        },
        'oslo_concurrency': {'lock_path': site.data('locks')},
    }


def _keystone(site: Site) -> Settings:
    keys = site.data('fernet-keys')
    keys.chmod(0o700)
    for name in ('0', '1'):
        (keys / name).write_bytes(fernet.Fernet.generate_key())
    return {
        'database': {'connection': site.database_url('keystone')},
        # Safe because keystone runs as one process.
        'cache': {'enabled': True, 'backend': 'dogpile.cache.memory'},
        'identity': {'password_hash_rounds': 4},
        'token': {'expiration': 24 * 3600},
        'credential': {'key_repository': keys},
        'fernet_receipts': {'key_repository': keys},
        'fernet_tokens': {'key_repository': keys},
    }


def _glance(site: Site) -> Settings:
    stores = ('images', 'os_glance_staging_store', 'os_glance_tasks_store')
    return {
        'DEFAULT': {
            'enabled_backends': 'images:file',
            'enabled_import_methods': '[]',
            'image_cache_driver': 'sqlite',
        },
        'database': {'connection': site.database_url('glance')},
        'glance_store': {'default_backend': 'images'},
        'paste_deploy': {
            'flavor': 'keystone',
            'config_file': PREFIX / 'etc/glance/glance-api-paste.ini',
        },
        **{
            store: {'filesystem_store_datadir': site.data(f'glance/{store}')}
            for store in stores
        },
    }


def _neutron(site: Site) -> Settings:
    return {
        'DEFAULT': {
            'core_plugin': 'ml2',
            'api_paste_config': PREFIX / 'etc/neutron/api-paste.ini',
            'state_path': site.data('neutron'),
            # There are no agents, so nobody to send messages to.
            'transport_url': 'fake://',
            'rpc_workers': 0,
            'dhcp_agent_notification': False,
            'notify_nova_on_port_status_changes': False,
            'notify_nova_on_port_data_changes': False,
        },
        'database': {'connection': site.database_url('neutron')},
        'ml2': {'type_drivers': 'local', 'project_network_types': 'local'},
    }


def _placement(site: Site) -> Settings:
    url = site.database_url('placement')
    if site.spec.ha:  # As `status --preflight` advises.
        url += '?init_command=SET+wsrep_sync_wait%3D1'
    return {
        'api': {
            'auth_strategy': 'keystone' if has_keystone(site) else 'noauth2'
        },
        'placement_database': {'connection': url},
    }
