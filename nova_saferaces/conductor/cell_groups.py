"""A server group as a conductor without the API database can know it.

Nova keeps membership in the API database alone. So the conductor that makes
a member's record notes the group in its system metadata, where the cell's
own conductor finds those who joined after a request was made.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
import time
from typing import Any

from nova.db.main import models
import sqlalchemy as sa

from nova_saferaces.claims import groups
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers

KEY = 'saferaces_server_group'

_METADATA = models.InstanceSystemMetadata.__table__
# Seconds between a scheduler's claim and its server's record, at most.
_RECORDING = 2
_POLL = 0.1


def note_membership(build_requests: Iterable[Any], spec: Any) -> None:
    group = groups.group_of(spec)
    if groups.is_hard(group):
        for request in build_requests:
            request.instance.system_metadata[KEY] = group.uuid


def await_records(context: Any, node_uuid: str) -> None:
    """Give the servers just claimed on a node time to reach the cell."""
    consumers = allocations.consumers_on(context, node_uuid)
    deadline = time.monotonic() + _RECORDING

    def recorded(conn: sa.engine.Connection) -> set[str]:
        return {
            uuid
            for table in (servers.INSTANCES, servers.MIGRATIONS)
            for uuid in conn.execute(
                sa.select(table.c.uuid).where(table.c.uuid.in_(consumers))
            ).scalars()
        }

    while time.monotonic() < deadline:
        consumers -= servers.in_cell(context, recorded)
        if not consumers:
            return
        time.sleep(_POLL)


class Members(groups.Members):
    """Those in the cell that the context points at."""

    def __init__(self, context: Any, spec: Any, instance_uuid: str) -> None:
        self._project_id = spec.project_id
        super().__init__(context, groups.group_of(spec), [instance_uuid])

    def _read_group(self, group: Any) -> Any:
        instances = servers.INSTANCES
        query = sa.select(instances.c.uuid).where(
            # Narrows it down by an index, which the metadata's keys lack.
            instances.c.project_id == self._project_id,
            instances.c.deleted == 0,
            _METADATA.c.instance_uuid == instances.c.uuid,
            _METADATA.c.key == KEY,
            _METADATA.c.value == group.uuid,
        )
        noted = servers.in_cell(
            self._context, lambda conn: conn.execute(query).scalars().all()
        )
        return groups.with_members(group, noted)

    def _look_up(self, uuids: Collection[str]) -> dict[str, servers.Server]:
        return servers.look_up_in_cell(self._context, uuids)

    def _hosts_of(self, providers: Collection[str]) -> list[str]:
        hosts: list[str] = servers.in_cell(
            self._context, lambda conn: servers.hosts_of(conn, providers)
        )
        return hosts
