"""Why placement does not offer a node: it judges one condition at a time."""

from __future__ import annotations

from collections.abc import Iterator
import dataclasses
from urllib import parse

from nova import objects
from nova.context import RequestContext
from nova.scheduler import utils
from nova.scheduler.client import report
import requests

from nova_saferaces.cloud import placement
from nova_saferaces.scheduler.candidates.offers import Candidates


@dataclasses.dataclass
class Conditions:
    context: RequestContext
    candidates: Candidates

    def describe(self) -> str:
        """The query, and placement's complaint if it has one."""
        queries = [each.to_querystring() for each in self.candidates.queries]
        text = parse.unquote(', or '.join(queries)).replace('&', ' & ')
        if self.candidates.cut_at:
            return f'{text}; cut short by the limit'
        if self.candidates.summaries:
            return text
        response = self._get(f'/allocation_candidates?{queries[0]}')
        if response.status_code == 200:
            return text
        detail = response.json()['errors'][0]['detail'].split('\n\n')[-1]
        return f'{text}; placement rejects the query: {detail.strip()}'

    def scarce(self) -> list[str]:
        """The amounts that no host has even singly, of those that qualify."""
        pairs = parse.parse_qsl(self.candidates.queries[0].to_querystring())
        scope = [
            (k, v) for k, v in pairs if k in ('root_required', 'member_of')
        ]

        def is_offered(amount: str) -> bool:
            query = parse.urlencode(
                [*scope, ('resources', amount), ('limit', 1)]
            )
            response = self._get(f'/allocation_candidates?{query}')
            return bool(response.ok and response.json()['allocation_requests'])

        return [
            amount
            for key, value in pairs
            for amount in value.split(',')
            if key.startswith('resources') and not is_offered(amount)
        ]

    def why_not(self, node_uuid: str) -> str:
        if not self._providers(uuid=node_uuid):
            return 'it has no resource provider in placement'
        unmet = [
            list(self._unmet(node_uuid, query))
            for query in self.candidates.queries
        ]
        if all(unmet):
            fewest = min(unmet, key=len)
            return '; '.join(dict.fromkeys(fewest))
        if self.candidates.cut_at:
            return (
                f'it meets each condition, but is not among the '
                f'{self.candidates.cut_at} candidates that were asked for'
            )
        return 'it meets each condition, but not all of them together'

    def _unmet(self, node: str, query: utils.ResourceRequest) -> Iterator[str]:
        for key, value in parse.parse_qsl(query.to_querystring()):
            if key.startswith('resources'):
                for wanted in value.split(','):
                    yield from self._lacks_room(node, wanted)
            elif key.startswith(('required', 'root_required')):
                for trait in value.split(','):
                    yield from self._lacks_trait(node, key, trait)
            elif key.startswith('member_of'):
                yield from self._lacks_membership(node, value)
            elif key.startswith('in_tree') and value != node:
                yield 'the request names another host'

    def _lacks_room(self, node: str, wanted: str) -> Iterator[str]:
        if self._providers(in_tree=node, resources=wanted):
            return
        shared = self._read(node, 'aggregates')
        if shared and self._providers(
            resources=wanted,
            required='MISC_SHARES_VIA_AGGREGATE',
            member_of=f'in:{",".join(shared)}',
        ):
            return
        name, _, amount = wanted.partition(':')
        offers = [
            _offer(inventory, self._read(provider, 'usages').get(name, 0))
            for provider in self._providers(in_tree=node)
            if (inventory := self._read(provider, 'inventories').get(name))
        ]
        has = ' and '.join(offers) or 'none'
        yield f'the request needs {amount} {name}, and it has {has}'

    def _lacks_trait(self, node: str, key: str, trait: str) -> Iterator[str]:
        is_forbidden = trait.startswith('!')
        on_root = key == 'root_required' or (
            is_forbidden and key == 'required'
        )
        scope = {'uuid' if on_root else 'in_tree': node}
        if self._providers(required=trait, **scope):
            return
        if trait == '!COMPUTE_STATUS_DISABLED':
            yield 'its compute service is disabled'
        elif is_forbidden:
            yield f'it has the forbidden trait {trait[1:]}'
        else:
            yield f'it lacks the trait {trait}'

    def _lacks_membership(self, node: str, value: str) -> Iterator[str]:
        is_forbidden = value.startswith('!')
        scope = {'uuid' if is_forbidden else 'in_tree': node}
        if self._providers(member_of=value, **scope):
            return
        names = {
            aggregate.uuid: aggregate.name
            for aggregate in objects.AggregateList.get_all(self.context)
        }
        uuids = value.partition(':')[2].split(',')
        listed = ' or '.join(names.get(uuid, uuid) for uuid in uuids)
        verb = 'is in the forbidden' if is_forbidden else 'is not in the'
        yield f'in placement it {verb} aggregate {listed}'

    def _providers(self, **conditions: str) -> list[str]:
        url = f'/resource_providers?{parse.urlencode(conditions)}'
        response = self._get(url)
        if response.status_code == 400:
            return []  # No such trait or resource class.
        return [each['uuid'] for each in response.json()['resource_providers']]

    def _read(self, provider: str, what: str) -> placement.Json:
        url = f'/resource_providers/{provider}/{what}'
        return placement.Client().read(self.context, url)[what]

    def _get(self, url: str) -> requests.Response:
        version = report.SAME_SUBTREE_VERSION
        return placement.Client().ask(self.context, url, version)


def _offer(inventory: placement.Json, used: int) -> str:
    usable = inventory['total'] - inventory['reserved']
    capacity = int(usable * inventory['allocation_ratio'])
    text = f'{capacity - used} free of {capacity}'
    if inventory['max_unit'] < capacity - used:
        text += f', at most {inventory["max_unit"]} to a server'
    if inventory['step_size'] > 1 or inventory['min_unit'] > 1:
        text += (
            f', from {inventory["min_unit"]} in steps of '
            f'{inventory["step_size"]}'
        )
    return text
