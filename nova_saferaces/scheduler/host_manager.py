"""Nova's HostManager, giving each request its own, current view."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping
import contextlib
import threading
from typing import Any

from nova.db.api import models
from nova.scheduler import host_manager
import sqlalchemy as sa

from nova_saferaces import conf
from nova_saferaces.claims.request import field
from nova_saferaces.compat import releases
from nova_saferaces.db import engine
from nova_saferaces.scheduler import sharing
from nova_saferaces.scheduler.fastpath import filtering
from nova_saferaces.scheduler.fastpath import host_cache
from nova_saferaces.scheduler.fastpath import memory
from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.fastpath import weighing
from nova_saferaces.scheduler.hosts import aggregates
from nova_saferaces.scheduler.hosts import host_state
from nova_saferaces.scheduler.hosts import instances
from nova_saferaces.scheduler.hosts import source

_CELLS = models.CellMapping.__table__
_ALL_CELLS = sa.select(_CELLS).order_by(_CELLS.c.id)
# A site that overrides one of these does without the cache.
_BYPASSED_BY_CACHE = (
    'host_state_cls',
    '_get_computes_for_cells',
    '_get_host_states',
    '_get_instance_info',
)


class HostManager(host_manager.HostManager):
    def __init__(self) -> None:
        self._watcher = aggregates.Watcher()
        self._view_checks: sharing.Reading[Any] = sharing.Reading()
        self._published: aggregates.View | None = None
        self._pinned = threading.local()
        # Guards Nova's aggregate maps, while they follow the fanouts.
        self._aggregates_lock = threading.RLock()
        self._cache = host_cache.HostCache()
        self._cell_rows: list[Any] | None = None
        self._started = False
        super().__init__()
        self.filter_handler = filtering.FilterHandler()
        self.weight_handler = weighing.WeightHandler()

    def start(self) -> None:
        """Fill the caches. Runs in each worker, after it has forked."""
        self._started = True
        memory.collect_less_often()
        self.refresh_cells_caches()
        self._init_aggregates()
        if self.track_instance_changes:
            self._init_instance_info()

    @property
    def is_pure(self) -> bool:
        """Whether only Nova's own filters and weighers see the hosts.

        A site's subclass sees them too, and may do anything.
        """
        plugins = [*self.enabled_filters, *self.weighers]
        return type(self) is HostManager and purity.are_pure(plugins)

    @property
    def can_read_ahead(self) -> bool:
        """Whether a `read_hosts` in vain would cost little, and go unseen."""
        return self._can_take_shortcuts() and self._cache.is_prompt()

    @contextlib.contextmanager
    def current_view(
        self, since: float | None = None
    ) -> Iterator[aggregates.View | None]:
        """Check the database once for all that this thread does within.

        A check that another request began after `since` will do.
        """
        if hasattr(self._pinned, 'view'):
            yield self._pinned.view
            return
        view = self._view_checks.share(self._check_view, since)
        self._pinned.view = view
        try:
            yield view
        finally:
            del self._pinned.view

    def _check_view(self) -> aggregates.View | None:
        follows = conf.is_on('exhaustive_search')
        verifies = conf.is_on('verify_aggregates')
        cell_rows, view = engine.read_together(
            lambda: (
                engine.rows(_ALL_CELLS) if follows else self._cell_rows,
                self._watcher.current() if verifies else None,
            )
        )
        if cell_rows != self._cell_rows:
            self.refresh_cells_caches()
            self._cell_rows = cell_rows
        if view:
            self._publish(view)
        return view

    def read_hosts(
        self,
        context: Any,
        compute_uuids: Collection[str],
        spec: Any,
        since: float,
    ) -> source.Hosts:
        """As the cells had them at some time after `since`."""
        with self.current_view() as view:
            if view and self._settle_shortcuts():
                states, lists = self._read_cache(
                    context, compute_uuids, spec, since
                )
                return source.SharedHosts(states, view, lists)
            return source.Hosts(
                self.get_host_states_by_uuids(context, compute_uuids, spec)
            )

    def get_host_states_by_uuids(
        self,
        context: Any,
        compute_uuids: Collection[str] | None,
        spec_obj: Any,
    ) -> Any:
        shortcuts = self._settle_shortcuts()
        with self.current_view() as view:
            if not self._uses_cache():
                return super().get_host_states_by_uuids(
                    context, compute_uuids, spec_obj
                )
            shared, lists = self._read_cache(context, compute_uuids, spec_obj)
            states = list(map(host_state.private_copy, shared.values()))
            copies = host_state.Copies()
            for state in states:
                state.aggregates = self._get_aggregates_info(state.host)
                state._aggregates_key = (
                    id(view.by_host.get(state.host)) if view else state.host
                )
                host_state.set_instances(state, lists.of)
                if not shortcuts:
                    host_state.isolate(state, copies)
            return iter(states)

    def _read_cache(
        self,
        context: Any,
        compute_uuids: Collection[str] | None,
        spec: Any,
        since: float | None = None,
    ) -> tuple[dict[str, Any], instances.InstanceLists]:
        cells = self.cells_for(spec)
        states = self._cache.host_states(context, cells, compute_uuids, since)
        return states, instances.InstanceLists(
            context, cells, states.values(), self._reported_instances
        )

    def _can_take_shortcuts(self) -> bool:
        return self._uses_cache() and self.is_pure

    def _settle_shortcuts(self) -> bool:
        shortcuts = self._can_take_shortcuts()
        self.filter_handler.shortcuts = shortcuts
        self.weight_handler.shortcuts = shortcuts
        return shortcuts

    def _uses_cache(self) -> bool:
        return conf.is_on('cache_hosts') and all(
            getattr(type(self), name) is getattr(HostManager, name)
            for name in _BYPASSED_BY_CACHE
        )

    def cells_for(self, spec: Any) -> list[Any]:
        destination = field(spec, 'requested_destination')
        cell = field(destination, 'cell')
        if cell and not destination.allow_cross_cell_move:
            return [cell]
        return list(self.enabled_cells)

    # Aggregates

    def _init_aggregates(self) -> None:
        if self._started and not conf.is_on('verify_aggregates'):
            with self._aggregates_lock:
                super()._init_aggregates()

    def update_aggregates(self, aggregates: Any) -> None:
        if not conf.is_on('verify_aggregates'):
            with self._aggregates_lock:
                super().update_aggregates(aggregates)

    def delete_aggregate(self, aggregate: Any) -> None:
        if not conf.is_on('verify_aggregates'):
            with self._aggregates_lock:
                super().delete_aggregate(aggregate)

    def _get_aggregates_info(self, host: str) -> list[Any]:
        view = getattr(self._pinned, 'view', None)
        if view:
            return list(view.by_host.get(host, ()))
        with self._aggregates_lock:
            return list(super()._get_aggregates_info(host))

    def _publish(self, view: aggregates.View) -> None:
        """Keep Nova's two maps true, for subclasses that read them."""
        if view is self._published:
            return
        ids: dict[str, set[int]] = collections.defaultdict(set)
        for host, members in view.by_host.items():
            ids[host] = {aggregate.id for aggregate in members}
        with self._aggregates_lock:
            self.aggs_by_id = dict(view.by_id)
            self.host_aggregates_map = ids
            self._published = view

    # Instances

    def _tracks_instances(self) -> bool:
        # Nova's own filters need only UUIDs, and seldom: reading those when
        # asked is both truer and far smaller than a copy of every server.
        # The image weigher alone needs more of each.
        return self._started and (
            releases.weighs_images() or not self._can_take_shortcuts()
        )

    def _init_instance_info(self, computes_by_cell: Any = None) -> None:
        if self._tracks_instances():
            super()._init_instance_info(computes_by_cell)

    def update_instance_info(self, *args: Any, **kwargs: Any) -> None:
        if self._tracks_instances():
            super().update_instance_info(*args, **kwargs)

    def delete_instance_info(self, *args: Any, **kwargs: Any) -> None:
        if self._tracks_instances():
            super().delete_instance_info(*args, **kwargs)

    def sync_instance_info(self, *args: Any, **kwargs: Any) -> None:
        if self._tracks_instances():
            super().sync_instance_info(*args, **kwargs)

    def _reported_instances(self, host: str) -> Mapping[str, Any] | None:
        info = self._instance_info.get(host)
        # dict.copy is one step, which no update can interrupt.
        return (
            info['instances'].copy() if info and info.get('updated') else None
        )

    def _get_instance_info(self, context: Any, compute: Any) -> Any:
        shared = super()._get_instance_info(context, compute)
        return shared.copy() if conf.is_on('private_snapshots') else shared
