"""A HostState that is cheap to copy, so that no two requests share one."""

from __future__ import annotations

import copy
from typing import Any, Callable, Dict, FrozenSet, Optional

from nova.scheduler import host_manager

from nova_saferaces.claims.request import field

# What a filter could change in place. `instances` is handled apart.
_MUTABLE = (
    'aggregates',
    'allocation_candidates',
    'host_ip',
    'metrics',
    'numa_topology',
    'pci_stats',
    'stats',
    'supported_instances',
)

#: Given a host's name, returns a new dict of its instances by UUID. Given
#: UUIDs too, it may leave out all others.
InstanceSource = Callable[[str, Optional[FrozenSet[str]]], Dict[str, Any]]


class Copies(Dict[int, Any]):
    """The memo of `copy.deepcopy`, kept for a whole request."""

    def __deepcopy__(self, memo: Any) -> Copies:
        return self  # A filter may copy a HostState, which refers to us.


class HostState(host_manager.HostState):
    """Loads its instances, and copies what it shares, on first use.

    Our own attributes are all private, since ComputeCapabilitiesFilter takes
    any attribute's name for a capability.
    """

    numa_topology: Any
    pci_stats: Any
    #: Equal for hosts that are in the same aggregates.
    _aggregates_key: Any = None
    #: Equal for hosts that can run the same images.
    _platform: Any = None
    #: When its service last reported; None if that is off.
    _heartbeat: Any = None
    #: What was worked out for it since the host last changed.
    _passed: Any = None
    _weights: Any = None
    _multipliers: Any = None
    #: Shared by all unchanged copies of a cached state: empty, or the one
    #: row of `_weights` that every request without preferences would get.
    _plain_weights: list[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        known = self.__dict__
        if name == 'instances' and '_instance_source' in known:
            known[name] = known['_instance_source'](self.host, None)
        elif name in known.get('_shared', ()):
            # Hosts that have no metrics share one list, but no copy of it.
            memo = None if name == 'metrics' else self._copies
            known[name] = copy.deepcopy(known['_shared'][name], memo)
        else:
            raise AttributeError(name)
        return known[name]

    def consume_from_request(self, spec_obj: Any) -> Any:
        self._passed = self._weights = self._plain_weights = None
        if spec_obj.numa_topology or field(spec_obj.pci_requests, 'requests'):
            # Nova changes these two in place.
            self.numa_topology, self.pci_stats = copy.deepcopy(
                (self.numa_topology, self.pci_stats)
            )
        return super().consume_from_request(spec_obj)


def private_copy(state: Any, candidates: list[Any] | None = None) -> Any:
    """A copy that Nova's own filters and weighers can do no harm with."""
    if type(state) is not HostState:
        return _eager_copy(state, candidates or [])
    twin = HostState.__new__(HostState)
    twin.__dict__ = attributes = state.__dict__.copy()
    attributes['limits'] = dict(attributes['limits'])
    attributes['allocation_candidates'] = candidates or []
    if 'instances' in attributes:
        attributes['instances'] = dict(attributes['instances'])
    return twin


def clear_marks(
    twin: Any, state: Any, candidates: list[Any], source: InstanceSource
) -> None:
    """Undo all that Nova's own filters may have written on a copy."""
    attributes = twin.__dict__
    attributes.pop('instances', None)
    attributes['_instance_source'] = source
    attributes['_passed'] = None
    attributes['limits'] = dict(state.limits)
    attributes['allocation_candidates'] = candidates


def isolate(state: Any, copies: Copies) -> None:
    """Make a private copy safe from any filter.

    Hosts given the same `copies` go on sharing their aggregates.
    """
    if type(state) is HostState:
        attributes = state.__dict__
        shared = dict(attributes.get('_shared', ()))
        for name in attributes.keys() & _MUTABLE:
            shared[name] = attributes.pop(name)
        attributes.update(_shared=shared, _copies=copies)
        state.service = host_manager.ReadOnlyDict(state.service.data)
    else:
        state.aggregates = copy.deepcopy(state.aggregates, copies)


def is_ranked(state: Any) -> bool:
    """Whether it has been weighed, and has not changed since."""
    return type(state) is HostState and state._weights is not None


def set_service(state: Any, service: Any) -> None:
    state.service = service
    is_off = service['disabled'] or service['forced_down']
    state._heartbeat = None if is_off else service['last_seen_up']


def set_instances(state: Any, source: InstanceSource) -> None:
    if type(state) is HostState:
        state.__dict__.pop('instances', None)
        state._instance_source = source
    else:
        state.instances = source(state.host, None)


def instances_of(state: Any, only: frozenset[str] | None) -> dict[str, Any]:
    """As an InstanceSource, for one state."""
    if type(state) is HostState and 'instances' not in state.__dict__:
        return dict(state._instance_source(state.host, only))
    return dict(state.instances)


def _eager_copy(state: Any, candidates: list[Any]) -> Any:
    twin = copy.copy(state)
    twin.limits = dict(state.limits)
    twin.instances = dict(state.instances)
    twin.allocation_candidates = copy.deepcopy(candidates)
    twin.numa_topology, twin.pci_stats = copy.deepcopy(
        (state.numa_topology, state.pci_stats)
    )
    return twin
