"""Probes for which the lab first has to be set up differently."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
import contextlib
from typing import NamedTuple

from lab import support_config
from lab.cloud import Lab
from lab.spec import Settings
from nova_saferaces.probes import environment
from nova_saferaces.probes import tenant

# Fewer than the lab has hosts.
_FEW_RESULTS = 5
_REGISTERED = (
    *tenant.UNIFIED_LIMITS,
    'server_groups',
    'server_group_members',
    'server_injected_files',
    'server_metadata_items',
)


class Variant(NamedTuple):
    probe: str
    set_up: Callable[[Lab], contextlib.AbstractContextManager[None]]
    placement_limit: int = environment.DEFAULT_PLACEMENT_LIMIT


def _placement_counting(lab: Lab) -> contextlib.AbstractContextManager[None]:
    settings = {'quota': {'count_usage_from_placement': True}}
    return _restarted(lab, lab.names('api', 'conductor'), settings)


@contextlib.contextmanager
def _unified_limits(lab: Lab) -> Iterator[None]:
    identity = lab.client('identity')
    [nova] = identity.get('/services?type=compute').json()['services']
    listed = identity.get('/endpoints', params={'service_id': nova['id']})
    [endpoint] = listed.json()['endpoints']
    defaults = [
        {
            'service_id': nova['id'],
            'region_id': support_config.REGION,
            'resource_name': name,
            'default_limit': tenant.AMPLE,
        }
        for name in _REGISTERED
    ]
    registered = identity.post(
        '/registered_limits', json={'registered_limits': defaults}
    ).json()['registered_limits']
    # Only a system-scoped token may read every project's limits.
    account = support_config.credentials(lab.site, 'admin')
    del account['project_name'], account['project_domain_name']
    settings: Settings = {
        'quota': {'driver': 'nova.quota.UnifiedLimitsDriver'},
        'oslo_limit': {
            **account,
            'auth_type': 'password',
            'system_scope': 'all',
            'endpoint_id': endpoint['id'],
        },
    }
    try:
        with _restarted(lab, lab.names('api', 'conductor'), settings):
            yield
    finally:
        for limit in registered:
            identity.delete(f'/registered_limits/{limit["id"]}')


def _few_results(lab: Lab) -> contextlib.AbstractContextManager[None]:
    settings = {'scheduler': {'max_placement_results': _FEW_RESULTS}}
    return _restarted(lab, lab.names('scheduler'), settings)


@contextlib.contextmanager
def _restarted(
    lab: Lab, names: Sequence[str], settings: Settings
) -> Iterator[None]:
    def restart(overrides: Settings) -> None:
        lab.kill(*names)
        for name in names:
            lab.override(name, overrides)
        lab.start(*names)

    try:
        restart(settings)
        yield
    finally:
        restart({})


VARIANTS = {
    'quota-placement': Variant('quota', _placement_counting),
    'quota-unified': Variant('quota', _unified_limits),
    'beyond-limit': Variant('beyond-limit', _few_results, _FEW_RESULTS),
}
