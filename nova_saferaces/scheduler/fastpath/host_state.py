"""A HostState that is cheap to copy, so that no two requests share one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
import copy
import operator
from typing import Any

from nova import objects
from nova.pci import stats
from nova.scheduler import host_manager

from nova_saferaces.claims.request import field
from nova_saferaces.scheduler.candidates.offers import AllocationRequest
from nova_saferaces.scheduler.hosts import copies


class HostState(host_manager.HostState):
    """Loads its instances, and copies what it shares, on first use.

    All that it adds is private, since ComputeCapabilitiesFilter takes any
    attribute's name for a capability.
    """

    numa_topology: objects.NUMATopology | None
    pci_stats: stats.PciDeviceStats | None
    limits: dict[str, object]

    # Worked out by weighing, and dropped when the host changes.
    _weights: Sequence[float] | None = None

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401
        known = self.__dict__
        if name == 'instances' and '_instance_source' in known:
            known[name] = known['_instance_source'](self.host)
        elif name not in known.get('_shared', ()):
            raise AttributeError(name)
        elif name == 'aggregates':  # As in Nova, hosts share the objects.
            shared = self._shared[name]
            known[name] = [copy.deepcopy(a, self._memo) for a in shared]
        else:
            own = known.setdefault('_own_memo', copies.Memo())
            known[name] = copy.deepcopy(self._shared[name], own)
        return known[name]

    def consume_from_request(self, spec_obj: objects.RequestSpec) -> None:
        self._weights = None
        if spec_obj.numa_topology or field(spec_obj.pci_requests, 'requests'):
            # Nova changes these two in place.
            self.numa_topology, self.pci_stats = copy.deepcopy(
                (self.numa_topology, self.pci_stats)
            )
        super().consume_from_request(spec_obj)

    def _copy(self) -> HostState:
        twin = HostState.__new__(HostState)
        twin.__dict__ = self.__dict__.copy()
        return twin

    def _offer(
        self,
        candidates: list[AllocationRequest],
        instances: copies.InstanceSource,
    ) -> None:
        """Renew, for a new draft, what Nova's own filters write on."""
        self.__dict__.pop('instances', None)
        self._instance_source = instances
        self.limits, self.allocation_candidates = dict(self.limits), candidates

    def _peek(self, name: str) -> Any:  # noqa: ANN401
        """For a reader that changes nothing, and so needs no copy."""
        known = self.__dict__
        return known[name] if name in known else known['_shared'][name]

    def _isolate(self, memo: copies.Memo) -> None:
        """Make a copy safe from any filter, and not just from Nova's."""
        known = self.__dict__
        shared = dict(known.get('_shared', ()))
        for name in known.keys() & copies.MUTABLE:
            shared[name] = known.pop(name)
        known.pop('_own_memo', None)
        known.update(_shared=shared, _memo=memo)
        self.service = host_manager.ReadOnlyDict(known['service'].data)


def identify(hosts: Sequence[HostState], name: str) -> Iterable[Hashable]:
    """Equal only for hosts on which that attribute is equal."""
    if name == 'aggregates':
        return [tuple(map(id, host._peek(name))) for host in hosts]
    # A filter may have parsed cpu_info.
    if name in (*copies.MUTABLE, 'cpu_info'):
        return [id(host._peek(name)) for host in hosts]
    if name in ('instances', 'limits', 'service'):
        return hosts
    return map(operator.attrgetter(name), hosts)
