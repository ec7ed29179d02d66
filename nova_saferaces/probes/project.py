"""A temporary project, so that no real tenant's quota is used or changed."""

from __future__ import annotations

from nova_saferaces.probes import cloud as cloud_api
from nova_saferaces.probes import errors

# Older releases of oslo.limit do not read -1 as unlimited.
AMPLE = 2**31 - 1
UNIFIED_LIMITS = ('servers', 'class:VCPU', 'class:MEMORY_MB', 'class:DISK_GB')


def create(
    admin: cloud_api.Cloud, name: str, max_servers: int | None
) -> cloud_api.Cloud:
    """Make the project, and return the caller's login to it."""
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
    created = admin.identity.post('/projects', {'project': project})
    project_id = created['project']['id']
    for role_id in admin.access.role_ids:
        admin.identity.put(
            f'/projects/{project_id}/users/{admin.access.user_id}'
            f'/roles/{role_id}'
        )
    _set_quota(admin, project_id, max_servers)
    _set_unified_limits(admin, project_id, max_servers)
    return admin.in_project(project_id)


def delete(admin: cloud_api.Cloud, name: str) -> None:
    for project in admin.identity.get('/projects', name=name)['projects']:
        if project['name'] == name:
            admin.compute.delete(f'/os-quota-sets/{project["id"]}')
            # Its role assignments and unified limits go with it.
            admin.identity.delete(f'/projects/{project["id"]}')


def _set_quota(
    admin: cloud_api.Cloud, project_id: str, max_servers: int | None
) -> None:
    quota = dict.fromkeys(
        ['cores', 'ram', 'server_groups', 'server_group_members'], -1
    )
    quota['instances'] = max_servers or -1
    admin.compute.put(f'/os-quota-sets/{project_id}', {'quota_set': quota})


def _set_unified_limits(
    admin: cloud_api.Cloud, project_id: str, max_servers: int | None
) -> None:
    """No API tells which quota driver Nova runs, so serve both.

    A refusal here is not an error: if the limits matter, a boot or the
    quota probe's control will show it.
    """
    reply = admin.identity.request(
        'GET', '/registered_limits', allow=[403, 404]
    )
    if reply.status != 200:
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
        for default in reply.body['registered_limits']
        if default['resource_name'] in wanted
    ]
    if limits:
        admin.identity.request(
            'POST', '/limits', {'limits': limits}, allow=[403]
        )
