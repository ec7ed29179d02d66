"""Ends the servers that a failed build would leave in BUILD for ever."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
import contextlib
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.conductor import manager

from nova_saferaces.cloud import servers
from nova_saferaces.conductor import batches
from nova_saferaces.conductor import faults
from nova_saferaces.conductor import give_up
from nova_saferaces.db import cleanups


class FailedBuild:
    """It may have stopped anywhere, also half way through a burial."""

    def __init__(
        self,
        tasks: manager.ComputeTaskManager,
        context: Any,
        error: Exception,
        block_device_mapping: Any,
        tags: Any,
        batch: batches.Batch,
    ) -> None:
        self._tasks = tasks
        self._context = context
        self._error = error
        self._block_device_mapping = block_device_mapping
        self._tags = tags
        self._batch = batch

    def end(
        self, requests: Iterable[tuple[Any, Any]], then: Callable[[], None]
    ) -> None:
        """`requests` are each server's BuildRequest and RequestSpec."""
        left = collections.deque(
            (request, spec)
            for request, spec in requests
            if spec.instance_uuid not in self._batch.done
        )

        def end_all() -> None:
            while left:
                # A server that fails again does not hold up the others.
                left.rotate(-1)
                faults.while_handling(self._error, self._end_server, *left[-1])
                left.pop()
            then()

        cleanups.run(f'end failed build {self._context.request_id}', end_all)

    def _end_server(self, build_request: Any, spec: Any) -> None:
        context, uuid = self._context, spec.instance_uuid
        server = servers.look_up_mappings([uuid])[uuid]
        host = self._batch.hosts.get(uuid)
        if server.cell_uuid and not server.is_buried and not host:
            return  # An earlier delivery of the message built it.
        instance, cell = self._find_record(uuid, host)
        if server.deleted or not server.tracked:
            if instance and not server.cell_uuid:
                instance.destroy()  # The API could not find it to delete.
            give_up.free_unbuilt(context, uuid)
        elif instance:
            has_disks = bool(instance.get_bdms())
            self._tasks._cleanup_build_artifacts(
                context,
                self._error,
                [instance],
                [build_request],
                [spec],
                None if has_disks else self._block_device_mapping,
                self._tags,
                {uuid: cell},
            )
        else:
            self._tasks._bury_in_cell0(
                context,
                spec,
                self._error,
                build_requests=[build_request],
                block_device_mapping=self._block_device_mapping,
                tags=self._tags,
            )

    def _find_record(self, uuid: str, host: str | None) -> tuple[Any, Any]:
        """The server's record and cell, if it got as far as having them."""
        context = self._context
        cells = [objects.CellMapping.get_by_uuid(context, servers.CELL0)]
        if host:
            with contextlib.suppress(exception.HostMappingNotFound):
                mapping = objects.HostMapping.get_by_host(context, host)
                cells.insert(0, mapping.cell_mapping)
        for cell in cells:
            with nova_context.target_cell(context, cell) as cell_context:
                with contextlib.suppress(exception.InstanceNotFound):
                    instance = objects.Instance.get_by_uuid(
                        cell_context, uuid, expected_attrs=['flavor']
                    )
                    return instance, cell
        return None, None
