"""Which configuration files each Nova service reads, and what is in them."""

from __future__ import annotations

import os
import pathlib
import shutil

from lab import ini
from lab import services
from lab import support_config
from lab.services import Service
from lab.site import Site
from lab.spec import LOOPBACK
from lab.spec import Settings

PROTECTION: Settings = {
    'DEFAULT': {'config_source': 'saferaces'},
    'saferaces': {'driver': 'saferaces'},
}

QUORUM_QUEUES = {
    'rabbit_quorum_queue': True,
    'rabbit_transient_quorum_queue': True,
}

_FILTERS = (
    'ComputeFilter',
    'ComputeCapabilitiesFilter',
    'ImagePropertiesFilter',
    'ServerGroupAntiAffinityFilter',
    'ServerGroupAffinityFilter',
    'AggregateInstanceExtraSpecsFilter',
)
_QUOTAS = 'instances cores ram server_groups server_group_members'.split()


def write(site: Site) -> None:
    spec = site.spec
    roles = {'nova.conf': _controller(site), 'nova-cpu.conf': _compute()}
    if spec.two_tier:
        for cell in spec.cells:
            roles[f'nova_{cell}.conf'] = _cell_conductor(site, cell)
    for name, role in roles.items():
        ini.write(
            site.etc / name,
            support_config.common(site),
            _common(site),
            role,
            spec.settings,
        )
    (site.etc / 'given').mkdir()
    for path in spec.config_files:
        shutil.copyfile(path, site.etc / 'given' / os.path.basename(path))
    for service in services.of(spec).values():
        if service.kind in services.NOVA_KINDS:
            identity = _identity(site, service)
            ini.write(_own(site, service, 'identity'), identity)
            protected = spec.protected and not spec.config_files
            set_protected(site, service, protected)


def files(site: Site, service: Service) -> list[pathlib.Path]:
    """In the order they are read: a later file overrides an earlier one."""
    if service.kind == 'compute':
        shared = 'nova-cpu.conf'
    elif service.cell:
        shared = f'nova_{service.cell}.conf'
    else:
        shared = 'nova.conf'
    paths = [
        site.etc / 'given' / shared,
        _own(site, service, 'protection'),
        site.etc / shared,
        _own(site, service, 'identity'),
        _own(site, service, 'overrides'),
    ]
    return [path for path in paths if path.exists()]


def arguments(site: Site, service: Service) -> list[str]:
    return [f'--config-file={path}' for path in files(site, service)]


def set_protected(site: Site, service: Service, protected: bool) -> None:
    _replace(
        _own(site, service, 'protection'), PROTECTION if protected else {}
    )


def is_protected(site: Site, service: Service) -> bool:
    sources = [
        ini.read(path, 'DEFAULT', 'config_source')
        for path in files(site, service)
    ]
    given = [value for value in sources if value is not None]
    return bool(given) and 'saferaces' in given[-1]


def set_overrides(site: Site, service: Service, settings: Settings) -> None:
    _replace(_own(site, service, 'overrides'), settings)


def _own(site: Site, service: Service, purpose: str) -> pathlib.Path:
    return site.etc / service.name / f'{purpose}.conf'


def _replace(path: pathlib.Path, settings: Settings) -> None:
    if settings:
        ini.write(path, settings)
    else:
        path.unlink(missing_ok=True)


def _common(site: Site) -> Settings:
    if support_config.has_keystone(site):
        account = support_config.service_account(site)
    else:
        # What placement's noauth2 takes for an administrator.
        account = {'auth_type': 'admin_token', 'token': 'admin'}
    two_tier = site.spec.two_tier
    return {
        'DEFAULT': {
            'my_ip': LOOPBACK,
            'state_path': site.data('nova'),
            'transport_url': site.transport_url(),
            # Fewer heartbeats, and patience with a busy machine.
            'report_interval': 30,
            'service_down_time': 180,
        },
        'cache': {'enabled': False},
        'filter_scheduler': {
            'enabled_filters': ','.join(_FILTERS),
            # Or forced spawn failures would steer later requests.
            'build_failure_weight_multiplier': 0,
            # At 1, the I/O weigher cancels a group's soft policy.
            'soft_affinity_weight_multiplier': 10,
            'soft_anti_affinity_weight_multiplier': 10,
            # A cell's computes have no route to the schedulers.
            'track_instance_changes': not two_tier,
        },
        'glance': {'endpoint_override': site.url('glance')},
        'neutron': {**account, 'endpoint_override': site.url('neutron')},
        'placement': {**account, 'endpoint_override': site.url('placement')},
        'service_user': {**account, 'send_service_user_token': False},
        'notifications': {'notification_format': 'unversioned'},
        'oslo_messaging_rabbit': QUORUM_QUEUES if site.spec.ha else {},
        'oslo_messaging_notifications': {
            'driver': 'noop',
            'transport_url': site.transport_url(),
        },
        'quota': dict.fromkeys(_QUOTAS, -1),
        'vnc': {'enabled': False},
        'workarounds': {'disable_group_policy_check_upcall': two_tier},
        'wsgi': {'api_paste_config': site.spec.nova.paste_config},
    }


def _controller(site: Site) -> Settings:
    # With one tier, these conductors also serve the cell's computes.
    own = 'nova_cell0' if site.spec.two_tier else 'nova_cell1'
    return {
        'api_database': {'connection': site.database_url('nova_api')},
        'database': {'connection': site.database_url(own)},
        'placement': {'endpoint_override': _control_placement_url(site)},
    }


def _cell_conductor(site: Site, cell: str) -> Settings:
    return {
        'DEFAULT': {'transport_url': site.transport_url(cell)},
        'database': {'connection': site.database_url(f'nova_{cell}')},
        'placement': {'endpoint_override': _control_placement_url(site)},
    }


def _control_placement_url(site: Site) -> str:
    return site.spec.placement_url or site.url('placement')


def _compute() -> Settings:
    return {
        'DEFAULT': {
            'compute_driver': 'lab.Driver',
            'cpu_allocation_ratio': 1,
            'ram_allocation_ratio': 1,
            'disk_allocation_ratio': 1,
            'reserved_host_memory_mb': 0,
            'resume_guests_state_on_host_boot': True,
            'update_resources_interval': 300,
        },
    }


def _identity(site: Site, service: Service) -> Settings:
    if service.kind == 'compute':
        return {
            'DEFAULT': {
                'host': service.name,
                'state_path': site.data(service.name),
                'transport_url': site.transport_url(service.cell),
            },
            'oslo_concurrency': {'lock_path': site.data(service.name)},
        }
    eventlet = site.spec.concurrency == 'eventlet'
    return {
        'DEFAULT': {
            'host': service.name,
            'concurrency_backend': 'eventlet' if eventlet else 'threading',
        },
        'scheduler': {'workers': service.workers},
        'conductor': {'workers': service.workers},
    }
