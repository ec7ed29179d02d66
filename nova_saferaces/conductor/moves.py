"""Makes a move that fails in the conductor leave its server as it was."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
from typing import Any

from nova import exception
from nova.conductor import manager
from oslo_log import log as logging

from nova_saferaces.claims import request as requests
from nova_saferaces.conductor import dispatch
from nova_saferaces.conductor import failed_moves
from nova_saferaces.conductor import give_up
from nova_saferaces.db import cleanups
from nova_saferaces.db import outages

LOG = logging.getLogger(__name__)

_NOVA_CLEANS_UP = (
    exception.NoValidHost,
    exception.UnsupportedPolicyException,
    exception.AllocationUpdateFailed,
)


class Moves(manager.ComputeTaskManager):
    def _cold_migrate(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._moving(context, instance, 'migrate_server', 'resize_prep'):
            super()._cold_migrate(context, instance, *args, **kwargs)

    def _live_migrate(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._moving(context, instance, 'migrate_server', 'migrating'):
            super()._live_migrate(context, instance, *args, **kwargs)

    def rebuild_instance(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with contextlib.ExitStack() as stack:
            if kwargs.get('recreate'):
                stack.enter_context(
                    self._moving(
                        context, instance, 'rebuild_server', 'rebuilding'
                    )
                )
            super().rebuild_instance(context, instance, *args, **kwargs)

    def unshelve_instance(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._moving(context, instance, 'unshelve', 'unshelving'):
            super().unshelve_instance(context, instance, *args, **kwargs)

    def _schedule_instances(
        self, context: Any, request_spec: Any, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return super()._schedule_instances(
                context, request_spec, *args, **kwargs
            )
        except _NOVA_CLEANS_UP:
            raise
        except Exception as error:
            # Of the callers here, only an evacuation ignores a host.
            if not requests.field(request_spec, 'ignore_hosts'):
                raise
            LOG.exception('Scheduling an evacuation failed')
            reason = f'Scheduling failed ({type(error).__name__}).'
            if isinstance(error, outages.ERRORS):
                reason = outages.MESSAGE
            raise exception.NoValidHost(reason=reason) from error

    @contextlib.contextmanager
    def _moving(
        self, context: Any, instance: Any, method: str, task_state: str
    ) -> Iterator[None]:
        """`method` names it in notifications. The API set `task_state`."""
        move = failed_moves.Move(self, context, instance, method, task_state)
        try:
            move.note_holdings()
            with dispatch.noting_messages() as move.messages:
                yield
        except Exception as error:
            move.error = error
            raise
        finally:
            # Nova does not raise when it finds no host for an unshelve.
            if move.error or not move.messages:
                cleanups.run(f'undo the move of {instance.uuid}', move.undo)
            give_up.free_if_deleted(context, instance.uuid)
