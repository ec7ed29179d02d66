"""Reads every provider from placement, and then only those that change."""

from __future__ import annotations

from collections.abc import Collection
import math
import time
from typing import Dict, NamedTuple

from nova.context import RequestContext
from nova.scheduler.client import report
import sqlalchemy as sa

from nova_saferaces.claims.inflight import InFlight
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import placement
from nova_saferaces.scheduler.aggregates import View
from nova_saferaces.scheduler.candidates import offers

VERSION = report.SAME_SUBTREE_VERSION

_NODE = cells.NODES.c
_USAGE = sa.select(
    _NODE.uuid, _NODE.vcpus_used, _NODE.memory_mb_used, _NODE.running_vms
).where(_NODE.deleted == 0)
_NEARLY_ALL = '/allocation_candidates?resources=MEMORY_MB:1'
# That query takes as long as one small call for so many providers.
_PROVIDERS_A_CALL = 12
# Seconds, for each provider, between readings that trust no sign of change.
_THOROUGH_AFTER = 0.12


class Provider(offers.ProviderSummary):
    """Its resources also have `min_unit`, `max_unit` and `step_size`."""

    aggregates: Collection[str]
    generation: int


#: By UUID.
Tree = Dict[str, Provider]


class Index(NamedTuple):
    #: Every provider is as it was at some moment since.
    read_at: float
    #: Journal entries that were over or in placement by then.
    accounted: frozenset[tuple[str, str]]
    #: Of Nova's aggregates then.
    view_digest: str
    #: All the traits that placement knows, and the UUIDs of Nova's aggregates.
    names: frozenset[str]
    #: The resource classes that some provider shares with other trees.
    shared_classes: frozenset[str]
    #: Each with the UUID of its root, by which they are sorted.
    trees: list[tuple[str, Tree]]


class Reader:
    """Keeps what it has read, also of a reading that fails."""

    def __init__(self) -> None:
        self._providers: Tree = {}
        self._usage: dict[str, tuple] = {}
        self._lately_changed: set[str] = set()
        self._thorough_at = -math.inf

    def read(self, context: RequestContext, view: View) -> Index:
        found = cells.ask_cells(context, lambda _, c: c.execute(_USAGE).all())
        usage = {row[0]: tuple(row) for rows in found.values() for row in rows}
        began, accounted = time.monotonic(), InFlight(context).accounted
        reading = _Reading(context)
        listed = reading.providers()
        known = self._providers = {
            uuid: each
            for uuid, each in self._providers.items()
            if listed.get(uuid) == (each['generation'], _root(each))
        }
        # Freeing room raises no generation, but shows in the node's usage.
        # That may come first, so such a tree is counted in two readings.
        changed = {u for u, row in usage.items() if self._usage.get(u) != row}
        changed.update(listed[uuid][1] for uuid in listed.keys() - known)
        recount = changed | self._lately_changed
        aggregates = [each.uuid for each in view.by_id.values()]
        count = len(listed)
        is_thorough = began - self._thorough_at > count * _THOROUGH_AFTER
        calls = len(recount) + 2 * (count - len(known))
        if is_thorough or calls > count / _PROVIDERS_A_CALL + len(aggregates):
            reading.in_bulk(listed, aggregates)
        for uuid, (generation, root) in listed.items():
            if reading.has_bulk(uuid) or is_thorough or root in recount:
                try:
                    old = known.get(uuid)
                    known[uuid] = reading.provider(uuid, generation, root, old)
                except _Deleted:
                    known.pop(uuid, None)
        names = frozenset([*reading.get('/traits')['traits'], *aggregates])
        self._usage, self._lately_changed = usage, changed
        if is_thorough:
            self._thorough_at = began
        trees: dict[str, Tree] = {}
        shared: set[str] = set()
        for uuid, each in known.items():
            trees.setdefault(_root(each), {})[uuid] = each
            if 'MISC_SHARES_VIA_AGGREGATE' in each['traits']:
                shared.update(each['resources'])
        whole = sorted(pair for pair in trees.items() if pair[0] in pair[1])
        return Index(
            began, accounted, view.digest, names, frozenset(shared), whole
        )


def _root(provider: Provider) -> str:
    return provider['root_provider_uuid']


class _Deleted(Exception):
    """The provider has gone since it was listed."""


class _Reading:
    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._client = placement.Client(offers.TIMEOUT_FACTOR)
        self._summaries: dict[str, offers.ProviderSummary] = {}
        self._aggregates: dict[str, list[str]] = {}
        # Most providers have the same names, and can share them.
        self._sets: dict[frozenset[str], frozenset[str]] = {}

    def get(self, url: str, version: str = VERSION) -> placement.Json:
        return self._client.read(self._context, url, version)

    def providers(self, query: str = '') -> dict[str, tuple[int, str]]:
        """Each one's generation and root."""
        body = self.get(f'/resource_providers{query}', '1.14')
        return {
            each['uuid']: (each['generation'], each['root_provider_uuid'])
            for each in body['resource_providers']
        }

    def in_bulk(self, uuids: Collection[str], aggregates: list[str]) -> None:
        self._summaries = self.get(_NEARLY_ALL)['provider_summaries']
        self._aggregates = {uuid: [] for uuid in uuids}
        for aggregate in aggregates:
            for uuid in self.providers(f'?member_of={aggregate}'):
                self._aggregates.get(uuid, []).append(aggregate)

    def has_bulk(self, uuid: str) -> bool:
        return uuid in self._summaries

    def provider(
        self, uuid: str, generation: int, root: str, old: Provider | None
    ) -> Provider:
        """`old` is of the same generation."""
        if summary := self._summaries.get(uuid):
            used = {n: r['used'] for n, r in summary['resources'].items()}
            traits = summary['traits']
        else:
            used = self._part(uuid, 'usages')
            traits = old['traits'] if old else self._part(uuid, 'traits')
        aggregates: Collection[str] | None = self._aggregates.get(uuid)
        if aggregates is None:
            aggregates = (
                old['aggregates'] if old else self._part(uuid, 'aggregates')
            )
        resources = old['resources'] if old else self._inventories(uuid)
        return {
            'resources': {
                name: {**each, 'used': used.get(name, 0)}
                for name, each in resources.items()
            },
            'traits': self._shared(traits),
            'aggregates': self._shared(aggregates),
            'root_provider_uuid': root,
            'generation': generation,
        }

    def _inventories(self, uuid: str) -> dict[str, dict[str, int]]:
        found = self._part(uuid, 'inventories')
        for each in found.values():
            usable = each.pop('total') - each.pop('reserved')
            each['capacity'] = int(usable * each.pop('allocation_ratio'))
        return found

    def _part(self, uuid: str, topic: str) -> placement.Json:
        url = f'/resource_providers/{uuid}/{topic}'
        if body := self._client.read_or_none(self._context, url, VERSION):
            return body[topic]
        raise _Deleted()

    def _shared(self, names: Collection[str]) -> frozenset[str]:
        ours = frozenset(names)
        return self._sets.setdefault(ours, ours)
