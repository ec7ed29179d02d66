"""Words the fault of a server whose build or move failed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nova import exception
from nova.conductor import manager

from nova_saferaces.db import outages


class Faults(manager.ComputeTaskManager):
    def _set_vm_state_and_notify(
        self,
        context: Any,
        instance_uuid: str,
        method: str,
        updates: dict[str, Any],
        ex: Exception,
        request_spec: Any,
    ) -> None:
        # Nova would show only the name of the exception's class.
        if isinstance(ex, outages.ERRORS):
            ex = exception.NovaException(outages.MESSAGE)
        super()._set_vm_state_and_notify(
            context, instance_uuid, method, updates, ex, request_spec
        )


def while_handling(
    error: Exception, record: Callable[..., object], *args: Any
) -> None:
    """Nova records a fault from the exception that is being handled."""
    traceback = error.__traceback__
    try:
        raise error
    except Exception:
        # Or it would grow with each try.
        error.__traceback__ = traceback
        record(*args)
