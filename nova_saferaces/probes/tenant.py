"""Booting, watching and deleting servers in a temporary project."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
import dataclasses
from typing import Any

from nova_saferaces.probes import cleanup as cleanup_api
from nova_saferaces.probes import cloud as cloud_api
from nova_saferaces.probes import errors
from nova_saferaces.probes import hosts
from nova_saferaces.probes import pacing

# A compute frees an allocation just after the server leaves the listing.
RELEASE_SECONDS = 15
BUILD_EVENT = 'compute__do_build_and_run_instance'


@dataclasses.dataclass(frozen=True)
class Boot:
    """One create request."""

    flavor: str
    host: hosts.Host | None = None
    group: str | None = None
    count: int = 1


@dataclasses.dataclass(frozen=True)
class Server:
    """How a server ended: ACTIVE, ERROR, or REFUSED with a 403."""

    status: str
    id: str = ''
    host: str = ''
    fault: str = ''

    @property
    def active(self) -> bool:
        return self.status == 'ACTIVE'

    @property
    def no_valid_host(self) -> bool:
        return self.fault.startswith('No valid host')

    @property
    def was_filtered_out(self) -> bool:
        """Unlike a NoValidHost that an outage or a timeout caused."""
        return self.no_valid_host and 'not enough hosts' in self.fault

    @property
    def was_aborted(self) -> bool:
        return (
            self.fault.startswith('Build of instance')
            and 'aborted' in self.fault
        )

    @property
    def ending(self) -> str:
        if self.no_valid_host:
            return 'NoValidHost'
        if self.fault.startswith('Exceeded maximum number of retries'):
            return 'out of alternates'
        return 'refused (403)' if self.status == 'REFUSED' else self.status


def tally(servers: Sequence[Server]) -> str:
    """For example '8 ACTIVE, 2 NoValidHost'."""
    endings = collections.Counter(server.ending for server in servers)
    return ', '.join(f'{n} {ending}' for ending, n in sorted(endings.items()))


def per_host(servers: Sequence[Server]) -> list[int]:
    """How many ACTIVE servers each host that has any got, most first."""
    counts = collections.Counter(s.host for s in servers if s.active)
    return sorted(counts.values(), reverse=True)


class Tenant:
    """Its servers all go when the scope that booted any of them ends."""

    def __init__(
        self,
        cloud: cloud_api.Cloud,
        cleanup: cleanup_api.Cleanup,
        stop: pacing.Stop,
        image_id: str,
        timeout: float,
    ) -> None:
        self.project_id = cloud.access.project_id
        self._cloud = cloud
        self._cleanup = cleanup
        self._stop = stop
        self._image_id = image_id
        self._timeout = timeout
        self._server_ids: set[str] = set()
        self._may_be_soft_deleted = False

    def group(self, policy: str, **rules: int) -> str:
        name = self._cleanup.new_name()
        self._cleanup.will_make(
            f'server group {name}', lambda: self._delete_group(name)
        )
        group: dict[str, Any] = {'name': name, 'policy': policy}
        if rules:
            group['rules'] = rules
        created = self._cloud.compute.post(
            '/os-server-groups', {'server_group': group}
        )
        return created['server_group']['id']

    def boot(
        self, *boots: Boot, may_refuse: bool = False, may_abort: bool = False
    ) -> list[Server]:
        """Send the requests at once; return how each server ended, in order.

        What says nothing about scheduling, such as a build that a host
        aborted, raises ``CannotTell``.
        """
        self._cleanup.will_make(
            f'servers in project {self.project_id}', self.delete_servers
        )
        allow = [403] if may_refuse else []
        requests = pacing.at_once(lambda b: self._create(b, allow), boots)
        ended = self._wait({id_ for ids in requests for id_ in ids})
        for server in ended.values():
            if server.was_aborted and not may_abort:
                raise errors.CannotTell(f'a host failed: {server.fault}')
        return [
            server
            for ids in requests
            for server in [ended[id_] for id_ in ids] or [Server('REFUSED')]
        ]

    def usage(self) -> hosts.Resources:
        """All that placement holds for the project."""
        reply = self._cloud.placement.get(
            '/usages', project_id=self.project_id
        )
        return {kind: used for kind, used in reply['usages'].items() if used}

    def was_rescheduled(self, server: Server) -> bool:
        path = f'/servers/{server.id}/os-instance-actions'
        create = self._cloud.compute.get(path)['instanceActions'][-1]
        action = self._cloud.compute.get(f'{path}/{create["request_id"]}')
        events = [e['event'] for e in action['instanceAction']['events']]
        return events.count(BUILD_EVENT) > 1

    def delete_servers(self) -> None:
        listed = self._listed()
        self._server_ids.update(listed)
        built = set(self._listed(status='ACTIVE') if listed else [])
        pacing.at_once(lambda id_: self._delete(id_, id_ in built), listed)
        if not pacing.poll(lambda: not self._listed(), self._timeout):
            raise errors.CannotTell(
                f'still not deleted after {self._timeout:g} s'
            )
        if not pacing.poll(lambda: not self.usage(), RELEASE_SECONDS):
            if self._may_be_soft_deleted:
                raise errors.CannotTell(
                    'forceDelete was refused, and they still hold resources'
                )
            # A race that was seen may have leaked these.
            for server_id in self._server_ids:
                self._cloud.placement.delete(f'/allocations/{server_id}')
            if self.usage():
                raise errors.CannotTell('the project still holds resources')
        self._server_ids.clear()

    def _create(self, boot: Boot, allow: Collection[int]) -> list[str]:
        server: dict[str, Any] = {
            'name': self._cleanup.new_name(),
            'imageRef': self._image_id,
            'flavorRef': boot.flavor,
            'networks': 'none',
        }
        body = {'server': server}
        if boot.host:
            server['host'] = boot.host.name
        if boot.group:
            body['os:scheduler_hints'] = {'group': boot.group}
        if boot.count > 1:
            server.update(min_count=boot.count, return_reservation_id=True)
        reply = self._cloud.compute.request(
            'POST', '/servers', body, allow=allow
        )
        if reply.status in allow:
            return []
        if boot.count == 1:
            return [reply.body['server']['id']]
        ids = self._listed(reservation_id=reply.body['reservation_id'])
        if len(ids) != boot.count:
            raise errors.CannotTell(
                f'Nova lists {len(ids)} of the {boot.count} servers it took'
            )
        return ids

    def _wait(self, ids: set[str]) -> dict[str, Server]:
        self._server_ids.update(ids)
        ended: dict[str, Server] = {}

        def all_ended() -> bool:
            self._stop.check()
            # The short listing costs the API far less than the detailed one.
            if ids.intersection(self._listed(status='BUILD')):
                return False
            for shown in self._cloud.compute.get('/servers/detail')['servers']:
                if shown['id'] not in ids:
                    continue
                if shown['status'] == 'ERROR' and 'fault' not in shown:
                    # Older releases list the faults of only one cell.
                    path = f'/servers/{shown["id"]}'
                    shown = self._cloud.compute.get(path)['server']
                # The fault is recorded a moment after the ERROR state.
                if shown['status'] == 'ACTIVE' or 'fault' in shown:
                    ended[shown['id']] = _as_server(shown)
            return len(ended) == len(ids)

        if not pacing.poll(all_ended, self._timeout):
            raise errors.CannotTell(
                f'servers were still building after {self._timeout:g} s'
            )
        return ended

    def _listed(self, **filters: str) -> list[str]:
        servers = self._cloud.compute.get('/servers', **filters)['servers']
        return [
            server['id']
            for server in servers
            if server['name'].startswith(self._cleanup.prefix)
        ]

    def _delete(self, server_id: str, built: bool) -> None:
        path = f'/servers/{server_id}'
        if built:
            # Where soft delete is on, a plain one keeps the allocation.
            forced = self._cloud.compute.request(
                'POST', f'{path}/action', {'forceDelete': None}, allow=[403]
            )
            if forced.status != 403:
                return
            self._may_be_soft_deleted = True
        self._cloud.compute.delete(path)

    def _delete_group(self, name: str) -> None:
        listed = self._cloud.compute.get('/os-server-groups')
        for group in listed['server_groups']:
            if group['name'] == name:
                self._cloud.compute.delete(f'/os-server-groups/{group["id"]}')


def _as_server(shown: dict[str, Any]) -> Server:
    return Server(
        status=shown['status'],
        id=shown['id'],
        host=shown.get('OS-EXT-SRV-ATTR:host') or '',
        fault=' '.join(shown.get('fault', {}).get('message', '').split()),
    )
