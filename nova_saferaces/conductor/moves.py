"""Makes a move that fails in the conductor leave its server as it was."""

from __future__ import annotations

from typing import Any

from nova import exception
from nova import objects
from nova.conductor import manager
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces.claims.request import field
from nova_saferaces.conductor import give_up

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
        try:
            super()._cold_migrate(context, instance, *args, **kwargs)
        except Exception:
            give_up.after_failed_move(context, instance.uuid)
            raise

    def _live_migrate(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        try:
            super()._live_migrate(context, instance, *args, **kwargs)
        except Exception:
            give_up.after_failed_move(context, instance.uuid)
            raise

    def rebuild_instance(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        try:
            super().rebuild_instance(context, instance, *args, **kwargs)
        except Exception:
            if kwargs.get('recreate') and conf.is_on('release_claims'):
                _fail_evacuation(context, instance.uuid)
            raise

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
            is_evacuation = field(request_spec, 'ignore_hosts')
            if not (is_evacuation and conf.is_on('release_claims')):
                raise
            LOG.exception('Scheduling an evacuation failed')
            raise exception.NoValidHost(
                reason=f'Scheduling failed ({type(error).__name__}).'
            ) from error


def _fail_evacuation(context: Any, instance_uuid: str) -> None:
    """Left `accepted`, it has the source host destroy the guest on return."""
    try:
        migration = objects.Migration.get_by_instance_and_status(
            context, instance_uuid, 'accepted'
        )
    except exception.MigrationNotFoundByStatus:
        return
    migration.status = 'error'
    migration.save()
