"""Weighs first, so that costly filters are asked about only a few hosts.

Weights are scaled over the hosts that pass. So the shortlist has, beside the
best hosts that pass, one with each weigher's lowest and highest raw weight.
Nova then gives them the weights that they would have among all that pass.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
import dataclasses
import functools
import random

from nova import objects
from nova.scheduler.filters import BaseHostFilter
from nova.scheduler.weights import BaseHostWeigher
from oslo_config import cfg

from nova_saferaces.scheduler import rankings
from nova_saferaces.scheduler.fastpath import weighing
from nova_saferaces.scheduler.fastpath.host_state import HostState
from nova_saferaces.scheduler.hosts.copies import Draft

CONF = cfg.CONF

# A prediction is given up if none of about so many hosts passes, or a refusal
# would ask about every host twice.
_SAMPLE = 50


@dataclasses.dataclass
class Shortlist:
    handler: weighing.WeightHandler
    weighers: Sequence[BaseHostWeigher]
    draft: Draft

    def __call__(
        self,
        filters: Sequence[BaseHostFilter],
        hosts: list[HostState],
        spec: objects.RequestSpec,
    ) -> list[HostState]:
        """Some of the hosts that pass these filters, in their order."""

        @functools.lru_cache(None)
        def passes(host: HostState) -> bool:
            return all(each.host_passes(host, spec) for each in filters)

        rankings.current().is_shortlist = True
        kept = set()
        rows = list(range(len(hosts)))
        if CONF.filter_scheduler.shuffle_best_same_weighed_hosts:
            random.shuffle(rows)
        step = 1 + self.draft.may_overlook * len(hosts) // _SAMPLE
        if not any(map(passes, hosts[::step])):
            return []

        def bound(raw: Sequence[float], is_high: bool) -> float:
            ordered = sorted(rows, key=raw.__getitem__, reverse=is_high)
            row = next(row for row in ordered if passes(hosts[row]))
            kept.add(hosts[row])
            return raw[row]

        totals = [0.0] * len(hosts)
        for column in self.handler.columns(self.weighers, hosts, spec):
            low, high = column.weigher.minval, column.weigher.maxval
            if any(column.multipliers):
                low = bound(column.raw, False) if low is None else low
                high = bound(column.raw, True) if high is None else high
                totals = column.add_to(totals, low, high)
        rows.sort(key=totals.__getitem__, reverse=True)
        kept.update(self._best(map(hosts.__getitem__, rows), passes))
        return [host for host in hosts if host in kept]

    def _best(
        self, ranked: Iterable[HostState], passes: Callable[[HostState], bool]
    ) -> list[HostState]:
        """All that could be chosen, and enough alternates in their cells."""
        best: list[HostState] = []
        with_room: collections.Counter[str] = collections.Counter()
        cells = set()
        subset = CONF.filter_scheduler.host_subset_size
        enough = CONF.scheduler.max_attempts
        for host in ranked:
            cell, may_win = host.cell_uuid, len(best) < subset or not with_room
            is_alternate = cell in cells and with_room[cell] < enough
            if (may_win or is_alternate) and passes(host):
                best.append(host)
                cells.add(cell)
                if self.draft.room.first_fit(host.allocation_candidates):
                    with_room[cell] += 1
        return best
