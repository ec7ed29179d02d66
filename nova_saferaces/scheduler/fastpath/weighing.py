"""A weight handler that skips work whose result is known."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
import contextlib
import functools
import itertools
import operator
import threading

from nova import objects
from nova import weights as base_weights
from nova.scheduler import weights
from nova.scheduler.weights import BaseHostWeigher
from oslo_log import log as logging

from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.fastpath.host_state import HostState

LOG = logging.getLogger(__name__)

_RAW = operator.attrgetter('_weights')
_MULTIPLIERS = operator.attrgetter('_multipliers')

_this_thread = threading.local()


@contextlib.contextmanager
def in_rounds() -> Iterator[None]:
    """Within, each weighing updates this thread's last one where it can."""
    _this_thread.table = None
    try:
        yield
    finally:
        del _this_thread.table


class WeightHandler(weights.HostWeightHandler):
    def __init__(self) -> None:
        # Nova's constructor looks for weighers in its own class's package.
        self.__dict__.update(vars(weights.HostWeightHandler()))

    def get_weighed_objects(
        self,
        weighers: Sequence[BaseHostWeigher],
        obj_list: Iterable[HostState],
        weighing_properties: objects.RequestSpec,
    ) -> list[weights.WeighedHost]:
        hosts = list(obj_list)
        if len(hosts) <= 1 or not purity.are_cached(hosts):
            return super().get_weighed_objects(
                weighers, hosts, weighing_properties
            )
        changed = [host for host in hosts if host._weights is None]
        _weigh(weighers, changed, weighing_properties)
        if LOG.isEnabledFor(logging.DEBUG):
            _log_weights(weighers, hosts)
        table = getattr(_this_thread, 'table', None)
        if table and table.has_just(hosts):
            weighed = table.update(hosts, changed)
        else:
            table = _Table(weighers, hosts)
            weighed = table.weighed[:]
            if hasattr(_this_thread, 'table'):
                _this_thread.table = table
        weighed.sort(key=operator.attrgetter('weight'), reverse=True)
        return weighed


class _Column:
    """One weigher's raw weights and multipliers, a value for each host."""

    def __init__(
        self,
        weigher: BaseHostWeigher,
        raw: Iterable[float],
        multipliers: Iterable[float],
    ) -> None:
        self._weigher = weigher
        self._raw = list(raw)
        self._multipliers = list(multipliers)
        self._bounds = self._bounds_among(self._raw)

    @functools.cached_property
    def _counts(self) -> collections.Counter[float]:
        return collections.Counter(self._raw)

    def _bounds_among(self, raw: Iterable[float]) -> tuple[float, float]:
        low, high = self._weigher.minval, self._weigher.maxval
        return (
            min(raw) if low is None else low,
            max(raw) if high is None else high,
        )

    def change(self, row: int, value: float) -> bool:
        """Returns whether that rescales the other rows."""
        old, bounds = self._raw[row], self._bounds
        if value != old:
            self._counts.update({old: -1, value: 1})
            if not self._counts[old]:
                del self._counts[old]
            self._raw[row] = value
            self._bounds = self._bounds_among(self._counts)
        return self._bounds != bounds

    def add_to(self, totals: list[float], rows: slice) -> list[float]:
        if self._bounds[0] == self._bounds[1]:
            return totals
        scaled = base_weights.normalize(self._raw[rows], *self._bounds)
        # In Nova's order of operations, so that ties stay ties.
        shares = map(operator.mul, self._multipliers[rows], scaled)
        return list(map(operator.add, totals, shares))


