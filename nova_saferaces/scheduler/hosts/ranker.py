"""The plain ranker: Nova runs every filter and weigher on every host."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
import contextlib
import threading

from nova import objects
from nova.scheduler import filters as nova_filters
from nova.scheduler.host_manager import HostState
from nova.scheduler.manager import SchedulerManager

from nova_saferaces.scheduler.hosts.copies import Draft

_this_thread = threading.local()


class FilterHandler(nova_filters.HostFilterHandler):
    """Remembers which filter removed the last host, for the log."""

    def __init__(self) -> None:
        # Nova's constructor looks for filters in its own class's package.
        self.__dict__.update(vars(nova_filters.HostFilterHandler()))

    def get_filtered_objects(
        self,
        filters: Iterable[nova_filters.BaseHostFilter],
        objs: Iterable[HostState],
        spec_obj: objects.RequestSpec,
        index: int = 0,
    ) -> list[HostState] | None:
        def recording() -> Iterator[nova_filters.BaseHostFilter]:
            for each in filters:
                tried.append(type(each).__name__)
                yield each

        tried: list[str] = []
        hosts = list(objs)
        passed = super().get_filtered_objects(
            recording(), hosts, spec_obj, index
        )
        if hosts and not passed:
            _this_thread.emptied_by = tried[-1]
        return passed


class Ranker:
    def __init__(self, manager: SchedulerManager) -> None:
        self._manager = manager

    @contextlib.contextmanager
    def working_copies(self, draft: Draft) -> Iterator[list[HostState]]:
        yield list(map(draft.copy_of, draft.offered))

    def rank(
        self, spec: objects.RequestSpec, hosts: list[HostState], index: int
    ) -> list[HostState]:
        _this_thread.emptied_by = None
        return list(self._manager._get_sorted_hosts(spec, hosts, index))

    def consume(
        self,
        spec: objects.RequestSpec,
        chosen: HostState,
        hosts: list[HostState],
    ) -> None:
        uuid = spec.instance_uuid
        self._manager._consume_selected_host(chosen, spec, instance_uuid=uuid)
        # Group policies count by host, and in Nova its nodes share one list.
        for node in hosts if spec.instance_group else ():
            if node.host == chosen.host and node is not chosen:
                node.instances[uuid] = chosen.instances[uuid]
                self._note_change(node)

    def _note_change(self, host: HostState) -> None:
        """For a subclass that remembers what it worked out about a host."""


def emptying_filter() -> str | None:
    """The filter that left this thread's last `rank` with no hosts."""
    return _this_thread.emptied_by
