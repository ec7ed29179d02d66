"""A HostState that is cheap to copy, so that no two requests share one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
import copy
import datetime
from typing import Any

from nova import objects
from nova.pci import stats
from nova.scheduler import host_manager

from nova_saferaces.claims.request import field
from nova_saferaces.scheduler.candidates.offers import AllocationRequest
from nova_saferaces.scheduler.hosts import copies

# What a site's filter could change in place. `instances` is never shared.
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


class HostState(host_manager.HostState):
    """Loads its instances, and copies what it shares, on first use.

    All that it adds is private, since ComputeCapabilitiesFilter takes any
    attribute's name for a capability.
    """

    numa_topology: objects.NUMATopology | None
    pci_stats: stats.PciDeviceStats | None

    #: Equal for hosts that are in the same aggregates.
    _aggregates_key: Hashable = None
    #: Equal for hosts that can run the same images.
    _platform: Hashable = None
    #: When its service last reported; None if that is disabled or forced down.
    _heartbeat: datetime.datetime | None = None

    # Worked out by filtering and weighing, and dropped when the host changes.
    _passed: Hashable = None
    _weights: Sequence[float] | None = None
    _multipliers: Sequence[float] | None = None
    #: Shared by all unchanged copies of a cached state: empty, or the one
    #: `_weights` that every request without preferences would get.
    _plain_weights: list[Sequence[float]] | None = None

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401
        known = self.__dict__
        if name == 'instances' and '_instance_source' in known:
            known[name] = known['_instance_source'](self.host)
        elif name in known.get('_shared', ()):
            # Hosts that have no metrics share one list. Their copies must not.
            memo = None if name == 'metrics' else self._memo
            known[name] = copy.deepcopy(known['_shared'][name], memo)
        else:
            raise AttributeError(name)
        return known[name]

    def consume_from_request(self, spec_obj: objects.RequestSpec) -> None:
        self._passed = self._weights = self._plain_weights = None
        if spec_obj.numa_topology or field(spec_obj.pci_requests, 'requests'):
            # Nova changes these two in place.
            self.numa_topology, self.pci_stats = copy.deepcopy(
                (self.numa_topology, self.pci_stats)
            )
        super().consume_from_request(spec_obj)

    def _copy(self) -> HostState:
        twin = HostState.__new__(HostState)
        twin.__dict__ = self.__dict__.copy()
        twin._first_limits = self.limits
        return twin

    def _offer(
        self,
        candidates: list[AllocationRequest],
        instances: copies.InstanceSource,
    ) -> None:
        """Renew, for a new draft, all that Nova's own filters write on."""
        known = self.__dict__
        known.pop('instances', None)
        known['_instance_source'] = instances
        known['_passed'] = None
        known['limits'] = dict(known['_first_limits'])
        known['allocation_candidates'] = candidates

    def _isolate(self, memo: copies.Memo) -> None:
        """Make a copy safe from any filter, and not just from Nova's."""
        known = self.__dict__
        shared = dict(known.get('_shared', ()))
        for name in known.keys() & _MUTABLE:
            shared[name] = known.pop(name)
        known.update(_shared=shared, _memo=memo)
        self.service = host_manager.ReadOnlyDict(known['service'].data)

    def _set_service(self, service: host_manager.ReadOnlyDict) -> None:
        self.service = service
        is_off = service['disabled'] or service['forced_down']
        self._heartbeat = None if is_off else service['last_seen_up']
