"""Placement's resource providers, and the compute nodes that own them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from nova.context import RequestContext

from nova_saferaces.cloud import placement
from nova_saferaces.cloud.cells import Node


class Provider(NamedTuple):
    name: str
    root: str


class Topology:
    """Nova's compute nodes and placement's providers, each by UUID."""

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


def find(
    context: RequestContext, query: str = '', patience: float = 1
) -> dict[str, Provider]:
    """The providers that match a query such as `?in_tree=UUID`."""
    url = f'/resource_providers{query}'
    body = placement.Client(patience).read(context, url)
    return {
        each['uuid']: Provider(each['name'], each['root_provider_uuid'])
        for each in body['resource_providers']
    }


def aggregates_of(
    context: RequestContext, provider: str
) -> tuple[set[str], int] | None:
    """With the provider's generation; None if it is gone."""
    url = f'/resource_providers/{provider}/aggregates'
    body = placement.Client().read_or_none(context, url)
    if body is None:
        return None
    return set(body['aggregates']), body['resource_provider_generation']


def set_aggregates(
    context: RequestContext,
    provider: str,
    aggregates: set[str],
    generation: int,
) -> None:
    body = {
        'aggregates': sorted(aggregates),
        'resource_provider_generation': generation,
    }
    url = f'/resource_providers/{provider}/aggregates'
    placement.Client().replace(context, url, body)
