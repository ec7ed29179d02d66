"""Makes a failed evacuation end with its migration in `error`.

Left `accepted`, the migration has the source host destroy the guest and its
local disks when it returns.
"""

from __future__ import annotations

from typing import Any

from nova import exception
from nova import objects
from nova.conductor import manager
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces.claims.request import field

LOG = logging.getLogger(__name__)

_NOVA_CLEANS_UP = (
    exception.NoValidHost,
    exception.UnsupportedPolicyException,
    exception.AllocationUpdateFailed,
)


class Evacuations(manager.ComputeTaskManager):
    def rebuild_instance(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        try:
            super().rebuild_instance(context, instance, *args, **kwargs)
        except Exception:
            if kwargs.get('recreate') and conf.is_on('release_claims'):
                _fail_migration(context, instance.uuid)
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


def _fail_migration(context: Any, instance_uuid: str) -> None:
    try:
        migration = objects.Migration.get_by_instance_and_status(
            context, instance_uuid, 'accepted'
        )
    except exception.MigrationNotFoundByStatus:
        return
    migration.status = 'error'
    migration.save()
