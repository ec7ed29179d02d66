"""Ranks with Nova's own filters and weighers, but skips work that is known."""

from __future__ import annotations

import collections
from collections.abc import Iterator
import contextlib

from nova.scheduler.host_manager import HostState
from nova.scheduler.manager import SchedulerManager
from oslo_config import cfg

from nova_saferaces.claims.request import field
from nova_saferaces.compat import releases
from nova_saferaces.scheduler.fastpath import filtering
from nova_saferaces.scheduler.fastpath import host_source
from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.fastpath import shortlist
from nova_saferaces.scheduler.fastpath import weighing
from nova_saferaces.scheduler.hosts import ranker
from nova_saferaces.scheduler.hosts.copies import Draft

CONF = cfg.CONF


class Ranker(ranker.Ranker):
    def __init__(self, manager: SchedulerManager) -> None:
        super().__init__(manager)
        # A deque, so that only one thread can take them.
        self._last: collections.deque[dict] = collections.deque(maxlen=1)

    @staticmethod
    def handlers(
        shortcuts: purity.Shortcuts,
    ) -> tuple[filtering.FilterHandler, weighing.WeightHandler]:
        return (
            filtering.FilterHandler(shortcuts),
            weighing.WeightHandler(shortcuts),
        )

    @contextlib.contextmanager
    def working_copies(self, draft: Draft) -> Iterator[list[HostState]]:
        manager, spec = self._manager.host_manager, draft.spec
        with contextlib.ExitStack() as stack:
            # These weighers are slow, or fail, on hosts that filters remove.
            is_simple = draft.server_count == 1 and not (
                releases.weighs_images() or CONF.metrics.weight_setting
            )
            if is_simple:
                best_of = shortlist.Shortlist(
                    manager.weight_handler, manager.weighers, draft
                )
                stack.enter_context(filtering.SHORTLIST.set(best_of))
            destination = field(spec, 'requested_destination')
            if (
                not is_simple
                or manager.runs_site_code
                or field(spec, 'instance_group')
                or field(spec, 'numa_topology')
                or field(destination, 'allow_cross_cell_move')
            ):
                yield list(map(draft.copy_of, draft.offered))
            else:
                yield stack.enter_context(self._handed_on(draft))

    @contextlib.contextmanager
    def _handed_on(self, draft: Draft) -> Iterator[list[HostState]]:
        """In a burst, most of the last draft's copies and weights hold."""
        hosts, ours, last = draft.hosts, {}, {}
        view = isinstance(hosts, host_source.CachedHosts) and hosts.view
        options = (
            view,
            list(CONF.filter_scheduler.values()),
            CONF.metrics.weight_multiplier,
        )
        with contextlib.suppress(IndexError):
            last = self._last.pop()
        last = last if view and last.get(None) == options else {}
        for uuid, candidates in draft.offered.items():
            state = hosts.states[uuid]
            claims = draft.claims.get(state.host)
            twin, made_from = last.get(uuid, (None, None))
            if not claims and made_from is state and twin._weights:
                twin._offer(candidates, draft.instances)
            else:
                twin = draft.copy_of(uuid)
            ours[uuid] = twin, None if claims else state
        yield [twin for twin, _ in ours.values()]
        self._last.append({**ours, None: options})

    def _note_change(self, host: HostState) -> None:
        host._weights = None
