"""Filter and weight handlers that skip work whose result is known.

The shortcuts apply only when every enabled filter and weigher is one of
Nova's that is listed here, and debug logging is off. In any other case
Nova's own handlers do all the work.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
import logging
import operator
import threading
from typing import Any

from nova import weights as base_weights
from nova.scheduler import filters
from nova.scheduler import utils
from nova.scheduler import weights

from nova_saferaces.claims.request import field
from nova_saferaces.scheduler import host_state

# These look only at the request and at the host's aggregates.
_BY_AGGREGATES = {
    'AggregateImagePropertiesIsolation',
    'AggregateInstanceExtraSpecsFilter',
    'AggregateMultiTenancyIsolation',
    'AggregateTypeAffinityFilter',
}
# These look only at the request and at the one host, and change at most its
# limits and the list of its candidates.
_PURE = _BY_AGGREGATES | {
    'AggregateIoOpsFilter',
    'AggregateNumInstancesFilter',
    'AllHostsFilter',
    'ComputeCapabilitiesFilter',
    'ComputeFilter',
    'DifferentHostFilter',
    'ImagePropertiesFilter',
    'IoOpsFilter',
    'IsolatedHostsFilter',
    'JsonFilter',
    'MetricsFilter',
    'NUMATopologyFilter',
    'NumInstancesFilter',
    'PciPassthroughFilter',
    'SameHostFilter',
    'ServerGroupAffinityFilter',
    'ServerGroupAntiAffinityFilter',
    'SimpleCIDRAffinityFilter',
    'BuildFailureWeigher',
    'CPUWeigher',
    'CrossCellWeigher',
    'DiskWeigher',
    'HypervisorVersionWeigher',
    'ImagePropertiesWeigher',
    'IoOpsWeigher',
    'MetricsWeigher',
    'NumInstancesWeigher',
    'PCIWeigher',
    'RAMWeigher',
    'ServerGroupSoftAffinityWeigher',
    'ServerGroupSoftAntiAffinityWeigher',
}

_last = threading.local()


def are_pure(plugins: Iterable[Any]) -> bool:
    return all(
        type(plugin).__name__ in _PURE
        and type(plugin).__module__.startswith('nova.scheduler.')
        for plugin in plugins
    )


def take_culprit() -> str | None:
    """The filter that last left this thread with no hosts, once."""
    return _last.__dict__.pop('culprit', None)


def _can_skip(enabled: bool, hosts: Sequence[Any]) -> bool:
    return (
        enabled
        and not logging.getLogger('nova.filters').isEnabledFor(logging.DEBUG)
        and not logging.getLogger('nova.weights').isEnabledFor(logging.DEBUG)
        and all(type(host) is host_state.HostState for host in hosts)
    )


class FilterHandler(filters.HostFilterHandler):
    shortcuts = False

    def __init__(self) -> None:
        # Nova's constructor wants the package that the filters are in.
        vars(self).update(vars(filters.HostFilterHandler()))

    def get_filtered_objects(
        self, filters: Any, objs: Any, spec_obj: Any, index: int = 0
    ) -> Any:
        hosts = list(objs)
        if _can_skip(self.shortcuts, hosts):
            passed = _filter(filters, hosts, spec_obj, index)
            if passed:
                return passed
        # Also after a shortcut found nothing, for Nova's usual log lines.
        tried: list[Any] = []
        passed = super().get_filtered_objects(
            _recording(filters, tried), hosts, spec_obj, index
        )
        if hosts and not passed:
            _last.culprit = type(tried[-1]).__name__
        return passed


def _recording(filters: Iterable[Any], tried: list[Any]) -> Iterator[Any]:
    for each in filters:
        tried.append(each)
        yield each


def _filter(
    filters: Sequence[Any], hosts: list[Any], spec: Any, index: int
) -> list[Any]:
    stamp = _what_changes_between_servers(spec)
    unknown = [host for host in hosts if host._passed != stamp]
    is_rebuild = utils.request_is_rebuild(spec)
    for each in filters:
        if not each.run_filter_for_index(index):
            continue
        if is_rebuild and not each.RUN_ON_REBUILD:
            continue
        passes = each.host_passes
        if type(each).__name__ in _BY_AGGREGATES:
            samples = {host._aggregates_key: host for host in unknown}
            good = {key for key, h in samples.items() if passes(h, spec)}
            unknown = [h for h in unknown if h._aggregates_key in good]
        else:
            unknown = [host for host in unknown if passes(host, spec)]
    for host in unknown:
        host._passed = stamp
    return [host for host in hosts if host._passed == stamp]


def _what_changes_between_servers(spec: Any) -> tuple[Any, ...]:
    """The parts of a request that choosing a host rewrites."""
    group = field(spec, 'instance_group')
    numa = field(spec, 'numa_topology')
    return (
        frozenset(group.hosts)
        if group and group.policy == 'affinity'
        else None,
        # Fitting it to a host settles its page size.
        tuple(field(cell, 'pagesize') for cell in numa.cells)
        if numa
        else None,
    )


class WeightHandler(weights.HostWeightHandler):
    shortcuts = False

    def __init__(self) -> None:
        vars(self).update(vars(weights.HostWeightHandler()))

    def get_weighed_objects(
        self, weighers: Any, obj_list: Any, weighing_properties: Any
    ) -> Any:
        hosts = list(obj_list)
        if len(hosts) <= 1 or not _can_skip(self.shortcuts, hosts):
            return super().get_weighed_objects(
                weighers, hosts, weighing_properties
            )
        self._weigh_new(weighers, hosts, weighing_properties)
        raw_columns = zip(*(host._weights[0] for host in hosts))
        multiplier_columns = zip(*(host._weights[1] for host in hosts))
        totals = [0.0] * len(hosts)
        for weigher, raw, multipliers in zip(
            weighers, raw_columns, multiplier_columns
        ):
            scaled = base_weights.normalize(
                raw, weigher.minval, weigher.maxval
            )
            # In Nova's order of operations, so that ties stay ties.
            totals = list(
                map(
                    operator.add,
                    totals,
                    map(operator.mul, multipliers, scaled),
                )
            )
        weighed = list(map(self.object_class, hosts, totals))
        weighed.sort(key=operator.attrgetter('weight'), reverse=True)
        return weighed

    def _weigh_new(
        self, weighers: Sequence[Any], hosts: list[Any], spec: Any
    ) -> None:
        new = [host for host in hosts if host._weights is None]
        wrapped = [self.object_class(host, 0.0) for host in new]
        raw = [weigher.weigh_objects(wrapped, spec) for weigher in weighers]
        samples = {host._aggregates_key: host for host in new}
        multipliers = {
            key: [weigher.weight_multiplier(host) for weigher in weighers]
            for key, host in samples.items()
        }
        for position, host in enumerate(new):
            host._weights = (
                [column[position] for column in raw],
                multipliers[host._aggregates_key],
            )
