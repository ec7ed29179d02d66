"""A filter handler that skips work whose result is known."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence, Set
import copy
import functools
import itertools
import logging

from nova import objects
from nova.scheduler import utils
from nova.scheduler.filters import BaseHostFilter

from nova_saferaces.claims.request import field
from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.fastpath.host_state import HostState
from nova_saferaces.scheduler.hosts import ranker

# Nova's handler logs here how many hosts each filter leaves.
_NOVAS_LOG = logging.getLogger('nova.filters')


class FilterHandler(ranker.FilterHandler):
    def get_filtered_objects(
        self,
        filters: Iterable[BaseHostFilter],
        objs: Iterable[HostState],
        spec_obj: objects.RequestSpec,
        index: int = 0,
    ) -> list[HostState] | None:
        filters, hosts = list(filters), list(objs)
        if not purity.are_cached(hosts):
            return super().get_filtered_objects(
                filters, hosts, spec_obj, index
            )
        passed, removed = _filter(filters, hosts, spec_obj, index)
        if not passed or _NOVAS_LOG.isEnabledFor(logging.DEBUG):
            # Only for Nova's usual log lines.
            replays = map(_replaying, filters, removed)
            super().get_filtered_objects(replays, hosts, spec_obj, index)
        return passed


def _replaying(
    host_filter: BaseHostFilter, removed: Set[HostState]
) -> BaseHostFilter:
    """A copy of a filter that repeats its verdicts without the work."""
    twin = copy.copy(host_filter)
    twin.filter_all = lambda hosts, _: [h for h in hosts if h not in removed]
    return twin


def _filter(
    filters: Sequence[BaseHostFilter],
    hosts: list[HostState],
    spec: objects.RequestSpec,
    index: int,
) -> tuple[list[HostState], list[set[HostState]]]:
    """The hosts that pass, and those that each filter removed."""

    def passes(each: BaseHostFilter, asked: list[HostState]) -> list[bool]:
        return [each.host_passes(host, spec) for host in asked]

    stamp = _what_changes_between_servers(spec)
    unknown = [host for host in hosts if host._passed != stamp]
    is_rebuild = utils.request_is_rebuild(spec)
    removed: list[set[HostState]] = []
    for each in filters:
        removed.append(set())
        if not each.run_filter_for_index(index):
            continue
        if is_rebuild and not each.RUN_ON_REBUILD:
            continue
        key = purity.key_for(each, spec)
        verdicts = purity.ask(functools.partial(passes, each), unknown, key)
        if not all(verdicts):
            passed = list(itertools.compress(unknown, verdicts))
            removed[-1], unknown = set(unknown).difference(passed), passed
    for host in unknown:
        host._passed = stamp
    if any(removed):
        hosts = [host for host in hosts if host._passed == stamp]
    return hosts, removed


def _what_changes_between_servers(spec: objects.RequestSpec) -> Hashable:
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
