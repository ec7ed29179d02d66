"""A temporary host aggregate."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from nova_saferaces.probes import cloud as cloud_api
from nova_saferaces.probes import hosts


class Aggregate:
    def __init__(
        self, cloud: cloud_api.Cloud, name: str, zone: str | None
    ) -> None:
        body = {'aggregate': {'name': name, 'availability_zone': zone}}
        created = cloud.compute.post('/os-aggregates', body)['aggregate']
        self.name = name
        self._cloud = cloud
        self._uuid = created['uuid']
        self._path = f'/os-aggregates/{created["id"]}'

    def add(self, host: hosts.Host, allow: Collection[int] = ()) -> int:
        return self._act({'add_host': {'host': host.name}}, allow)

    def remove(self, host: hosts.Host, allow: Collection[int] = ()) -> int:
        return self._act({'remove_host': {'host': host.name}}, allow)

    def set_key(self, key: str) -> None:
        self._act({'set_metadata': {'metadata': {key: 'true'}}}, ())

    def host_names(self) -> set[str]:
        return set(self._cloud.compute.get(self._path)['aggregate']['hosts'])

    def providers(self) -> set[str]:
        """The members according to placement."""
        return _providers(self._cloud, self._uuid)

    def _act(self, action: dict[str, Any], allow: Collection[int]) -> int:
        return self._cloud.compute.request(
            'POST', f'{self._path}/action', action, allow=allow
        ).status


def delete(cloud: cloud_api.Cloud, name: str) -> None:
    for found in cloud.compute.get('/os-aggregates')['aggregates']:
        if found['name'] != name:
            continue
        path = f'/os-aggregates/{found["id"]}'
        for host in found['hosts']:
            action = {'remove_host': {'host': host}}
            cloud.compute.request(
                'POST', f'{path}/action', action, allow=[404]
            )
        # A race that was seen may have left members in placement alone.
        for provider in _providers(cloud, found['uuid']):
            hosts.retag(cloud, provider, 'aggregates', remove=found['uuid'])
        cloud.compute.delete(path)


def _providers(cloud: cloud_api.Cloud, uuid: str) -> set[str]:
    listed = cloud.placement.get('/resource_providers', member_of=uuid)
    return {provider['uuid'] for provider in listed['resource_providers']}
