"""Finds hosts that are in more than one availability zone."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from nova.db.api import models as api_models
import sqlalchemy as sa

from nova_saferaces.db import engine
from nova_saferaces.tools.audit import findings
from nova_saferaces.tools.audit.findings import Finding

_AGGREGATES = api_models.Aggregate.__table__
_HOSTS = api_models.AggregateHost.__table__
_METADATA = api_models.AggregateMetadata.__table__


def hosts_in_two() -> Iterator[Finding]:
    query = (
        sa.select(_HOSTS.c.host, _METADATA.c.value, _AGGREGATES.c.name)
        .select_from(_HOSTS.join(_AGGREGATES).join(_METADATA))
        .where(_METADATA.c.key == 'availability_zone', _METADATA.c.value != '')
    )
    by_host = collections.defaultdict(list)
    for row in engine.rows(query):
        by_host[row.host.lower()].append(row)
    for rows in by_host.values():
        if len({row.value for row in rows}) > 1:
            yield Finding(
                findings.TWO_ZONES,
                rows[0].host,
                'The host is in more than one availability zone',
                '; '.join(
                    sorted(f'in {r.value} by aggregate {r.name}' for r in rows)
                ),
                'Keep the zone that its servers asked for, and take it out of '
                'the others with "openstack aggregate remove host"',
            )
