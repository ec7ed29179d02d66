"""Reads every provider from placement, and then only those that change."""

from __future__ import annotations

from collections.abc import Collection, Mapping
import contextlib
import math
import time
from typing import Any, Dict, NamedTuple

from nova.context import RequestContext
from nova.scheduler.client import report
import sqlalchemy as sa

from nova_saferaces import errors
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
_PROVIDERS_A_CALL = 20
# Seconds between the readings that trust no sign of change. Within these,
# they take a hundredth of the time.
_THOROUGH_AFTER = (60, 1800)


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
        self._lately_changed: set[str | None] = set()
        self._thorough_due = -math.inf

    def read(self, context: RequestContext, view: View) -> Index:
        found = cells.ask_cells(context, lambda _, c: c.execute(_USAGE).all())
        usage = {row[0]: tuple(row) for rows in found.values() for row in rows}
        began, claims = time.monotonic(), InFlight(context)
        reading = Reading(context, offers.TIMEOUT_FACTOR)
        listed, old = reading.generations(), self._providers
        known = self._providers = {
            u: p for u, p in old.items() if listed.get(u) == p['generation']
        }
        # Freeing room raises no generation. It follows a claim or a change in
        # the node's usage, so those trees are counted in two readings.
        changed = {entry.facts.node_uuid for entry in claims.recent}
        changed.update(listed.keys() - known)
        changed.update(u for u in usage if self._usage.get(u) != usage[u])
        recount = changed | self._lately_changed
        aggregates = [each.uuid for each in view.by_id.values()]
        is_thorough = began >= self._thorough_due
        calls = len(recount) + 2 * (len(listed) - len(known))
        if is_thorough or calls > len(listed) / _PROVIDERS_A_CALL:
            reading.all_summaries()
        if is_thorough:
            reading.all_aggregates(listed, aggregates)
        for uuid, generation in listed.items():
            last = known.get(uuid)
            root = last and last['root_provider_uuid']
            if is_thorough or uuid in recount or root in recount:
                with contextlib.suppress(errors.ConcurrentChange):
                    known[uuid] = reading.provider(uuid, generation, last)
        names = frozenset([*reading.get('/traits')['traits'], *aggregates])
        if is_thorough and self._usage:  # The first takes far longer.
            least, most = _THOROUGH_AFTER
            pause = 100 * (time.monotonic() - began)
            self._thorough_due = began + min(max(least, pause), most)
        self._usage, self._lately_changed = usage, changed
        trees: dict[str, Tree] = {}
        shared: frozenset[str] = frozenset()
        for uuid, each in known.items():
            trees.setdefault(each['root_provider_uuid'], {})[uuid] = each
            if 'MISC_SHARES_VIA_AGGREGATE' in each['traits']:
                shared = shared.union(each['resources'])
        whole = sorted(pair for pair in trees.items() if pair[0] in pair[1])
        return Index(
            began, claims.accounted, view.digest, names, shared, whole
        )


class Reading:
    """Raises ConcurrentChange for a provider that has been deleted."""

    def __init__(self, context: RequestContext, patience: float = 1) -> None:
        self._context = context
        self._client = placement.Client(patience)
        self._summaries: dict[str, offers.ProviderSummary] = {}
        self._aggregates: dict[str, list[str]] = {}
        # Most providers have the same names, and can share them.
        self._sets: dict[frozenset[str], frozenset[str]] = {}

    def get(self, url: str, version: str = VERSION) -> placement.Json:
        return self._client.read(self._context, url, version)

    def generations(self, query: str = '') -> dict[str, int]:
        body = self.get(f'/resource_providers{query}', '1.3')  # The cheapest.
        return {p['uuid']: p['generation'] for p in body['resource_providers']}

    def all_summaries(self) -> None:
        self._summaries = self.get(_NEARLY_ALL)['provider_summaries']

    def all_aggregates(self, uuids: Collection[str], among: list[str]) -> None:
        self._aggregates = {uuid: [] for uuid in uuids}
        for aggregate in among:
            for uuid in self.generations(f'?member_of={aggregate}'):
                self._aggregates.get(uuid, []).append(aggregate)

    def about(self, uuid: str, path: str = '') -> placement.Json:
        url = f'/resource_providers/{uuid}{path}'
        if body := self._client.read_or_none(self._context, url, VERSION):
            return body
        raise errors.ConcurrentChange()

    def provider(
        self, uuid: str, generation: int, last: Mapping[str, Any] | None
    ) -> Provider:
        """`last` has what is known to be unchanged in that generation."""
        new: dict[str, Any] = {**(last or {}), 'generation': generation}
        if summary := self._summaries.get(uuid):
            if last and _capacities(last) != _capacities(summary):
                del new['resources']  # It was deleted and made anew.
            new['traits'] = summary['traits']
            new['root_provider_uuid'] = summary['root_provider_uuid']
            used = {n: r['used'] for n, r in summary['resources'].items()}
        else:
            used = self.about(uuid, '/usages')['usages']
        if uuid in self._aggregates:
            new['aggregates'] = self._aggregates[uuid]
        for topic in ('traits', 'aggregates'):
            if topic not in new:
                new[topic] = self.about(uuid, f'/{topic}')[topic]
            names = frozenset(new[topic])
            new[topic] = self._sets.setdefault(names, names)
        if 'root_provider_uuid' not in new:
            new['root_provider_uuid'] = self.about(uuid)['root_provider_uuid']
        if 'resources' not in new:
            new['resources'] = self.about(uuid, '/inventories')['inventories']
            for each in new['resources'].values():
                usable = each.pop('total') - each.pop('reserved')
                each['capacity'] = int(usable * each.pop('allocation_ratio'))
        new['resources'] = {
            name: {**each, 'used': used.get(name, 0)}
            for name, each in new['resources'].items()
        }
        return new  # type: ignore[return-value]


def _capacities(provider: Mapping[str, Any]) -> dict[str, int]:
    return {n: each['capacity'] for n, each in provider['resources'].items()}
