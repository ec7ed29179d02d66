"""What each of Nova's own filters and weighers looks at.

All that are listed here look only at the request and at one host, and change
at most that host's limits and the list of its candidates. With any other
class enabled, Nova's own handlers do all the work.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
import datetime
import logging
import operator
from typing import Any, Callable, Optional

from oslo_config import cfg
from oslo_utils import timeutils

from nova_saferaces.claims.request import field
from nova_saferaces.compat import releases
from nova_saferaces.scheduler.hosts import host_state

CONF = cfg.CONF

#: Hosts with equal keys get the same answer. None: ask for each host.
Key = Optional[Callable[[Any], Hashable]]

_HINTS_THAT_NAME_SERVERS = ('different_host', 'same_host')


def are_pure(plugins: Iterable[Any]) -> bool:
    return all(
        type(plugin).__name__ in _KEYS
        and type(plugin).__module__.startswith('nova.scheduler.')
        for plugin in plugins
    )


def allows_shortcuts(hosts: Iterable[Any]) -> bool:
    """Not when Nova is to log each step, nor for states of another class."""
    return (
        not logging.getLogger('nova.filters').isEnabledFor(logging.DEBUG)
        and not logging.getLogger('nova.weights').isEnabledFor(logging.DEBUG)
        and set(map(type, hosts)) <= {host_state.HostState}
    )


def ask(
    question: Callable[[list[Any]], list[Any]], hosts: list[Any], key: Key
) -> list[Any]:
    """Each host's answer, from asking about one host for each key."""
    if key is None or len(hosts) <= 1:
        return question(hosts)
    if key is _all_alike:
        return question(hosts[:1]) * len(hosts)
    keys = list(map(key, hosts))
    samples = dict(zip(keys, hosts))
    answers = dict(zip(samples, question(list(samples.values()))))
    return list(map(answers.__getitem__, keys))


def key_for(plugin: Any, spec: Any) -> Key:
    return _KEYS[type(plugin).__name__](spec)


def has_no_preferences(spec: Any) -> bool:
    """Whether raw weights depend on nothing but the compute node's row."""
    destination = field(spec, 'requested_destination')
    return not (
        field(spec, 'instance_group')
        or field(destination, 'allow_cross_cell_move')
        or releases.weighs_images()
        # What a missing metric weighs depends on the host's aggregates.
        or CONF.metrics.weight_setting
    )


def weigher_options() -> Any:
    return [*CONF.filter_scheduler.values(), *CONF.metrics.values()]


def multiplier_sources() -> Key:
    """Equal for hosts on which every weigher has the same multiplier."""
    matters: dict[int, bool] = {}

    def key(host: Any) -> Hashable:
        for each in host.aggregates:
            if id(each) not in matters:
                matters[id(each)] = any(
                    name.endswith('_multiplier') for name in each.metadata
                )
        return tuple(filter(matters.__getitem__, map(id, host.aggregates)))

    return key


def servers_of_interest(spec: Any) -> frozenset[str] | None:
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


def _always(key: Key) -> Callable[[Any], Key]:
    return lambda spec: key


def _idle_without(reason: Callable[[Any], Any]) -> Callable[[Any], Key]:
    return lambda spec: None if reason(spec) else _all_alike


def _all_alike(host: Any) -> Hashable:
    return None


def _asks_for_capabilities(spec: Any) -> bool:
    return any(
        ':' not in name or name.startswith(('capabilities:', 'hw:maxphysaddr'))
        for name in field(spec.flavor, 'extra_specs') or ()
    )


def _by_heartbeat(spec: Any) -> Key:
    if CONF.servicegroup_driver != 'db':
        return None
    patience = datetime.timedelta(seconds=CONF.service_down_time)
    lately = (
        timeutils.utcnow().replace(tzinfo=datetime.timezone.utc) - patience
    )

    def key(host: Any) -> Hashable:
        seen = host._heartbeat
        # The filter warns of each host that is down, so ask about each.
        return seen if seen and seen >= lately else host.host

    return key


def _has_threads(host: Any) -> Hashable:
    return host.numa_topology.has_threads if host.numa_topology else None


_EACH_HOST = _always(None)
_AGGREGATES = _always(operator.attrgetter('_aggregates_key'))
_GROUP = _idle_without(lambda spec: field(spec, 'instance_group'))
_HINTS = _idle_without(lambda spec: field(spec, 'scheduler_hints'))

_KEYS: dict[str, Callable[[Any], Key]] = {
    'AggregateImagePropertiesIsolation': _AGGREGATES,
    'AggregateInstanceExtraSpecsFilter': _AGGREGATES,
    'AggregateIoOpsFilter': _EACH_HOST,
    'AggregateMultiTenancyIsolation': _AGGREGATES,
    'AggregateNumInstancesFilter': _EACH_HOST,
    'AggregateTypeAffinityFilter': _AGGREGATES,
    'AllHostsFilter': _EACH_HOST,
    'ComputeCapabilitiesFilter': _idle_without(_asks_for_capabilities),
    'ComputeFilter': _by_heartbeat,
    'DifferentHostFilter': _HINTS,
    'ImagePropertiesFilter': _always(operator.attrgetter('_platform')),
    'IoOpsFilter': _EACH_HOST,
    'IsolatedHostsFilter': _EACH_HOST,
    'JsonFilter': _HINTS,
    'MetricsFilter': _EACH_HOST,
    'NUMATopologyFilter': lambda spec: (
        None if field(spec, 'numa_topology') else _has_threads
    ),
    'NumInstancesFilter': _EACH_HOST,
    'PciPassthroughFilter': _EACH_HOST,
    'SameHostFilter': _HINTS,
    'ServerGroupAffinityFilter': _GROUP,
    'ServerGroupAntiAffinityFilter': _GROUP,
    'SimpleCIDRAffinityFilter': _HINTS,
    'BuildFailureWeigher': _EACH_HOST,
    'CPUWeigher': _EACH_HOST,
    'CrossCellWeigher': _always(operator.attrgetter('cell_uuid')),
    'DiskWeigher': _EACH_HOST,
    'HypervisorVersionWeigher': _EACH_HOST,
    'ImagePropertiesWeigher': _idle_without(
        lambda spec: releases.weighs_images()
    ),
    'IoOpsWeigher': _EACH_HOST,
    'MetricsWeigher': _EACH_HOST,
    'NumInstancesWeigher': _EACH_HOST,
    'PCIWeigher': _EACH_HOST,
    'RAMWeigher': _EACH_HOST,
    'ServerGroupSoftAffinityWeigher': _GROUP,
    'ServerGroupSoftAntiAffinityWeigher': _GROUP,
}
