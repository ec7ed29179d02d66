"""A server group's members, as a cell's conductor can know them.

Nova stores a group's members only in the API database, which a cell's
conductor may not have. So a first build also writes the group into each
member's system metadata, where the cell's conductor can find it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
import time

from nova import objects
from nova.context import RequestContext
from nova.db.main import models
import sqlalchemy as sa

from nova_saferaces.claims import groups
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers

_GROUP_KEY = 'saferaces_server_group'

_METADATA = models.InstanceSystemMetadata.__table__
# Seconds between a scheduler's claim and its server's record, at most.
_RECORD_WAIT = 2
_POLL = 0.1


def record_membership(
    build_requests: Iterable[objects.BuildRequest],
    group: objects.InstanceGroup,
) -> None:
    for request in build_requests:
        request.instance.system_metadata[_GROUP_KEY] = group.uuid


def await_records(context: RequestContext, node_uuid: str) -> None:
    """Give the servers just claimed on a node time to reach the cell."""
    consumers = allocations.consumers_on(context, node_uuid)
    deadline = time.monotonic() + _RECORD_WAIT

    def recorded(conn: sa.engine.Connection) -> set[str]:
        return {
            uuid
            for table in (servers.INSTANCES, servers.MIGRATIONS)
            for uuid in conn.execute(
                sa.select(table.c.uuid).where(table.c.uuid.in_(consumers))
            ).scalars()
        }

    while time.monotonic() < deadline:
        consumers -= cells.in_cell(context, recorded)
        if not consumers:
            return
        time.sleep(_POLL)


class Members(groups.Members):
    """The members in the cell that the context points at."""

    def __init__(
        self,
        context: RequestContext,
        spec: objects.RequestSpec,
        instance_uuid: str,
    ) -> None:
        self._project_id = spec.project_id
        super().__init__(context, spec.instance_group, [instance_uuid])

    def _read_group(
        self, group: objects.InstanceGroup
    ) -> objects.InstanceGroup:
        instances = servers.INSTANCES
        query = sa.select(instances.c.uuid).where(
            # The project has an index, and the metadata's keys have none.
            instances.c.project_id == self._project_id,
            instances.c.deleted == 0,
            _METADATA.c.instance_uuid == instances.c.uuid,
            _METADATA.c.key == _GROUP_KEY,
            _METADATA.c.value == group.uuid,
        )
        noted = [row.uuid for row in cells.rows(self._context, query)]
        return groups.with_members(group, noted)

    def _look_up(self, uuids: Collection[str]) -> dict[str, servers.Server]:
        return servers.look_up_in_cell(self._context, uuids)

    def _hosts_of(self, providers: Collection[str]) -> list[str]:
        is_held = cells.NODES.c.uuid.in_(list(providers))
        return [node.host for node in cells.nodes(self._context, is_held)]
