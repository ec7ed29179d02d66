"""Ranks with Nova's own filters and weighers, but skips work that is known."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib

from nova.scheduler.host_manager import HostState
from oslo_config import cfg

from nova_saferaces.compat import releases
from nova_saferaces.scheduler.fastpath import filtering
from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.fastpath import shortlist
from nova_saferaces.scheduler.fastpath import weighing
from nova_saferaces.scheduler.hosts import ranker
from nova_saferaces.scheduler.hosts.copies import Draft


class Ranker(ranker.Ranker):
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
        manager, best_of = self._manager.host_manager, None
        # These two weighers are slow, or fail, on hosts that filters remove.
        if draft.server_count == 1 and not (
            releases.weighs_images() or cfg.CONF.metrics.weight_setting
        ):
            best_of = shortlist.Shortlist(
                manager.weight_handler, manager.weighers, draft.room
            )
        with filtering.SHORTLIST.set(best_of):
            yield list(map(draft.copy_of, draft.offered))

    def _note_change(self, host: HostState) -> None:
        host._passed = host._weights = None
