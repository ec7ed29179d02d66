"""The plain ranker: Nova runs every filter and weigher on every host."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib

from nova import objects
from nova.scheduler.host_manager import HostState
from nova.scheduler.manager import SchedulerManager

from nova_saferaces.scheduler.hosts.copies import Draft


class Ranker:
    def __init__(self, manager: SchedulerManager) -> None:
        self._manager = manager

    @contextlib.contextmanager
    def working_copies(self, draft: Draft) -> Iterator[list[HostState]]:
        yield list(map(draft.copy_of, draft.offered))

    def rank(
        self, spec: objects.RequestSpec, hosts: list[HostState], index: int
    ) -> list[HostState]:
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
