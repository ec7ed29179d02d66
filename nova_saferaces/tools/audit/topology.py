"""Nova's compute nodes and placement's providers, side by side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from nova_saferaces.cloud import allocations
from nova_saferaces.cloud.cells import NODES
from nova_saferaces.tools.audit.cells import Cells


class Node(NamedTuple):
    uuid: str
    host: str
    name: str
    is_deleted: bool
    is_bare_metal: bool


class Provider(NamedTuple):
    name: str
    root: str


class Topology:
    def __init__(
        self, nodes: Mapping[str, Node], providers: Mapping[str, Provider]
    ) -> None:
        self.nodes = nodes
        self.providers = providers
        self.live_nodes = [n for n in nodes.values() if not n.is_deleted]
        #: By name, since such a node passes from host to host.
        self.bare_metal = {
            node.name: node.uuid
            for node in self.live_nodes
            if node.is_bare_metal
        }

    def root_of(self, provider: str) -> str:
        return self.providers[provider].root

    def is_on_a_node(self, provider: str) -> bool:
        return (
            provider in self.providers and self.root_of(provider) in self.nodes
        )

    def describe(self, amounts: allocations.Amounts) -> str:
        """For example `MEMORY_MB=512 VCPU=1 on host1`."""
        return (
            ' and '.join(
                f'{spell(amounts[uuid])} on {self.providers[uuid].name}'
                for uuid in sorted(amounts, key=self.providers.__getitem__)
            )
            or 'nothing'
        )


def spell(resources: Mapping[str, int]) -> str:
    return ' '.join(f'{name}={n}' for name, n in sorted(resources.items()))


def read(cells: Cells, listed: list[dict[str, Any]]) -> Topology:
    """`listed` is placement's list of providers."""
    query = sa.select(
        NODES.c.uuid,
        NODES.c.host,
        NODES.c.hypervisor_hostname,
        NODES.c.deleted,
        NODES.c.hypervisor_type,
    )
    nodes: dict[str, Node] = {}
    for _, (uuid, host, name, deleted, hypervisor) in cells.rows(query):
        if not deleted or uuid not in nodes:
            nodes[uuid] = Node(
                uuid, host or '', name, bool(deleted), hypervisor == 'ironic'
            )
    providers = {
        each['uuid']: Provider(each['name'], each['root_provider_uuid'])
        for each in listed
    }
    return Topology(nodes, providers)
