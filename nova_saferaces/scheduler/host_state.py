"""A HostState that is cheap to copy, so that no request shares one."""

from __future__ import annotations

from collections.abc import Callable
import copy
from typing import Any

from nova.scheduler import host_manager

# What a filter could change in place. `instances` is handled apart.
_MUTABLE = (
    'aggregates',
    'allocation_candidates',
    'metrics',
    'numa_topology',
    'pci_stats',
    'stats',
    'supported_instances',
)

#: Given a host's name, returns a new dict of its instances by UUID.
InstanceSource = Callable[[str], dict[str, Any]]


class HostState(host_manager.HostState):
    """Loads its instances, and copies what it shares, on first use.

    Our own attributes are all private, since ComputeCapabilitiesFilter takes
    any attribute's name for a capability.
    """

    #: Equal for hosts that are in the same aggregates.
    _aggregates_key: Any = None
    #: What `ranking` has worked out since the host last changed.
    _passed: Any = None
    _weights: Any = None

    def __getattr__(self, name: str) -> Any:
        known = self.__dict__
        if name == 'instances' and '_instance_source' in known:
            known[name] = known['_instance_source'](self.host)
        elif name in known.get('_shared', ()):
            known[name] = copy.deepcopy(known['_shared'][name], self._copies)
        else:
            raise AttributeError(name)
        return known[name]

    def consume_from_request(self, spec_obj: Any) -> Any:
        self._passed = self._weights = None
        if spec_obj.numa_topology or spec_obj.pci_requests:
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
    attributes['limits'] = {}
    attributes['allocation_candidates'] = candidates or []
    if 'instances' in attributes:
        attributes['instances'] = dict(attributes['instances'])
    return twin


def isolate(state: Any, copies: dict[int, Any]) -> None:
    """Make a private copy safe from any filter.

    Hosts given the same `copies` go on sharing their aggregates.
    """
    if type(state) is HostState:
        attributes = state.__dict__
        shared = dict(attributes.get('_shared', ()))
        for name in attributes.keys() & _MUTABLE:
            shared[name] = attributes.pop(name)
        attributes.update(_shared=shared, _copies=copies)
    else:
        state.aggregates = copy.deepcopy(state.aggregates, copies)


def set_instances(state: Any, source: InstanceSource) -> None:
    if type(state) is HostState:
        state.__dict__.pop('instances', None)
        state._instance_source = source
    else:
        state.instances = source(state.host)


def _eager_copy(state: Any, candidates: list[Any]) -> Any:
    twin = copy.copy(state)
    twin.limits = dict(state.limits)
    twin.instances = dict(state.instances)
    twin.allocation_candidates = copy.deepcopy(candidates)
    twin.numa_topology, twin.pci_stats = copy.deepcopy(
        (state.numa_topology, state.pci_stats)
    )
    return twin
