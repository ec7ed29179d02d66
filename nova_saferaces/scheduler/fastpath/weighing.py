"""A weight handler that skips work whose result is known."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
import itertools
import operator
from typing import NamedTuple

from nova import objects
from nova import weights as base_weights
from nova.scheduler import weights
from nova.scheduler.weights import BaseHostWeigher
from oslo_log import log as logging

from nova_saferaces.scheduler.fastpath import host_state
from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.fastpath.host_state import HostState

LOG = logging.getLogger(__name__)


class Column(NamedTuple):
    """One weigher's raw weight and multiplier for each host."""

    weigher: BaseHostWeigher
    raw: Sequence[float]
    multipliers: Sequence[float]

    def add_to(
        self, totals: list[float], low: float | None, high: float | None
    ) -> list[float]:
        """A bound that is None is the lowest or highest raw weight."""
        low = min(self.raw) if low is None else low
        high = max(self.raw) if high is None else high
        if low == high or not any(self.multipliers):
            return totals
        scaled = base_weights.normalize(self.raw, low, high)
        # In Nova's order of operations, so that ties stay ties.
        shares = map(operator.mul, self.multipliers, scaled)
        return list(map(operator.add, totals, shares))


class WeightHandler(weights.HostWeightHandler):
    def __init__(self, shortcuts: purity.Shortcuts) -> None:
        # Nova's constructor looks for weighers in its own class's package.
        self.__dict__.update(vars(weights.HostWeightHandler()))
        self._shortcuts = shortcuts

    def get_weighed_objects(
        self,
        weighers: Sequence[BaseHostWeigher],
        obj_list: Iterable[HostState],
        weighing_properties: objects.RequestSpec,
    ) -> list[weights.WeighedHost]:
        hosts, spec = list(obj_list), weighing_properties
        if len(hosts) <= 1 or not purity.are_cached(hosts):
            return super().get_weighed_objects(weighers, hosts, spec)
        remembers = self._shortcuts.are_all_novas(weighers)
        totals = [0.0] * len(hosts)
        for is_novas, run in itertools.groupby(
            weighers, self._shortcuts.is_novas
        ):
            if is_novas:
                for column in self.columns(list(run), hosts, spec, remembers):
                    totals = _add(totals, column, hosts)
                continue
            for weigher in run:  # It may read, change or sort its list.
                so_far = list(map(weights.WeighedHost, hosts, totals))
                column = self._sites_column(weigher, so_far, spec)
                hosts = [each.obj for each in so_far]
                totals = _add([each.weight for each in so_far], column, hosts)
        weighed = map(weights.WeighedHost, hosts, totals)
        return sorted(weighed, key=operator.attrgetter('weight'), reverse=True)

    def columns(
        self,
        weighers: Sequence[BaseHostWeigher],
        hosts: list[HostState],
        spec: objects.RequestSpec,
        remembers: bool = True,
    ) -> list[Column]:
        """Of Nova's own weighers. A host keeps its row until it changes."""
        if not weighers:
            return []
        new = [h for h in hosts if h._weights is None] if remembers else hosts
        wrapped = [weights.WeighedHost(host, 0.0) for host in new]
        raw = [self._raw(each, wrapped, new, spec) for each in weighers]
        multipliers = purity.ask(
            lambda asked: [
                tuple(each.weight_multiplier(host) for each in weighers)
                for host in asked
            ],
            new,
            purity.multiplier_keys(new),
        )
        for host, row, its in zip(new, zip(*raw), multipliers):
            host._weights = row + its
        found = list(zip(*map(operator.attrgetter('_weights'), hosts)))
        return list(map(Column, weighers, found, found[len(weighers) :]))

    def _raw(
        self,
        weigher: BaseHostWeigher,
        weighed: list[weights.WeighedHost],
        hosts: list[HostState],
        spec: objects.RequestSpec,
    ) -> list[float]:
        keys = self._shortcuts.keys(weigher, spec, hosts)
        return purity.ask(
            lambda asked: weigher.weigh_objects(asked, spec), weighed, keys
        )

    def _sites_column(
        self,
        weigher: BaseHostWeigher,
        weighed: list[weights.WeighedHost],
        spec: objects.RequestSpec,
    ) -> Column:
        hosts = [each.obj for each in weighed]
        raw = self._raw(weigher, weighed, hosts, spec)
        hosts = [each.obj for each in weighed]
        if keys := self._shortcuts.keys(weigher, spec, hosts):
            keys = list(zip(keys, host_state.identify(hosts, 'aggregates')))
        multipliers = purity.ask(
            lambda asked: map(weigher.weight_multiplier, asked), hosts, keys
        )
        return Column(weigher, raw, multipliers)


def _add(
    totals: list[float], column: Column, hosts: list[HostState]
) -> list[float]:
    weigher = column.weigher
    if LOG.isEnabledFor(logging.DEBUG):  # In place of what Nova would log.
        nodes = [(host.host, host.nodename) for host in hosts]
        by_node = dict(zip(nodes, zip(column.raw, column.multipliers)))
        name = type(weigher).__name__
        LOG.debug('%s: raw weights and multipliers %s', name, by_node)
    return column.add_to(totals, weigher.minval, weigher.maxval)
