"""Finds server groups whose members break a hard policy."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
import json

from nova.db.api import models as api_models
import sqlalchemy as sa

from nova_saferaces.cloud.records import Record
from nova_saferaces.db import engine
from nova_saferaces.error_messages import unquoted
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.findings import Finding

_GROUPS = api_models.InstanceGroup.__table__
_MEMBERS = api_models.InstanceGroupMember.__table__
_POLICIES = api_models.InstanceGroupPolicy.__table__

_GROUPS_AT_ONCE = 100


def broken(cloud: Cloud) -> Iterator[Finding]:
    query = (
        sa.select(_GROUPS, _POLICIES.c.policy, _POLICIES.c.rules)
        .select_from(_GROUPS.join(_POLICIES))
        .where(_POLICIES.c.policy.in_(('affinity', 'anti-affinity')))
    )
    batches = list(engine.chunks(engine.rows(query), _GROUPS_AT_ONCE))
    for batch in cloud.pace.walk('Checking server groups', batches):
        members = collections.defaultdict(list)
        in_batch = _MEMBERS.c.group_id.in_([group.id for group in batch])
        query = sa.select(_MEMBERS.c.group_id, _MEMBERS.c.instance_uuid)
        for group_id, uuid in engine.rows(query.where(in_batch)):
            members[group_id].append(uuid)
        everyone = {uuid for uuids in members.values() for uuid in uuids}
        records = cloud.records.read(everyone, with_archives=False)
        for group in batch:
            first = [records[uuid] for uuid in members[group.id]]
            if not _offence(cloud, group, first):
                continue
            # Members were read at different moments; keep those that stayed.
            again = cloud.records.read(members[group.id], with_archives=False)
            steady = [each for each in first if again[each.uuid] == each]
            if offence := _offence(cloud, group, steady):
                yield _finding(group, offence)


def _offence(
    cloud: Cloud, group: sa.Row, members: Sequence[Record]
) -> Mapping[str, list[str]]:
    """The servers at fault, by host."""
    by_host = collections.defaultdict(list)
    for record in members:
        server = record.live
        if (
            server
            and server.host
            and server.vm_state not in ('soft-delete', 'shelved_offloaded')
            and not record.is_busy
            and not cloud.is_recent(record.changed_at)
        ):
            by_host[server.host].append(record.uuid)
    if group.policy == 'affinity':
        return by_host if len(by_host) > 1 else {}
    most = int(json.loads(group.rules or '{}').get('max_server_per_host', 1))
    return {host: on for host, on in by_host.items() if len(on) > most}


def _finding(group: sa.Row, offence: Mapping[str, list[str]]) -> Finding:
    return Finding(
        'group-policy',
        group.uuid,
        f'The members of {group.policy} group {unquoted(group.name)} break '
        f'its policy',
        '; '.join(
            f'{", ".join(sorted(uuids))} on {host}'
            for host, uuids in sorted(offence.items())
        ),
        'Shelve the members that are apart, then unshelve them'
        if group.policy == 'affinity'
        else 'Migrate the members that are too many for their host',
    )
