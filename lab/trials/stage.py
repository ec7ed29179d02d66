"""What a scenario works with. All that it makes here is removed for it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
import contextlib
import functools
from typing import Any, NamedTuple, TypeVar
import uuid

import os_resource_classes

from lab import scheduler_rpc
from lab import waiting
from lab.cloud import Lab
from lab.errors import LabError
from nova_saferaces.probes.cloud import at_once

T = TypeVar('T')
R = TypeVar('R')

# Amounts by provider UUID and resource class.
Usage = dict[tuple[str, str], int]

_USAGE = """
SELECT p.uuid, resource_class_id AS kind, SUM(used) AS used FROM allocations
JOIN resource_providers p ON p.id = resource_provider_id
GROUP BY p.uuid, kind"""


class Aggregate(NamedTuple):
    path: str
    uuid: str
    # What a flavor needs in order to land on the members only.
    extra_specs: dict[str, str]


class Stage(contextlib.ExitStack):
    def __init__(self, lab: Lab) -> None:
        super().__init__()
        self.lab = lab
        self.compute = lab.client('compute')
        self.placement = lab.client('placement')

    @functools.cached_property
    def schedulers(self) -> scheduler_rpc.Schedulers:
        client = scheduler_rpc.Schedulers(self.lab)
        self.callback(client.close)
        return client

    def aggregate(self, hosts: Iterable[str] = ()) -> Aggregate:
        name = _new_name()
        created = self.compute.post(
            '/os-aggregates', json={'aggregate': {'name': name}}
        ).json()['aggregate']
        aggregate = Aggregate(
            f'/os-aggregates/{created["id"]}',
            created['uuid'],
            {f'aggregate_instance_extra_specs:{name}': 'true'},
        )
        self.callback(self._delete_aggregate, aggregate)
        self.change(aggregate, 'set_metadata', metadata={name: 'true'})
        for host in hosts:
            self.change(aggregate, 'add_host', host=host)
        return aggregate

    def change(self, aggregate: Aggregate, action: str, **body: Any) -> None:
        self.compute.post(f'{aggregate.path}/action', json={action: body})

    def members(self, aggregate: Aggregate) -> list[str]:
        shown = self.compute.get(aggregate.path).json()['aggregate']
        return sorted(shown['hosts'])

    def flavor(self, extra_specs: Mapping[str, str]) -> str:
        """Of 1 CPU and 1 GB."""
        name = _new_name()
        flavor = {'id': name, 'name': name, 'vcpus': 1, 'ram': 1024, 'disk': 1}
        self.compute.post('/flavors', json={'flavor': flavor})
        self.callback(self.compute.delete, f'/flavors/{name}')
        self.compute.post(
            f'/flavors/{name}/os-extra_specs',
            json={'extra_specs': extra_specs},
        )
        return name

    def boot(
        self, count: int, flavor: str = 'small', requests: int = 1
    ) -> str:
        """Ask for `count` servers a request; return the name they share."""
        name = _new_name()
        self.callback(self._delete_servers, name)
        server = {
            'name': name,
            'imageRef': self.lab.image_id,
            'flavorRef': flavor,
            'networks': 'none',
            'min_count': count,
            'max_count': count,
        }
        at_once(
            lambda body: self.compute.post('/servers', json=body),
            [{'server': server}] * requests,
        )
        return name

    def built(self, name: str, count: int) -> list[dict[str, Any]]:
        """The servers, once none of them is building any more."""

        def settled() -> bool:
            done = {
                server['id']
                for status in ('ACTIVE', 'ERROR')
                for server in self._list('/servers', name=name, status=status)
            }
            return len(done) == count

        waiting.until(settled, f'{count} servers to build', interval=1)
        return self._list('/servers/detail', name=name)

    def request(self, **shape: Any) -> scheduler_rpc.Request:
        """A request for the schedulers, whose claims will be released."""
        request = scheduler_rpc.new_request(**shape)
        self.callback(self._release, request.servers)
        return request

    def providers(self, **query: str) -> dict[str, str]:
        """Host names by provider UUID."""
        listed = self.placement.get('/resource_providers', params=query)
        return {
            p['uuid']: p['name'] for p in listed.json()['resource_providers']
        }

    def usage(self) -> collections.Counter[tuple[str, str]]:
        """What is in use according to the providers."""
        return collections.Counter(
            {
                (row['uuid'], os_resource_classes.STANDARDS[row['kind']]): int(
                    row['used']
                )
                for row in self.lab.sql('placement', _USAGE)
            }
        )

    def held_by(self, server: str) -> Usage:
        """What is in use according to one consumer."""
        held = self.placement.get(f'/allocations/{server}').json()
        return {
            (provider, kind): amount
            for provider, allocation in held['allocations'].items()
            for kind, amount in allocation['resources'].items()
        }

    def _list(self, path: str, **query: str) -> list[dict[str, Any]]:
        return self.compute.get(path, params=query).json()['servers']

    def _delete_aggregate(self, aggregate: Aggregate) -> None:
        for host in self.members(aggregate):
            self.change(aggregate, 'remove_host', host=host)
        self.compute.delete(aggregate.path)

    def _delete_servers(self, name: str) -> None:
        servers = [s['id'] for s in self._list('/servers', name=name)]
        in_pool(self.compute.delete, [f'/servers/{s}' for s in servers])
        waiting.until(
            lambda: not self._list('/servers', name=name),
            'servers to be deleted',
            interval=1,
        )
        # A compute frees an allocation only after the server has gone.
        self._release(servers)

    def _release(self, servers: list[str]) -> None:
        def release(server: str) -> None:
            path = f'/allocations/{server}'
            reply = self.placement.delete(path, raise_exc=False)
            if reply.status_code not in (204, 404):
                raise LabError(f'DELETE {path} gave {reply.status_code}.')

        in_pool(release, servers)


def in_pool(call: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with futures.ThreadPoolExecutor(4) as pool:
        return list(pool.map(call, items))


def _new_name() -> str:
    return f'trial-{uuid.uuid4().hex[:12]}'
