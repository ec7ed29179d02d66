"""What a claimed server takes from a host state, kept in the journal."""

from __future__ import annotations

from typing import Any

from nova import objects

from nova_saferaces.claims.request import field

_SIZES = ('vcpus', 'memory_mb', 'root_gb', 'ephemeral_gb')


def of(spec: Any, candidate: Any) -> dict[str, Any]:
    demand = {name: getattr(spec.flavor, name) for name in _SIZES}
    numa = field(spec, 'numa_topology')
    pci = field(spec, 'pci_requests')
    if numa:
        demand['numa'] = numa.obj_to_primitive()
    if pci and pci.requests:
        demand['pci'] = pci.obj_to_primitive()
        demand['mappings'] = candidate['mappings']
    return demand


def apply(demand: dict[str, Any], state: Any) -> None:
    """Have Nova consume it, as if this request had chosen the host."""

    def load(name: str) -> Any:
        if name not in demand:
            return None
        return objects.base.NovaObject.obj_from_primitive(demand[name])

    state.consume_from_request(
        objects.RequestSpec(
            flavor=objects.Flavor(**{name: demand[name] for name in _SIZES}),
            numa_topology=load('numa'),
            pci_requests=load('pci'),
            requested_resources=[
                objects.RequestGroup(requester_id=name, provider_uuids=uuids)
                for name, uuids in demand.get('mappings', {}).items()
            ],
        )
    )
