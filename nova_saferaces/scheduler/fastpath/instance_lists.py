"""Each host's instances for one request, read only if something asks."""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable, Iterable
import copy
import functools
from typing import Dict, List, Tuple

from nova import context as nova_context
from nova import objects
from nova.scheduler import host_manager
import sqlalchemy as sa

from nova_saferaces.cloud import cells as cell_dbs
from nova_saferaces.cloud import servers
from nova_saferaces.db import engine

# A context that points at a cell, and the UUIDs on each of its hosts.
_CellsServers = Tuple[nova_context.RequestContext, Dict[str, List[str]]]


class InstanceLists:
    def __init__(
        self,
        context: nova_context.RequestContext,
        cells: Iterable[objects.CellMapping],
        states: Collection[host_manager.HostState],
        manager: host_manager.HostManager,
    ) -> None:
        self._context = context
        self._cells = {cell.uuid: cell for cell in cells}
        self._states = states
        self._manager = manager
        self._read: dict[Hashable, _CellsServers] = {}

    def __deepcopy__(self, memo: object) -> InstanceLists:
        return self  # A filter may copy a HostState, which refers to us.

    @functools.cached_property
    def _cell_of(self) -> dict[str, str]:
        return {state.host: state.cell_uuid for state in self._states}

    def of(
        self, host: str, only: frozenset[str] | None = None
    ) -> dict[str, objects.Instance]:
        """Given `only`, it may leave out all other servers."""
        reported = self._manager._instance_info.get(host)
        if reported and reported.get('updated'):
            # dict.copy is one step, which no update can interrupt.
            tracked = reported['instances'].copy()
            return {uuid: _lazy_copy(each) for uuid, each in tracked.items()}
        cell_uuid = self._cell_of[host]
        if (cell_uuid, only) not in self._read:
            self._read[cell_uuid, only] = self._read_cell(cell_uuid, only)
        cell_context, uuids = self._read[cell_uuid, only]
        return {
            uuid: objects.Instance(cell_context, uuid=uuid)
            for uuid in uuids[host]
        }

    def _read_cell(
        self, cell_uuid: str, only: frozenset[str] | None
    ) -> _CellsServers:
        table = servers.INSTANCES
        query = sa.select(table.c.host, table.c.uuid).where(
            table.c.deleted == 0
        )
        hosts = [h for h, cell in self._cell_of.items() if cell == cell_uuid]
        key = table.c.host if only is None else table.c.uuid

        def read(conn: sa.engine.Connection) -> dict[str, list[str]]:
            uuids = collections.defaultdict(list)
            for chunk in engine.chunks(hosts if only is None else only):
                rows = conn.execute(query.where(key.in_(chunk)))
                for host, uuid in rows:
                    uuids[host].append(uuid)
            return uuids

        cell = self._cells[cell_uuid]
        with nova_context.target_cell(self._context, cell) as cell_context:
            return cell_context, cell_dbs.in_cell(cell_context, read)


def _lazy_copy(instance: objects.Instance) -> objects.Instance:
    """A copy to write on. Lazy loads go through the original, which keeps
    them for later requests as it does in Nova."""
    twin = object.__new__(type(instance))
    twin.__dict__ = {
        name: copy.copy(value) if isinstance(value, (dict, set)) else value
        for name, value in instance.__dict__.copy().items()
        # Such as the flavor, which is copied when it is first read.
        if not isinstance(value, objects.base.NovaObject)
    }
    twin.obj_load_attr = lambda name: setattr(
        twin, name, copy.deepcopy(getattr(instance, name))
    )
    twin.obj_attr_is_set = lambda name: (
        instance.obj_attr_is_set(name)
        or type(twin).obj_attr_is_set(twin, name)
    )
    return twin
