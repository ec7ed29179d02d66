"""What the workload needs in the cloud before it starts."""

from __future__ import annotations

import dataclasses

from keystoneauth1 import adapter
from keystoneauth1 import session as ks_session
from keystoneauth1.identity import v3

from lab import clients
from lab.cloud import Lab

QUOTA = 3
# Several, since servers that a fault left stuck use a quota up for good.
PROJECTS = ('oak', 'elm', 'ash', 'yew')
ZONES = ('east', 'west')
ZONE_HOSTS = 2
POOLS = ('red', 'blue')
# Each pool keeps this key; the workload changes the others.
POOL_KEY = 'pool'


@dataclasses.dataclass
class Stage:
    admin: adapter.Adapter
    # Projects whose quota is QUOTA servers.
    limited: dict[str, adapter.Adapter]
    image: str
    # Nova moves only empty hosts between zones, so these are disabled.
    zone_hosts: list[str]
    hosts: list[str]
    service_ids: dict[str, str]
    aggregate_ids: dict[str, int]


def prepare(lab: Lab) -> Stage:
    admin = lab.client('compute')
    services = admin.get('/os-services?binary=nova-compute').json()
    ids = {each['host']: each['id'] for each in services['services']}
    hosts = sorted(ids)
    for host in hosts[:ZONE_HOSTS]:
        admin.put(f'/os-services/{ids[host]}', json={'status': 'disabled'})

    def aggregate(name: str, **metadata: str) -> int:
        made = admin.post('/os-aggregates', json={'aggregate': {'name': name}})
        number = made.json()['aggregate']['id']
        admin.post(
            f'/os-aggregates/{number}/action',
            json={'set_metadata': {'metadata': metadata}},
        )
        return number

    return Stage(
        admin,
        {name: _limited_client(lab, admin, name) for name in PROJECTS},
        lab.image_id,
        hosts[:ZONE_HOSTS],
        hosts[ZONE_HOSTS:],
        ids,
        {
            **{n: aggregate(n, availability_zone=n) for n in ZONES},
            **{n: aggregate(n, **{POOL_KEY: n}) for n in POOLS},
        },
    )


def _limited_client(
    lab: Lab, admin: adapter.Adapter, name: str
) -> adapter.Adapter:
    identity = lab.client('identity')
    body = {'project': {'name': name, 'domain_id': 'default'}}
    project = identity.post('/projects', json=body).json()['project']['id']
    [role] = identity.get('/roles?name=member').json()['roles']
    user = lab.session.get_user_id()
    identity.put(f'/projects/{project}/users/{user}/roles/{role["id"]}')
    admin.put(
        f'/os-quota-sets/{project}', json={'quota_set': {'instances': QUOTA}}
    )
    auth = v3.Token(
        lab.url('keystone') + '/v3',
        lab.session.get_token(),
        project_id=project,
    )
    session = ks_session.Session(auth=auth, session=lab.session.session)
    session.get_token()
    return clients.client(lab.site, session, 'compute')
