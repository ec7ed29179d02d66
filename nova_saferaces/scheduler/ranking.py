"""Filter and weight handlers that skip work whose result is known.

The shortcuts apply only when every enabled filter and weigher is one of
Nova's that `purity` lists, and debug logging is off. In any other case
Nova's own handlers do all the work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
import functools
import itertools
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
from nova_saferaces.scheduler import purity

_last = threading.local()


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
        self.__dict__.update(vars(filters.HostFilterHandler()))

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
        verdicts = _ask(
            functools.partial(_passes, each, spec),
            unknown,
            purity.key_for(each, spec),
        )
        unknown = list(itertools.compress(unknown, verdicts))
    for host in unknown:
        host._passed = stamp
    return [host for host in hosts if host._passed == stamp]


def _passes(each: Any, spec: Any, hosts: list[Any]) -> list[Any]:
    return [each.host_passes(host, spec) for host in hosts]


def _ask(
    question: Callable[[list[Any]], list[Any]],
    hosts: list[Any],
    key: purity.Key,
) -> list[Any]:
    """Each host's answer, from asking about one host for each key."""
    if key is None:
        return question(hosts)
    keys = list(map(key, hosts))
    samples = dict(zip(keys, hosts))
    answers = dict(zip(samples, question(list(samples.values()))))
    return list(map(answers.__getitem__, keys))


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
        self.__dict__.update(vars(weights.HostWeightHandler()))

    def get_weighed_objects(
        self, weighers: Any, obj_list: Any, weighing_properties: Any
    ) -> Any:
        hosts = list(obj_list)
        if len(hosts) <= 1 or not _can_skip(self.shortcuts, hosts):
            return super().get_weighed_objects(
                weighers, hosts, weighing_properties
            )
        new = [host for host in hosts if host._weights is None]
        if new:
            self._weigh(weighers, new, weighing_properties)
        raw_columns = zip(*[host._weights for host in hosts])
        totals = [0.0] * len(hosts)
        for position, raw in enumerate(raw_columns):
            weigher = weighers[position]
            scaled = list(
                base_weights.normalize(raw, weigher.minval, weigher.maxval)
            )
            if any(scaled):
                # In Nova's order of operations, so that ties stay ties.
                totals = [
                    total + host._multipliers[position] * weight
                    for total, host, weight in zip(totals, hosts, scaled)
                ]
        weighed = list(map(self.object_class, hosts, totals))
        weighed.sort(key=operator.attrgetter('weight'), reverse=True)
        return weighed

    def _weigh(
        self, weighers: Sequence[Any], hosts: list[Any], spec: Any
    ) -> None:
        is_plain = purity.has_no_preferences(spec)
        unknown = []
        for host, multipliers in zip(hosts, _multipliers(weighers, hosts)):
            host._multipliers = multipliers
            if is_plain and host._plain_weights:
                host._weights = host._plain_weights[0]
            else:
                unknown.append(host)
        for host, row in zip(unknown, self._raw_rows(weighers, unknown, spec)):
            host._weights = row
            if is_plain and host._plain_weights is not None:
                host._plain_weights[:] = [row]

    def _raw_rows(
        self, weighers: Sequence[Any], hosts: list[Any], spec: Any
    ) -> Iterable[tuple[float, ...]]:
        def raw(weigher: Any, asked: list[Any]) -> Any:
            return weigher.weigh_objects(
                everyone if asked is hosts else wrap(asked), spec
            )

        def wrap(asked: list[Any]) -> list[Any]:
            return [self.object_class(host, 0.0) for host in asked]

        everyone = wrap(hosts)
        columns = [
            _ask(functools.partial(raw, w), hosts, purity.key_for(w, spec))
            for w in weighers
        ]
        return zip(*columns) if columns else itertools.repeat(())


def _multipliers(weighers: Sequence[Any], hosts: list[Any]) -> list[Any]:
    def read(asked: list[Any]) -> list[Any]:
        return [[w.weight_multiplier(h) for w in weighers] for h in asked]

    # Few hosts differ in their aggregates, and fewer in ones that matter.
    return _ask(
        lambda asked: _ask(read, asked, purity.multiplier_sources),
        hosts,
        operator.attrgetter('_aggregates_key'),
    )
