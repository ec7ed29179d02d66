"""A filter handler that skips work whose result is known, or not needed."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence, Set
import copy
import functools
import itertools
import logging

from nova import objects
from nova.scheduler.filters import BaseHostFilter

from nova_saferaces import threads
from nova_saferaces.claims.request import field
from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.fastpath import shortlist
from nova_saferaces.scheduler.fastpath.host_state import HostState
from nova_saferaces.scheduler.hosts import ranker

# Nova's handler logs here how many hosts each filter leaves.
_NOVAS_LOG = logging.getLogger('nova.filters')

#: Set while only the best few hosts are wanted.
SHORTLIST: threads.Current[shortlist.Shortlist] = threads.Current()


class FilterHandler(ranker.FilterHandler):
    def __init__(self, shortcuts: purity.Shortcuts) -> None:
        super().__init__()
        self._shortcuts = shortcuts

    def get_filtered_objects(
        self,
        filters: Iterable[BaseHostFilter],
        objs: Iterable[HostState],
        spec_obj: objects.RequestSpec,
        index: int = 0,
    ) -> list[HostState] | None:
        filters, hosts = list(filters), list(objs)
        if not purity.are_cached(hosts):
            stock = super().get_filtered_objects
            return stock(filters, hosts, spec_obj, index)
        if not self._shortcuts.are_all_novas(filters):
            # A site's code may change any host, so no verdict is remembered.
            twins = map(self._with_shortcut, filters)
            return super().get_filtered_objects(twins, hosts, spec_obj, index)
        passed, removed = self._filter(filters, hosts, spec_obj, index)
        if not passed or _NOVAS_LOG.isEnabledFor(logging.DEBUG):
            # Only for Nova's usual log lines.
            replays = map(_replaying, filters, removed)
            super().get_filtered_objects(replays, hosts, spec_obj, index)
        return passed

    def _with_shortcut(self, each: BaseHostFilter) -> BaseHostFilter:
        if not self._shortcuts.has_keys(each):
            return each
        twin = copy.copy(each)
        twin.filter_all = functools.partial(self._passing, each)
        return twin

    def _passing(
        self,
        each: BaseHostFilter,
        hosts: list[HostState],
        spec: objects.RequestSpec,
    ) -> list[HostState] | None:
        keys = None
        if purity.are_cached(hosts):  # A site's filter may give any objects.
            keys = self._shortcuts.keys(each, spec, hosts)
        if keys is None:
            return each.filter_all(hosts, spec)

        def verdicts(asked: list[HostState]) -> Iterable[bool]:
            passed = set(each.filter_all(asked, spec) or ())
            return map(passed.__contains__, asked)

        return list(
            itertools.compress(hosts, purity.ask(verdicts, hosts, keys))
        )

    def _filter(
        self,
        filters: Sequence[BaseHostFilter],
        hosts: list[HostState],
        spec: objects.RequestSpec,
        index: int,
    ) -> tuple[list[HostState], list[set[HostState]]]:
        """The hosts that pass, and those that each filter removed."""
        stamp = _what_changes_between_servers(spec)
        unknown = [host for host in hosts if host._passed != stamp]
        removed: list[set[HostState]] = [set() for _ in filters]
        best_of, costly = SHORTLIST.get(), []
        for each, its in zip(filters, removed):
            if best_of and purity.is_costly(each, spec):
                costly.append((each, its))
            elif unknown and each.run_filter_for_index(index):
                passed = list(self._passing(each, unknown, spec) or ())
                if len(passed) < len(unknown):
                    its.update(set(unknown).difference(passed))
                unknown = passed

        def passes_costly(host: HostState) -> bool:
            for each, its in costly:
                if not each.host_passes(host, spec):
                    its.add(host)
                    return False
            return True

        if best_of and costly:
            return best_of(unknown, passes_costly, spec), removed
        for host in unknown:
            host._passed = stamp
        return [host for host in hosts if host._passed == stamp], removed


def _replaying(
    host_filter: BaseHostFilter, removed: Set[HostState]
) -> BaseHostFilter:
    """A copy of a filter that repeats its verdicts without the work."""
    twin = copy.copy(host_filter)
    twin.filter_all = lambda hosts, _: [h for h in hosts if h not in removed]
    return twin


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
