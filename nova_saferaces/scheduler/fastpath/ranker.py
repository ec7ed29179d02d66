"""Ranks with Nova's own filters and weighers, but skips work that is known."""

from __future__ import annotations

import collections
from collections.abc import Iterator
import contextlib

from nova.scheduler.host_manager import HostState
from nova.scheduler.manager import SchedulerManager

from nova_saferaces.scheduler.fastpath import filtering
from nova_saferaces.scheduler.fastpath import host_source
from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.fastpath import weighing
from nova_saferaces.scheduler.hosts import ranker
from nova_saferaces.scheduler.hosts.copies import Draft


class Ranker(ranker.Ranker):
    filter_handler_class = filtering.FilterHandler
    weight_handler_class = weighing.WeightHandler

    def __init__(self, manager: SchedulerManager) -> None:
        super().__init__(manager)
        # A deque, so that only one thread can take them.
        self._last: collections.deque[_Copies] = collections.deque(maxlen=1)

    @contextlib.contextmanager
    def working_copies(self, draft: Draft) -> Iterator[list[HostState]]:
        """Takes over the last draft's copies, with their weights."""
        hosts = draft.hosts
        with weighing.in_rounds():
            if not (
                isinstance(hosts, host_source.CachedHosts)
                and hosts.view
                # Each further server would leave its marks on the copies.
                and draft.server_count == 1
                and purity.has_no_preferences(draft.spec)
            ):
                yield list(map(draft.copy_of, draft.offered))
                return
            ours, kept = _Copies(draft, hosts), {}
            with contextlib.suppress(IndexError):
                kept = self._last.pop().unchanged_in(ours)
            for uuid, candidates in draft.offered.items():
                if twin := kept.get(uuid):
                    twin._offer(candidates, draft.instances)
                ours.by_node[uuid] = twin or draft.copy_of(uuid)
            yield list(ours.by_node.values())
            self._last.append(ours)

    def _note_change(self, host: HostState) -> None:
        host._passed = host._weights = None


class _Copies:
    """One draft's working copies, and all that their weights depend on."""

    def __init__(self, draft: Draft, hosts: host_source.CachedHosts) -> None:
        self.by_node: dict[str, HostState] = {}
        self._states, self._view = hosts.states, hosts.view
        self._options = purity.weigher_options()
        self._claims = {
            host: [(entry.id, draft.counts_io_ops) for entry in entries]
            for host, entries in draft.claims.items()
        }

    def unchanged_in(self, later: _Copies) -> dict[str, HostState]:
        """The copies that would be made, and weighed, just the same again."""
        if self._view is not later._view or self._options != later._options:
            return {}
        changed = {
            host
            for host in self._claims.keys() | later._claims.keys()
            if self._claims.get(host) != later._claims.get(host)
        }
        return {
            uuid: twin
            for uuid, twin in self.by_node.items()
            if twin._weights is not None
            and twin.host not in changed
            and self._states[uuid] is later._states.get(uuid)
        }
