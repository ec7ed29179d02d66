"""Reads what each consumer holds, provider by provider."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Dict

from oslo_log import log as logging

from nova_saferaces import errors
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import placement
from nova_saferaces.tools.audit.cloud import PATIENCE
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.findings import REPAIR
from nova_saferaces.tools.audit.findings import Finding
from nova_saferaces.tools.audit.verdicts import spell

LOG = logging.getLogger(__name__)

Resources = Dict[str, int]


class Usage:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self._client = placement.Client()

    def scan(self) -> tuple[dict[str, allocations.Amounts], list[str]]:
        """What each consumer holds, and the providers that use more than that.

        Neither is of one moment, so both only say where to look closer.
        """
        pace, providers = self._cloud.pace, self._cloud.topology.providers
        # A paced audit makes many light calls in place of this heavy one.
        usages = {} if pace.rest else self._usage_of_roomy_hosts()

        def read(provider: str) -> tuple[dict[str, Resources], bool]:
            listed, _ = self._listed(provider)
            used = usages.get(provider)
            if used is None or _excess(used, listed):
                used, _ = self._read(provider, 'usages')
            return listed, bool(_excess(used, listed))

        held: dict[str, allocations.Amounts] = {}
        # Equal amounts share one dict, to save memory on a large cloud.
        shared: dict[tuple[object, ...], Resources] = {}
        overused = []
        for provider, (listed, is_overused) in pace.map(
            'Reading allocations', read, list(providers)
        ):
            for consumer, resources in listed.items():
                one_copy = shared.setdefault((*resources.items(),), resources)
                held.setdefault(consumer, {})[provider] = one_copy
            if is_overused:
                overused.append(provider)
        return held, overused

    def without_consumer(self, providers: list[str]) -> Iterator[Finding]:
        for provider, unlisted in self._cloud.pace.map(
            'Checking usage', self.unlisted, providers
        ):
            if unlisted:
                yield Finding(
                    'usage-without-consumer',
                    self._cloud.topology.providers[provider].name,
                    'Capacity is in use by allocations that have no consumer',
                    f'provider {provider} has {spell(unlisted)} more in use '
                    f'than its consumers hold',
                    f'Run "{REPAIR}", which mends those of live servers. For '
                    f'what is left, "placement-manage db '
                    f'online_data_migrations" brings the consumers back; then '
                    f'repair again',
                    basis=provider,
                )

    def unlisted(self, provider: str) -> Resources:
        """What is in use on a provider, but by no consumer that it lists."""
        # Freeing does not always raise the generation, so list on both sides.
        before = self._listed(provider)
        used, generation = self._read(provider, 'usages')
        if before != self._listed(provider) or before[1] != generation:
            return {}
        return _excess(used, before[0])

    def _listed(self, provider: str) -> tuple[dict[str, Resources], int]:
        listed, generation = self._read(provider, 'allocations')
        return allocations.amounts_of({'allocations': listed}), generation

    def _read(self, provider: str, what: str) -> tuple[placement.Json, int]:
        """With the provider's generation. Empty if the provider is gone."""
        url = f'/resource_providers/{provider}/{what}'
        if body := self._client.read_or_none(self._cloud.context, url):
            return body[what], body['resource_provider_generation']
        return {}, -1

    def _usage_of_roomy_hosts(self) -> dict[str, Resources]:
        """The only way to the usage of many providers at once."""
        try:
            body = placement.Client(PATIENCE).read(
                self._cloud.context,
                '/allocation_candidates?resources=MEMORY_MB:1',
            )
        except errors.PlacementUnavailable as error:
            LOG.info('Reading usage provider by provider (%s)', error)
            return {}
        return {
            provider: {name: r['used'] for name, r in s['resources'].items()}
            for provider, s in body['provider_summaries'].items()
        }


def _excess(used: Resources, listed: Mapping[str, Resources]) -> Resources:
    left = collections.Counter(used)
    for resources in listed.values():
        left.subtract(resources)
    return dict(+left)
