"""A filter handler that skips work whose result is known, or not needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
import contextlib
import copy
import functools
import itertools

from nova import objects
from nova.scheduler.filters import BaseHostFilter

from nova_saferaces import threads
from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.fastpath import shortlist
from nova_saferaces.scheduler.fastpath.host_state import HostState
from nova_saferaces.scheduler.hosts import ranker

#: Set while only the best few hosts are wanted.
SHORTLIST: threads.Current[shortlist.Shortlist] = threads.Current()


class FilterHandler(ranker.FilterHandler):
    """Gives Nova's handler copies of the filters, which take shortcuts."""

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
        hosts, filters, spec = list(objs), list(filters), spec_obj
        stock = super().get_filtered_objects
        twins = [
            _doing(each, self._passing, each)
            if self._shortcuts.has_keys(each)
            else each
            for each in filters
        ]
        costly = [each for each in filters if purity.is_costly(each, spec)]
        best_of = SHORTLIST.get() if purity.are_cached(hosts) else None
        if costly and best_of and self._shortcuts.are_all_novas(filters):
            in_turn = [t for t, f in zip(twins, filters) if f not in costly]
            in_turn += [_doing(f, _all_or_none, f) for f in costly[:-1]]
            in_turn.append(_doing(costly[-1], best_of, costly))
            # One may fail on a host that the configured order keeps from it.
            with contextlib.suppress(Exception):
                return stock(in_turn, hosts, spec, index)
        return stock(twins, hosts, spec, index)

    def _passing(
        self,
        each: BaseHostFilter,
        hosts: list[HostState],
        spec: objects.RequestSpec,
    ) -> Iterable[HostState] | None:
        keys = self._shortcuts.keys(each, spec, hosts)
        if keys is None:
            return each.filter_all(hosts, spec)

        def verdicts(asked: list[HostState]) -> Iterable[bool]:
            passed = set(each.filter_all(asked, spec) or ())
            return map(passed.__contains__, asked)

        return itertools.compress(hosts, purity.ask(verdicts, hosts, keys))


def _doing(
    host_filter: BaseHostFilter, work: Callable[..., object], first: object
) -> BaseHostFilter:
    twin = copy.copy(host_filter)
    twin.filter_all = functools.partial(work, first)
    return twin


def _all_or_none(
    each: BaseHostFilter, hosts: list[HostState], spec: objects.RequestSpec
) -> list[HostState]:
    """So that the log names the filter that no host passes."""
    return hosts if any(each.host_passes(h, spec) for h in hosts) else []
