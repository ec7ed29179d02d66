"""Nova's HostManager, giving each request its own, current view."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Iterator
import contextlib
import threading
from typing import Any

from nova import objects
from nova.context import RequestContext
from nova.db.api import models
from nova.scheduler import host_manager
from nova.scheduler import weights
from oslo_config import cfg
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import conf
from nova_saferaces.compat import releases
from nova_saferaces.coordination import service_registry
from nova_saferaces.db import engine
from nova_saferaces.scheduler import aggregates
from nova_saferaces.scheduler import fastpath
from nova_saferaces.scheduler import interfaces
from nova_saferaces.scheduler import rankings
from nova_saferaces.scheduler.candidates import source as candidates
from nova_saferaces.scheduler.hosts import ranker
from nova_saferaces.scheduler.hosts import source as hosts

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_CELLS = models.CellMapping.__table__
_ALL_CELLS = sa.select(_CELLS).order_by(_CELLS.c.id)

# A site that overrides one of these does without the cache.
_BYPASSED_BY_CACHE = (
    'host_state_cls',
    '_get_computes_for_cells',
    '_get_host_states',
    '_get_instance_info',
    '_get_instances_by_host',
)


class HostManager(rankings.HostManager):
    def __init__(self) -> None:
        self.switches = switches = conf.Switches.read()
        self._follows_cells = switches.exhaustive_search
        self._watcher = (
            aggregates.Watcher() if switches.verify_aggregates else None
        )
        self._published: aggregates.View | None = None
        self._this_thread = threading.local()
        # Guards Nova's aggregate maps, while they follow the fanouts.
        self._aggregates_lock = threading.RLock()
        self._cell_rows: list[sa.Row] | None = None
        # Nova's constructor would fill its caches before the workers fork.
        self._loads_aggregates = self._tracks_instances = False
        super().__init__()
        self._choose_implementations(switches)

    def _choose_implementations(self, switches: conf.Switches) -> None:
        """The one place that decides between the plain and the fast path."""
        is_subclassed = type(self) is not HostManager
        self._judged = self._plugins()
        shortcuts = fastpath.Shortcuts(self._judged)
        #: Whether code other than Nova's own, unchanged, sees the hosts.
        self.runs_site_code = is_subclassed or bool(shortcuts.sites)
        uses_cache = switches.cache_hosts and all(
            getattr(type(self), name) is getattr(HostManager, name)
            for name in _BYPASSED_BY_CACHE
        )
        self.host_source: interfaces.HostSource = hosts.HostSource(
            self, self.runs_site_code
        )
        # A subclass may override how states are got, so it gets the cache's
        # only through `get_host_states_by_uuids`.
        self._state_source: interfaces.HostSource = (
            fastpath.HostSource(self, self.runs_site_code)
            if uses_cache
            else self.host_source
        )
        self.candidate_source: interfaces.CandidateSource = (
            fastpath.CandidateSource(self, switches)
            if CONF.saferaces.candidate_reuse
            else candidates.CandidateSource(self, switches)
        )
        self.ranker_class = ranker.Ranker
        self.filter_handler = rankings.FilterHandler()
        self.weight_handler = weights.HostWeightHandler()
        #: The classes that are asked about every host, if others are not.
        self.plain_plugins: list[str] = []
        if uses_cache and not is_subclassed:
            self.host_source = self._state_source
            self.ranker_class = fastpath.Ranker
            handlers = fastpath.Ranker.handlers(shortcuts)
            self.filter_handler, self.weight_handler = handlers
            self.plain_plugins = shortcuts.plain
        if self.plain_plugins:
            advice = service_registry.advice_on(self.plain_plugins)
            LOG.info('nova-saferaces: %s', advice)

    def _plugins(self) -> list[object]:
        return [*self.enabled_filters, *self.weighers]

    def notice_added_plugins(self) -> None:
        if self._plugins() != self._judged:
            self._choose_implementations(self.switches)

    def start(self) -> None:
        """Fill the caches. Runs in each worker, after it has forked."""
        self._loads_aggregates = not self._watcher
        # Nova's own filters need only UUIDs, and seldom. The fast path reads
        # those when asked, which is truer than Nova's copy of every server
        # and far smaller. The image weigher needs more of each.
        self._tracks_instances = (
            self.ranker_class is not fastpath.Ranker
            or self.runs_site_code
            or releases.weighs_images()
        )
        self.refresh_cells_caches()
        self._init_aggregates()
        if self.track_instance_changes:
            self._init_instance_info()

    def get_host_states_by_uuids(
        self,
        context: RequestContext,
        compute_uuids: Collection[str] | None,
        spec_obj: objects.RequestSpec,
    ) -> Iterable[host_manager.HostState]:
        with self.current_view():
            source = self._state_source
            return source.host_states(context, compute_uuids, spec_obj)

    # Cells and aggregates

    @contextlib.contextmanager
    def current_view(self) -> Iterator[aggregates.View | None]:
        """Check cells and aggregates once, for all this thread does within.

        There is no view if aggregates follow Nova's fanouts.
        """
        if hasattr(self._this_thread, 'view'):
            yield self._this_thread.view
            return
        self._this_thread.view = self._check_view()
        try:
            yield self._this_thread.view
        finally:
            del self._this_thread.view

    def _check_view(self) -> aggregates.View | None:
        cell_rows, view = engine.read_together(
            lambda: (
                engine.rows(_ALL_CELLS) if self._follows_cells else None,
                self._watcher.current() if self._watcher else None,
            )
        )
        if cell_rows != self._cell_rows:
            self.refresh_cells_caches()
            self._cell_rows = cell_rows
        if view and view is not self._published:
            self._publish(view)
        return view

    def _publish(self, view: aggregates.View) -> None:
        """Keep Nova's two maps true, for subclasses that read them."""
        ids: dict[str, set[int]] = collections.defaultdict(set)
        for host, members in view.by_host.items():
            ids[host] = {aggregate.id for aggregate in members}
        with self._aggregates_lock:
            self.aggs_by_id = dict(view.by_id)
            self.host_aggregates_map = ids
            self._published = view

    def _get_aggregates_info(self, host: str) -> list[objects.Aggregate]:
        if view := getattr(self._this_thread, 'view', None):
            return list(view.by_host.get(host, ()))
        with self._aggregates_lock:
            return list(super()._get_aggregates_info(host))

    def _init_aggregates(self) -> None:
        if self._loads_aggregates:
            with self._aggregates_lock:
                super()._init_aggregates()

    def update_aggregates(self, aggregates: list[objects.Aggregate]) -> None:
        if not self._watcher:
            with self._aggregates_lock:
                super().update_aggregates(aggregates)

    def delete_aggregate(self, aggregate: objects.Aggregate) -> None:
        if not self._watcher:
            with self._aggregates_lock:
                super().delete_aggregate(aggregate)

    # Instances

    def _init_instance_info(self, *args: Any, **kwargs: Any) -> None:
        if self._tracks_instances:
            super()._init_instance_info(*args, **kwargs)

    def update_instance_info(self, *args: Any, **kwargs: Any) -> None:
        if self._tracks_instances:
            super().update_instance_info(*args, **kwargs)

    def delete_instance_info(self, *args: Any, **kwargs: Any) -> None:
        if self._tracks_instances:
            super().delete_instance_info(*args, **kwargs)

    def sync_instance_info(self, *args: Any, **kwargs: Any) -> None:
        if self._tracks_instances:
            super().sync_instance_info(*args, **kwargs)

    def _get_instance_info(
        self, context: RequestContext, compute: objects.ComputeNode
    ) -> dict[str, objects.Instance]:
        shared = super()._get_instance_info(context, compute)
        return shared.copy() if self.switches.private_snapshots else shared
