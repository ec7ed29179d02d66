"""What a claimed server takes from a host state, kept in the journal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nova import objects
from nova.scheduler.host_manager import HostState
from oslo_log import log as logging
from oslo_versionedobjects import exception as object_exc

from nova_saferaces.claims.request import field
from nova_saferaces.db import claim_journal

LOG = logging.getLogger(__name__)

_SIZES = ('vcpus', 'memory_mb', 'root_gb', 'ephemeral_gb')


def of(
    spec: objects.RequestSpec,
    candidate: Mapping[str, Any],
    numa_limits: objects.NUMATopologyLimits | None,
) -> dict[str, Any]:
    """`numa_limits` are what NUMATopologyFilter left on the chosen host."""
    demand = {name: getattr(spec.flavor, name) for name in _SIZES}
    if field(spec, 'is_bfv'):
        demand['root_gb'] = 0  # As its compute host will count it.
    numa = field(spec, 'numa_topology')
    pci = field(spec, 'pci_requests')
    if numa:
        demand['numa'] = numa.obj_to_primitive()
    if numa_limits:
        demand['numa_limits'] = numa_limits.obj_to_primitive()
    if pci and pci.requests:
        demand['pci'] = pci.obj_to_primitive()
        demand['mappings'] = candidate.get('mappings', {})
    return demand


def apply(
    facts: claim_journal.Facts, state: HostState, with_io_ops: bool
) -> None:
    """Have Nova consume it, as if this request had chosen the host."""
    demand = facts.demand
    spec = objects.RequestSpec(
        flavor=objects.Flavor(**{name: demand[name] for name in _SIZES}),
        numa_topology=_load(demand.get('numa')),
        pci_requests=_load(demand.get('pci')),
        requested_resources=[
            objects.RequestGroup(requester_id=name, provider_uuids=uuids)
            for name, uuids in demand.get('mappings', {}).items()
        ],
    )
    limits, io_ops, count = state.limits, state.num_io_ops, state.num_instances
    state.limits = {'numa_topology': _load(demand.get('numa_limits'))}
    state.consume_from_request(spec)
    state.limits = limits
    # A compute host reports no I/O for a move that is coming to it.
    if facts.is_move or not with_io_ops:
        state.num_io_ops = io_ops
    if facts.source == facts.host:
        state.num_instances = count


def _load(primitive: dict[str, Any] | None) -> objects.base.NovaObject | None:
    try:
        return primitive and objects.base.NovaObject.obj_from_primitive(
            primitive
        )
    except object_exc.IncompatibleObjectVersion as error:
        LOG.debug("Leaving out part of a newer Nova's claim: %s", error)
        return None
