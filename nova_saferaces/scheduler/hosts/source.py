"""The hosts that one attempt has read, and how it gets copies to work on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nova_saferaces.scheduler.hosts import aggregates
from nova_saferaces.scheduler.hosts import host_state
from nova_saferaces.scheduler.hosts import instances


class Hosts:
    """What a host manager gave to this request."""

    #: By host name, where the states lack them.
    aggregates_of: Any = None

    def __init__(self, states: Iterable[Any]) -> None:
        #: By node UUID. Never changed.
        self.states = {state.uuid: state for state in states if state.uuid}
        self._by_name = {state.host: state for state in self.states.values()}

    def copy(self, state: Any, candidates: list[Any]) -> Any:
        return host_state.private_copy(state, candidates)

    def instances(
        self, host: str, only: frozenset[str] | None
    ) -> dict[str, Any]:
        """An InstanceSource."""
        return host_state.instances_of(self._by_name[host], only)


class SharedHosts(Hosts):
    """The cache's own states, which saves copying every host twice."""

    def __init__(
        self,
        states: dict[str, Any],
        view: aggregates.View,
        lists: instances.InstanceLists,
    ) -> None:
        # Nova leaves out the UUID of a node that has reported no usage.
        self.states = {u: state for u, state in states.items() if state.uuid}
        self.aggregates_of = view.by_host
        self._lists = lists

    def copy(self, state: Any, candidates: list[Any]) -> Any:
        twin = host_state.private_copy(state, candidates)
        shared = self.aggregates_of.get(state.host, ())
        twin.aggregates, twin._aggregates_key = list(shared), id(shared)
        return twin

    def instances(
        self, host: str, only: frozenset[str] | None
    ) -> dict[str, Any]:
        return self._lists.of(host, only)
