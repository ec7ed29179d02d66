"""A filter handler that skips work whose result is known."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set
import copy
import functools
import itertools
import threading
from typing import Any

from nova.scheduler import filters
from nova.scheduler import utils

from nova_saferaces.claims.request import field
from nova_saferaces.scheduler.fastpath import purity

_last = threading.local()


def take_culprit() -> str | None:
    """The filter that last left this thread with no hosts, once."""
    return _last.__dict__.pop('culprit', None)


class FilterHandler(filters.HostFilterHandler):
    shortcuts = False

    def __init__(self) -> None:
        # Nova's constructor wants the package that the filters are in.
        self.__dict__.update(vars(filters.HostFilterHandler()))

    def get_filtered_objects(
        self, filters: Any, objs: Any, spec_obj: Any, index: int = 0
    ) -> Any:
        hosts = list(objs)
        if self.shortcuts and purity.allows_shortcuts(hosts):
            passed, removed = _filter(filters, hosts, spec_obj, index)
            if passed:
                return passed
            # For Nova's usual log lines.
            filters = list(map(_replaying, filters, removed))
        tried: list[Any] = []
        passed = super().get_filtered_objects(
            _recording(filters, tried), hosts, spec_obj, index
        )
        if hosts and not passed:
            _last.culprit = type(tried[-1]).__name__
        return passed


def _replaying(host_filter: Any, removed: Set[Any]) -> Any:
    """A copy of a filter that repeats its verdicts without the work."""
    twin = copy.copy(host_filter)
    twin.filter_all = lambda hosts, _: [h for h in hosts if h not in removed]
    return twin


def _recording(filters: Iterable[Any], tried: list[Any]) -> Iterator[Any]:
    for each in filters:
        tried.append(each)
        yield each


def _filter(
    filters: Sequence[Any], hosts: list[Any], spec: Any, index: int
) -> tuple[list[Any], list[set[Any]]]:
    """The hosts that pass, and those that each filter removed."""
    stamp = _what_changes_between_servers(spec)
    unknown = [host for host in hosts if host._passed != stamp]
    is_rebuild = utils.request_is_rebuild(spec)
    removed: list[set[Any]] = []
    for each in filters:
        removed.append(set())
        if not each.run_filter_for_index(index):
            continue
        if is_rebuild and not each.RUN_ON_REBUILD:
            continue
        verdicts = purity.ask(
            functools.partial(_passes, each, spec),
            unknown,
            purity.key_for(each, spec),
        )
        if not all(verdicts):
            passed = list(itertools.compress(unknown, verdicts))
            removed[-1], unknown = set(unknown).difference(passed), passed
    for host in unknown:
        host._passed = stamp
    if any(removed):
        hosts = [host for host in hosts if host._passed == stamp]
    return hosts, removed


def _passes(each: Any, spec: Any, hosts: list[Any]) -> list[Any]:
    return [each.host_passes(host, spec) for host in hosts]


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
