"""A filter handler that skips work whose result is known, or not needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
import contextlib
import functools
import itertools
import logging

from nova import filters as nova_filters
from nova import objects
from nova.scheduler.filters import BaseHostFilter

from nova_saferaces import threads
from nova_saferaces.scheduler import rankings
from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.fastpath import shortlist
from nova_saferaces.scheduler.fastpath.host_state import HostState

#: Set while only the best few hosts are wanted.
SHORTLIST: threads.Current[shortlist.Shortlist] = threads.Current()


class FilterHandler(rankings.FilterHandler):
    """Nova's handler lists the hosts after each filter, which takes longer
    than filtering. So it runs only when it has something to log."""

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
        costly = [each for each in filters if purity.is_costly(each, spec)]
        best_of = SHORTLIST.get() if purity.are_cached(hosts) else None
        if costly and best_of and self._shortcuts.are_all_novas(filters):
            in_turn = [each for each in filters if each not in costly]
            in_turn += [_doing(f, _all_or_none, f) for f in costly[:-1]]
            in_turn.append(_doing(costly[-1], best_of, costly))
            # One may fail on a host that the configured order keeps from it.
            with contextlib.suppress(Exception):
                return self._run(in_turn, hosts, spec, index)
        return self._run(filters, hosts, spec, index)

    def _run(
        self,
        filters: list[BaseHostFilter],
        hosts: list[HostState],
        spec: objects.RequestSpec,
        index: int,
    ) -> list[HostState] | None:
        novas = super().get_filtered_objects
        filters = [f for f in filters if f.run_filter_for_index(index)]
        if nova_filters.LOG.isEnabledFor(logging.DEBUG):
            live = [_doing(each, self._passing, each) for each in filters]
            return novas(live, hosts, spec, index)
        left, verdicts = hosts, []
        counts = rankings.current().left = []
        for each in filters:
            passed = self._passing(each, list(left), spec)
            verdicts.append(None if passed is None else list(passed))
            if not (left := verdicts[-1] or []):
                known = map(_repeating, filters, verdicts)
                return novas(known, hosts, spec, index)
            counts.append((each.__class__.__name__, len(left)))
        return left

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
    each: BaseHostFilter, work: Callable[..., object], first: object
) -> BaseHostFilter:
    return rankings.StandIn(each, functools.partial(work, first))


def _repeating(each: BaseHostFilter, verdict: object) -> BaseHostFilter:
    return _doing(each, lambda known, *_: known, verdict)


def _all_or_none(
    each: BaseHostFilter, hosts: list[HostState], spec: objects.RequestSpec
) -> list[HostState]:
    """So that the log names the filter that no host passes."""
    return hosts if any(each.host_passes(h, spec) for h in hosts) else []
