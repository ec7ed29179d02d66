"""The names and projects of the servers and groups that findings mention."""

from __future__ import annotations

from collections.abc import Iterable
import contextlib
import functools
import json
import re
from typing import NamedTuple
from urllib import parse

from keystoneauth1 import loading
from nova import utils
from nova.db.api import models
from oslo_config import cfg
import sqlalchemy as sa

from nova_saferaces.cloud.servers import BUILD_REQUESTS
from nova_saferaces.cloud.servers import INSTANCES
from nova_saferaces.db import engine
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.findings import Finding

UUID = re.compile(r'[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}')

_GROUPS = models.InstanceGroup.__table__
_TIMEOUT = 5


class Label(NamedTuple):
    name: str
    #: Its name if keystone tells, or else its ID.
    project: str


def of(cloud: Cloud, findings: Iterable[Finding]) -> dict[str, Label]:
    """By UUID. What has been archived has none."""
    uuids = {u for f in findings for u in UUID.findall(f.subject + f.evidence)}
    i, g, b = INSTANCES.c, _GROUPS.c, BUILD_REQUESTS.c
    found = {}
    for chunk in engine.chunks(uuids):
        waiting = sa.select(b.instance_uuid, b.instance, b.project_id)
        for uuid, text, project in engine.rows(
            waiting.where(b.instance_uuid.in_(chunk))
        ):
            fields = json.loads(text or '{}').get('nova_object.data', {})
            found[uuid] = fields.get('display_name'), project
        servers = sa.select(i.uuid, i.display_name, i.project_id)
        groups = sa.select(g.uuid, g.name, g.project_id)
        rows = cloud.cells.rows(servers.where(i.uuid.in_(chunk)))
        rows += engine.rows(groups.where(g.uuid.in_(chunk)))
        found.update((uuid, (name, project)) for uuid, name, project in rows)
    projects = _project_names({project for _, project in found.values()})
    return {
        uuid: Label(name or 'no name', projects.get(project, project))
        for uuid, (name, project) in found.items()
    }


def _project_names(ids: Iterable[str]) -> dict[str, str]:
    """As far as the [placement] credentials may read them."""
    names = {}
    with contextlib.suppress(Exception):  # The IDs will do.
        auth = loading.load_auth_from_conf_options(cfg.CONF, 'placement')
        keystone = utils.get_ksa_adapter(
            'identity', auth, min_version=(3, 0), max_version=(3, 'latest')
        )
        get = functools.partial(
            keystone.get, timeout=_TIMEOUT, raise_exc=False
        )
        for each in ids if auth else ():
            if response := get(f'/projects/{parse.quote(each, safe="")}'):
                names[each] = response.json()['project']['name']
    return names
