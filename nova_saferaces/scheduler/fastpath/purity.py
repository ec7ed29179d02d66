"""What each of Nova's own filters and weighers looks at.

Those that `compat.table` assumes pure look only at the request and one host,
and change at most that host's limits and the list of its candidates. With any
other class enabled, Nova's own handlers do all the work.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
import datetime
import operator
from typing import Callable, Optional, TypeVar

from nova import objects
from oslo_config import cfg
from oslo_utils import timeutils

from nova_saferaces.claims.request import field
from nova_saferaces.compat import fingerprints
from nova_saferaces.compat import releases
from nova_saferaces.scheduler.fastpath.host_state import HostState

CONF = cfg.CONF

#: Hosts with equal keys get the same answer. None: ask for each host.
Key = Optional[Callable[[HostState], Hashable]]
# Gives the key for a request.
_KeyChooser = Callable[['objects.RequestSpec'], Key]
T = TypeVar('T')

_HINTS_THAT_NAME_SERVERS = ('different_host', 'same_host')


def unknown_plugins(plugins: Iterable[object]) -> list[str]:
    """The names of those that are a site's own, or that a site has patched."""
    return [
        each.__name__
        for each in map(type, plugins)
        if not fingerprints.is_known_plugin(each)
    ]


def are_cached(hosts: Iterable[object]) -> bool:
    """Only the cache's states have the keys. Any caller may bring others."""
    return set(map(type, hosts)) <= {HostState}


def ask(
    question: Callable[[list[HostState]], list[T]],
    hosts: list[HostState],
    key: Key,
) -> list[T]:
    """Each host's answer, from asking about one host for each key."""
    if key is None or len(hosts) <= 1:
        return question(hosts)
    if key is _all_alike:
        return question(hosts[:1]) * len(hosts)
    keys = list(map(key, hosts))
    samples = dict(zip(keys, hosts))
    answers = dict(zip(samples, question(list(samples.values()))))
    return list(map(answers.__getitem__, keys))


def key_for(plugin: object, spec: objects.RequestSpec) -> Key:
    return _KEYS.get(type(plugin).__name__, _EACH_HOST)(spec)


def has_no_preferences(spec: objects.RequestSpec) -> bool:
    """Whether raw weights depend on nothing but the compute node's row."""
    destination = field(spec, 'requested_destination')
    return not (
        field(spec, 'instance_group')
        or field(destination, 'allow_cross_cell_move')
        or releases.weighs_images()
        # What a missing metric weighs depends on the host's aggregates.
        or CONF.metrics.weight_setting
    )


def weigher_options() -> list[object]:
    return [*CONF.filter_scheduler.values(), *CONF.metrics.values()]


def multiplier_sources() -> Key:
    """Equal for hosts on which every weigher has the same multiplier."""
    matters: dict[int, bool] = {}

    def key(host: HostState) -> Hashable:
        for each in host.aggregates:
            if id(each) not in matters:
                matters[id(each)] = any(
                    name.endswith('_multiplier') for name in each.metadata
                )
        return tuple(filter(matters.__getitem__, map(id, host.aggregates)))

    return key


def servers_of_interest(spec: objects.RequestSpec) -> frozenset[str] | None:
    """The only instances that they would look for; None if any matters."""
    hints = field(spec, 'scheduler_hints') or {}
    specs = field(spec.flavor, 'extra_specs') or ()
    if (
        'query' in hints
        or releases.weighs_images()
        or any('instances' in name.split(':') for name in specs)
    ):
        return None
    members = field(field(spec, 'instance_group'), 'members') or ()
    named = (hints.get(name, ()) for name in _HINTS_THAT_NAME_SERVERS)
    return frozenset(members).union(*named)


def _always(key: Key) -> _KeyChooser:
    return lambda spec: key


def _alike_unless(
    reason: Callable[[objects.RequestSpec], object],
) -> _KeyChooser:
    return lambda spec: None if reason(spec) else _all_alike


def _all_alike(host: HostState) -> Hashable:
    return None


def _asks_for_capabilities(spec: objects.RequestSpec) -> bool:
    return any(
        ':' not in name or name.startswith(('capabilities:', 'hw:maxphysaddr'))
        for name in field(spec.flavor, 'extra_specs') or ()
    )


def _by_heartbeat(spec: objects.RequestSpec) -> Key:
    if CONF.servicegroup_driver != 'db':
        return None
    patience = datetime.timedelta(seconds=CONF.service_down_time)
    lately = (
        timeutils.utcnow().replace(tzinfo=datetime.timezone.utc) - patience
    )

    def key(host: HostState) -> Hashable:
        seen = host._heartbeat
        # The filter warns of each host that is down, so ask about each.
        return seen if seen and seen >= lately else host.host

    return key


def _has_threads(host: HostState) -> Hashable:
    return host.numa_topology.has_threads if host.numa_topology else None


_EACH_HOST = _always(None)
_AGGREGATES = _always(operator.attrgetter('_aggregates_key'))
_GROUP = _alike_unless(lambda spec: field(spec, 'instance_group'))
_HINTS = _alike_unless(lambda spec: field(spec, 'scheduler_hints'))

# A class that is not here is asked about each host.
_KEYS: dict[str, _KeyChooser] = {
    'AggregateImagePropertiesIsolation': _AGGREGATES,
    'AggregateInstanceExtraSpecsFilter': _AGGREGATES,
    'AggregateMultiTenancyIsolation': _AGGREGATES,
    'AggregateTypeAffinityFilter': _AGGREGATES,
    'ComputeCapabilitiesFilter': _alike_unless(_asks_for_capabilities),
    'ComputeFilter': _by_heartbeat,
    'DifferentHostFilter': _HINTS,
    'ImagePropertiesFilter': _always(operator.attrgetter('_platform')),
    'JsonFilter': _HINTS,
    'NUMATopologyFilter': lambda spec: (
        None if field(spec, 'numa_topology') else _has_threads
    ),
    'SameHostFilter': _HINTS,
    'ServerGroupAffinityFilter': _GROUP,
    'ServerGroupAntiAffinityFilter': _GROUP,
    'SimpleCIDRAffinityFilter': _HINTS,
    'CrossCellWeigher': _always(operator.attrgetter('cell_uuid')),
    'ImagePropertiesWeigher': _alike_unless(
        lambda spec: releases.weighs_images()
    ),
    'ServerGroupSoftAffinityWeigher': _GROUP,
    'ServerGroupSoftAntiAffinityWeigher': _GROUP,
}
