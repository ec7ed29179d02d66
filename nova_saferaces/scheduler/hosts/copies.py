"""The hosts that an attempt has read, and the copies that filters work on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
import contextlib
import copy
import dataclasses
import functools
from typing import Callable, Dict

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.scheduler.host_manager import HostState

from nova_saferaces.claims import demand
from nova_saferaces.db import claim_journal
from nova_saferaces.scheduler.candidates import offers

#: Given a host's name, returns a new dict of its instances by UUID.
InstanceSource = Callable[[str], Dict[str, 'objects.Instance']]

_CHANGED_BY_NOVA = ('allocation_candidates', 'numa_topology', 'pci_stats')
#: What a site's filter could change in place. `instances` is never shared.
MUTABLE = (
    *_CHANGED_BY_NOVA,
    'aggregates',
    'host_ip',
    'metrics',
    'stats',
    'supported_instances',
)


class Memo(Dict[int, object]):
    """For `copy.deepcopy`, so that copies share what their originals do."""

    def __deepcopy__(self, memo: object) -> Memo:
        return self  # A filter may copy a HostState, which refers to us.


class Hosts:
    def __init__(
        self, states: Iterable[HostState], runs_site_code: bool
    ) -> None:
        #: By node UUID, which Nova leaves out until a node has reported its
        #: usage. They are never changed.
        self.states = {state.uuid: state for state in states if state.uuid}
        self._runs_site_code = runs_site_code

    def instances(
        self, spec: objects.RequestSpec, ignored: Set[str]
    ) -> InstanceSource:
        """It may leave out `ignored`, and those that nothing will look for."""
        by_name = {state.host: state for state in self.states.values()}
        return lambda host: dict(by_name[host].instances)

    def working_copy(
        self,
        state: HostState,
        candidates: list[offers.AllocationRequest],
        instances: InstanceSource,
        memo: Memo,
    ) -> HostState:
        twin = copy.copy(state)
        twin.limits = dict(state.limits)
        twin.instances = instances(state.host)
        twin.allocation_candidates = candidates
        # Nova's own dict would bring a copy of the whole ComputeNode.
        twin.stats, own = dict(state.stats), Memo()
        for name in MUTABLE if self._runs_site_code else _CHANGED_BY_NOVA:
            shared = memo if name == 'aggregates' else own
            setattr(twin, name, copy.deepcopy(getattr(twin, name), shared))
        return twin


@dataclasses.dataclass
class Draft:
    """All that one round of choosing works from, and may change."""

    spec: objects.RequestSpec
    server_count: int
    room: offers.Room
    hosts: Hosts
    #: By node UUID, the candidates of each host that has room.
    offered: Mapping[str, list[offers.AllocationRequest]]
    #: By host name, other requests' claims that the host does not show yet.
    claims: Mapping[str, list[claim_journal.Entry]]
    #: Whether those claims add to their hosts' I/O operations.
    counts_io_ops: bool
    instances: InstanceSource
    #: Whether the search goes on if no host is found among these.
    may_overlook: bool
    _memo: Memo = dataclasses.field(default_factory=Memo)

    def copy_of(self, node_uuid: str) -> HostState:
        """The host as it will be once the claims on it have arrived."""
        twin = self.hosts.working_copy(
            self.hosts.states[node_uuid],
            self.offered[node_uuid],
            self.instances,
            self._memo,
        )
        for entry in self.claims.get(twin.host, ()):
            if entry.facts.node_uuid == node_uuid:
                demand.apply(entry.facts, twin, self.counts_io_ops)
        return twin


def stand_in(instance_uuid: str) -> objects.Instance:
    """For a server that has claimed a host and may be in no cell.

    Its fields load on first use, from the build request or the cell.
    """
    context = nova_context.get_admin_context()
    stub = objects.Instance(context, uuid=instance_uuid)
    record = functools.lru_cache(None)(
        lambda: _record_of(context, instance_uuid)
    )
    stub.obj_load_attr = lambda name: setattr(
        stub, name, getattr(record(), name)
    )
    return stub


def _record_of(
    context: nova_context.RequestContext, instance_uuid: str
) -> objects.Instance:
    # In this order, since the build request is deleted once it is in a cell.
    with contextlib.suppress(exception.BuildRequestNotFound):
        request = objects.BuildRequest.get_by_instance_uuid(
            context, instance_uuid
        )
        return request.instance
    with contextlib.suppress(exception.InstanceMappingNotFound):
        cell = objects.InstanceMapping.get_by_instance_uuid(
            context, instance_uuid
        ).cell_mapping
        if cell:
            with nova_context.target_cell(context, cell) as cell_context:
                return objects.Instance.get_by_uuid(
                    cell_context, instance_uuid
                )
    raise exception.InstanceNotFound(instance_id=instance_uuid)
