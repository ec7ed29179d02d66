"""What placement says is held, read through its API."""

from __future__ import annotations

import collections
from collections.abc import Mapping
import dataclasses
import datetime
import email.utils
from typing import Any, Dict

from oslo_log import log as logging

from nova_saferaces import errors
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import placement
from nova_saferaces.tools.audit.pace import Pace

LOG = logging.getLogger(__name__)

# The first microversion with consumer types.
_VERSION = '1.38'
# For answers that cover the whole cloud.
_PATIENCE = 4

Resources = Dict[str, int]


@dataclasses.dataclass(frozen=True)
class Holding(allocations.Allocations):
    changed_at: datetime.datetime | None = None
    consumer_type: str | None = None


class Ledger:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._client = placement.Client()

    def providers(self, query: str = '') -> list[dict[str, Any]]:
        client = placement.Client(_PATIENCE)
        listed = client.read(self._context, f'/resource_providers{query}')
        return list(listed['resource_providers'])

    def scan(
        self, providers: list[str], pace: Pace
    ) -> tuple[dict[str, allocations.Amounts], list[str]]:
        """All that each consumer holds, and providers whose usage is more.

        Neither is of one moment, so both only say where to look closer.
        """
        # One heavy call, which a paced audit spreads over many light ones.
        usages = {} if pace.rest else self._usage_of_roomy_hosts()

        def read(provider: str) -> tuple[dict[str, Resources], bool]:
            listed, _ = self._listed(provider)
            used = usages.get(provider)
            if used is None or _excess(used, listed):
                used, _ = self._used(provider)
            return listed, bool(_excess(used, listed))

        held: dict[str, allocations.Amounts] = {}
        shared: dict[tuple[Any, ...], Resources] = {}
        overused = []
        for provider, (listed, is_overused) in pace.map(
            'Reading allocations', read, providers
        ):
            for consumer, resources in listed.items():
                one_copy = shared.setdefault((*resources.items(),), resources)
                held.setdefault(consumer, {})[provider] = one_copy
            if is_overused:
                overused.append(provider)
        return held, overused

    def unlisted_usage(self, provider: str) -> Resources:
        """What is in use on a provider, but by no consumer that it lists."""
        # Freeing does not always raise the generation, so list on both sides.
        before = self._listed(provider)
        used, generation = self._used(provider)
        if before != self._listed(provider) or before[1] != generation:
            return {}
        return _excess(used, before[0])

    def holding(self, consumer: str) -> Holding:
        response = self._get(f'/allocations/{consumer}')
        body = response.json() if response else {}
        if not body.get('allocations'):
            return Holding()
        changed_at = email.utils.parsedate_to_datetime(
            response.headers['Last-Modified']
        )
        kind = body['consumer_type']
        return Holding(
            allocations.amounts_of(body),
            body['consumer_generation'],
            (body['project_id'], body['user_id']),
            changed_at.replace(tzinfo=None),
            None if kind == 'unknown' else kind,
        )

    def set_type(self, consumer: str, consumer_type: str) -> None:
        """Placement forgets the type of a consumer that held nothing."""
        response = self._get(f'/allocations/{consumer}')
        body = {**response.json(), 'consumer_type': consumer_type}
        self._put(f'/allocations/{consumer}', body)

    def aggregates_of(self, provider: str) -> tuple[set[str], int] | None:
        """With its generation; None if the provider is gone."""
        response = self._get(f'/resource_providers/{provider}/aggregates')
        if not response:
            return None
        body = response.json()
        return set(body['aggregates']), body['resource_provider_generation']

    def set_aggregates(
        self, provider: str, aggregates: set[str], generation: int
    ) -> None:
        body = {
            'aggregates': sorted(aggregates),
            'resource_provider_generation': generation,
        }
        self._put(f'/resource_providers/{provider}/aggregates', body)

    def _listed(self, provider: str) -> tuple[dict[str, Resources], Any]:
        response = self._get(f'/resource_providers/{provider}/allocations')
        if not response:
            return {}, None
        body = response.json()
        listed = allocations.amounts_of(body)
        return listed, body['resource_provider_generation']

    def _used(self, provider: str) -> tuple[Resources, Any]:
        response = self._get(f'/resource_providers/{provider}/usages')
        if not response:
            return {}, None
        body = response.json()
        return body['usages'], body['resource_provider_generation']

    def _usage_of_roomy_hosts(self) -> dict[str, Resources]:
        """The only way to the usage of many providers at once."""
        try:
            body = placement.Client(_PATIENCE).read(
                self._context, '/allocation_candidates?resources=MEMORY_MB:1'
            )
        except errors.PlacementUnavailable as error:
            LOG.info('Reading usage provider by provider (%s)', error)
            return {}
        return {
            provider: {name: r['used'] for name, r in s['resources'].items()}
            for provider, s in body['provider_summaries'].items()
        }

    def _get(self, url: str) -> Any:
        response = self._client.get(
            url, version=_VERSION, global_request_id=self._context.global_id
        )
        if response.status_code == 404:
            return None
        if response.status_code != 200:
            raise errors.PlacementUnavailable(
                f'GET {url}: HTTP {response.status_code}'
            )
        return response

    def _put(self, url: str, body: Any) -> None:
        response = self._client.put(
            url,
            body,
            version=_VERSION,
            global_request_id=self._context.global_id,
        )
        if response.status_code == 409:
            raise errors.ConcurrentChange()
        if not response:
            raise errors.WriteRefused(' '.join(response.text.split()))


def _excess(used: Resources, listed: Mapping[str, Resources]) -> Resources:
    left = collections.Counter(used)
    for resources in listed.values():
        left.subtract(resources)
    return dict(+left)
