"""Servers in a temporary project, so no real quota is used or changed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
import dataclasses
import re
import time

import tenacity

from nova_saferaces.probes import cleanup as cleanup_api
from nova_saferaces.probes import cloud as cloud_api
from nova_saferaces.probes import errors
from nova_saferaces.probes import hosts

# A compute frees an allocation just after the server leaves the listing.
RELEASE_SECONDS = 15
BUILD_EVENT = 'compute__do_build_and_run_instance'
# Older releases of oslo.limit do not read -1 as unlimited.
AMPLE = 2**31 - 1
UNIFIED_LIMITS = ('servers', 'class:VCPU', 'class:MEMORY_MB', 'class:DISK_GB')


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
        admin: cloud_api.Cloud,
        cleanup: cleanup_api.Cleanup,
        image_id: str,
        timeout: float,
        max_servers: int | None = None,
    ) -> None:
        """Makes the project. One with no quota lasts for the whole run."""
        self._cleanup = cleanup
        self._image_id = image_id
        self._timeout = timeout
        self._may_refuse = [403] if max_servers else []
        self._server_ids: set[str] = set()
        self._may_be_soft_deleted = False
        self._label = ''
        name, whole_run = cleanup.new_name(), not max_servers

        def delete() -> None:
            if self._label in cleanup.leftovers:
                raise errors.CannotTell('it still has servers')
            for each in admin.identity.get('/projects', name=name)['projects']:
                if each['name'] == name:
                    admin.compute.delete(f'/os-quota-sets/{each["id"]}')
                    # Its role assignments and unified limits go with it.
                    admin.identity.delete(f'/projects/{each["id"]}')

        cleanup.will_make(f'project {name}', delete, whole_run)
        self._project_id = _create_project(admin, name)
        _set_quota(admin, self._project_id, max_servers)
        self._cloud = admin.in_project(self._project_id)
        # One more try for servers that outlived their own scope.
        self._label = f'servers in project {self._project_id}'
        cleanup.will_make(self._label, self._delete_servers, whole_run)

    def group(self, policy: str, **rules: int) -> str:
        name = self._cleanup.new_name()
        compute, path = self._cloud.compute, '/os-server-groups'

        def delete() -> None:
            for found in compute.get(path)['server_groups']:
                if found['name'] == name:
                    compute.delete(f'{path}/{found["id"]}')

        self._cleanup.will_make(f'server group {name}', delete)
        group: cloud_api.Json = {'name': name, 'policy': policy}
        if rules:
            group['rules'] = rules
        created = compute.post(path, {'server_group': group}).json()
        return created['server_group']['id']

    def boot(self, *boots: Boot, may_abort: bool = False) -> list[Server]:
        """Send the requests at once; return how each server ended, in order.

        What says nothing about scheduling, such as a build that a host
        aborted, raises ``CannotTell``.
        """
        self._cleanup.will_make(self._label, self._delete_servers)
        requests = cloud_api.at_once(self._create, boots)
        ended = self._wait({id_ for ids in requests for id_ in ids})
        for server in ended.values():
            aborted = re.match('Build of instance.*aborted', server.fault)
            if aborted and not may_abort:
                raise errors.CannotTell(f'a host failed: {server.fault}')
        return [
            server
            for ids in requests
            for server in [ended[id_] for id_ in ids] or [Server('REFUSED')]
        ]

    def usage(self) -> collections.Counter[str]:
        """All that placement holds for the project."""
        placement = self._cloud.placement
        held = placement.get('/usages', project_id=self._project_id)
        return +collections.Counter(held['usages'])

    def was_rescheduled(self, server: Server) -> bool:
        path = f'/servers/{server.id}/os-instance-actions'
        create = self._cloud.compute.get(path)['instanceActions'][-1]
        action = self._cloud.compute.get(f'{path}/{create["request_id"]}')
        events = [e['event'] for e in action['instanceAction']['events']]
        return events.count(BUILD_EVENT) > 1

    def _delete_servers(self) -> None:
        listed = self._listed()
        self._server_ids.update(listed)
        built = set(self._listed(status='ACTIVE') if listed else [])
        cloud_api.at_once(lambda id_: self._delete(id_, id_ in built), listed)
        if not _poll(lambda: not self._listed(), self._timeout):
            raise errors.CannotTell(
                f'still not deleted after {self._timeout:g} s'
            )
        if not _poll(lambda: not self.usage(), RELEASE_SECONDS):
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

    @tenacity.retry(
        # A slow API turns away those that it cannot yet accept or refuse.
        retry=tenacity.retry_if_exception_message(match='.* 503 .* quota'),
        stop=tenacity.stop_after_attempt(10),
        wait=tenacity.wait_fixed(1),
        reraise=True,
    )
    def _create(self, boot: Boot) -> list[str]:
        server: cloud_api.Json = {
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
        reply = self._cloud.compute.post('/servers', body, self._may_refuse)
        if not reply.ok:
            return []
        if boot.count == 1:
            return [reply.json()['server']['id']]
        ids = self._listed(reservation_id=reply.json()['reservation_id'])
        if len(ids) != boot.count:
            raise errors.CannotTell(
                f'Nova lists {len(ids)} of the {boot.count} servers it took'
            )
        return ids

    def _wait(self, ids: set[str]) -> dict[str, Server]:
        self._server_ids.update(ids)
        ended: dict[str, Server] = {}

        def all_ended() -> bool:
            self._cleanup.check_interrupt()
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
                    host = shown.get('OS-EXT-SRV-ATTR:host') or ''
                    fault = shown.get('fault', {}).get('message', '').split()
                    ended[shown['id']] = Server(
                        shown['status'], shown['id'], host, ' '.join(fault)
                    )
            return len(ended) == len(ids)

        if not _poll(all_ended, self._timeout):
            raise errors.CannotTell(
                f'servers were still building after {self._timeout:g} s'
            )
        return ended

    def _listed(self, **filters: str) -> list[str]:
        servers = self._cloud.compute.get('/servers', **filters)['servers']
        prefix = self._cleanup.prefix
        return [s['id'] for s in servers if s['name'].startswith(prefix)]

    def _delete(self, server_id: str, built: bool) -> None:
        path = f'/servers/{server_id}'
        if built:
            # Where soft delete is on, a plain one keeps the allocation.
            force = {'forceDelete': None}
            if self._cloud.compute.post(f'{path}/action', force, [403]).ok:
                return
            self._may_be_soft_deleted = True
        self._cloud.compute.delete(path)


def _create_project(admin: cloud_api.Cloud, name: str) -> str:
    """Make it, give the caller the roles it has now, and return its ID."""
    if admin.access.application_credential_id:
        raise errors.CannotTell(
            'an application credential cannot enter a temporary project; '
            'log in with a password or a token'
        )
    project = {
        'name': name,
        'domain_id': admin.access.project_domain_id or 'default',
        'description': 'Temporary; made by nova-saferaces probe',
    }
    created = admin.identity.post('/projects', {'project': project}).json()
    project_id = created['project']['id']
    roles = f'/projects/{project_id}/users/{admin.access.user_id}/roles'
    for role_id in admin.access.role_ids:
        admin.identity.put(f'{roles}/{role_id}')
    return project_id


def _set_quota(
    admin: cloud_api.Cloud, project_id: str, max_servers: int | None
) -> None:
    """No API tells which quota driver Nova runs, so serve both."""
    unlimited = ['cores', 'ram', 'server_groups', 'server_group_members']
    quota = {**dict.fromkeys(unlimited, -1), 'instances': max_servers or -1}
    admin.compute.put(f'/os-quota-sets/{project_id}', {'quota_set': quota})
    # A refusal from here on is not an error: if the unified limits matter, a
    # boot or the quota probe's control will show it.
    reply = admin.identity.request(
        'GET', '/registered_limits', allow=[403, 404]
    )
    if reply.status_code != 200:
        return
    wanted = dict.fromkeys(UNIFIED_LIMITS, AMPLE)
    wanted['servers'] = max_servers or AMPLE
    limits = [
        {
            'project_id': project_id,
            'service_id': default['service_id'],
            'region_id': default['region_id'],
            'resource_name': default['resource_name'],
            'resource_limit': wanted[default['resource_name']],
        }
        for default in reply.json()['registered_limits']
        if default['resource_name'] in wanted
    ]
    if limits:
        admin.identity.post('/limits', {'limits': limits}, allow=[403])


def _poll(done: Callable[[], bool], timeout: float) -> bool:
    """Ask, less and less often, until done; False if time ran out."""
    deadline = time.monotonic() + timeout
    pause = 0.2
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.3, 2)
    return True