class _Table:
    """The total weights of some hosts, kept true as a few of them change."""

    def __init__(
        self, weighers: Sequence[BaseHostWeigher], hosts: list[HostState]
    ) -> None:
        self._hosts = hosts
        rows = list(map(_RAW, hosts))
        multipliers = list(map(_MULTIPLIERS, hosts))
        distinct = dict(zip(map(id, multipliers), multipliers)).values()
        self._columns = {}
        for position, weigher in enumerate(weighers):
            pick = operator.itemgetter(position)
            if any(map(pick, distinct)):
                self._columns[position] = _Column(
                    weigher, map(pick, rows), map(pick, multipliers)
                )
        totals = self._totals(0, len(hosts))
        self.weighed = list(map(weights.WeighedHost, hosts, totals))

    @functools.cached_property
    def _row_of(self) -> dict[HostState, int]:
        return dict(zip(self._hosts, itertools.count()))

    def has_just(self, hosts: list[HostState]) -> bool:
        return len(hosts) == len(self._hosts) and all(
            map(self._row_of.__contains__, hosts)
        )

    def update(
        self, hosts: list[HostState], changed: list[HostState]
    ) -> list[weights.WeighedHost]:
        """The WeighedHosts, in the order of `hosts`."""
        rows = [self._row_of[host] for host in changed]
        rescaled = [
            column.change(row, _RAW(host)[position])
            for row, host in zip(rows, changed)
            for position, column in self._columns.items()
        ]
        spans = [(row, row + 1) for row in rows]
        for start, stop in [(0, len(hosts))] if any(rescaled) else spans:
            totals = self._totals(start, stop)
            for each, total in zip(self.weighed[start:stop], totals):
                each.weight = total
        order = map(self._row_of.__getitem__, hosts)
        return list(map(self.weighed.__getitem__, order))

    def _totals(self, start: int, stop: int) -> list[float]:
        totals = [0.0] * (stop - start)
        for column in self._columns.values():
            totals = column.add_to(totals, slice(start, stop))
        return totals


def _log_weights(
    weighers: Sequence[BaseHostWeigher], hosts: list[HostState]
) -> None:
    """In place of what Nova's handler would log."""
    for column, weigher in enumerate(weighers):
        by_node = {
            (host.host, host.nodename): (
                _RAW(host)[column],
                _MULTIPLIERS(host)[column],
            )
            for host in hosts
        }
        name = type(weigher).__name__
        LOG.debug('%s: raw weights and multipliers %s', name, by_node)


def _weigh(
    weighers: Sequence[BaseHostWeigher],
    hosts: list[HostState],
    spec: objects.RequestSpec,
) -> None:
    """Give each host its raw weights and its multipliers."""
    is_plain = purity.has_no_preferences(spec)
    unknown = []
    for host, multipliers in zip(hosts, _multipliers(weighers, hosts)):
        host._multipliers = multipliers
        if is_plain and host._plain_weights:
            host._weights = host._plain_weights[0]
        else:
            unknown.append(host)
    for host, row in zip(unknown, _raw_rows(weighers, unknown, spec)):
        host._weights = row
        if is_plain and host._plain_weights is not None:
            host._plain_weights[:] = [row]


def _raw_rows(
    weighers: Sequence[BaseHostWeigher],
    hosts: list[HostState],
    spec: objects.RequestSpec,
) -> Iterable[tuple[float, ...]]:
    def raw(weigher: BaseHostWeigher, asked: list[HostState]) -> list[float]:
        return weigher.weigh_objects(
            everyone if asked is hosts else wrap(asked), spec
        )

    def wrap(asked: list[HostState]) -> list[weights.WeighedHost]:
        return [weights.WeighedHost(host, 0.0) for host in asked]

    everyone = wrap(hosts)
    columns = [
        purity.ask(functools.partial(raw, w), hosts, purity.key_for(w, spec))
        for w in weighers
    ]
    return zip(*columns) if columns else itertools.repeat(())


def _multipliers(
    weighers: Sequence[BaseHostWeigher], hosts: list[HostState]
) -> list[list[float]]:
    def read(asked: list[HostState]) -> list[list[float]]:
        return [[w.weight_multiplier(h) for w in weighers] for h in asked]

    # Few hosts differ in their aggregates, and fewer in ones that matter.
    return purity.ask(
        lambda asked: purity.ask(read, asked, purity.multiplier_sources()),
        hosts,
        operator.attrgetter('_aggregates_key'),
    )
