"""Hands a build to its host, with all that a reschedule will need."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
import threading
from typing import Any

from nova.compute import rpcapi
from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces.conductor import batches

CONF = cfg.CONF

_current = threading.local()


@contextlib.contextmanager
def keeping_rules_of(group: Any) -> Iterator[None]:
    """Nova rebuilds a rescheduled request, and drops its group's rules."""
    _current.rules = group and group.rules
    try:
        yield
    finally:
        _current.rules = None


class ComputeAPI(rpcapi.ComputeAPI):
    def build_and_run_instance(self, ctxt: Any, **kwargs: Any) -> Any:
        batch = batches.current()
        if batch:
            # Before the cast: one that raises may still have been delivered.
            batch.done.add(kwargs['instance'].uuid)
            if conf.is_on('ensure_retry'):
                _ensure_retry(
                    kwargs['filter_properties'], kwargs['host'], kwargs['node']
                )
        rules = getattr(_current, 'rules', None)
        if rules and kwargs['request_spec'].instance_group:
            kwargs['request_spec'].instance_group._rules = rules
        return super().build_and_run_instance(ctxt, **kwargs)


def _ensure_retry(properties: dict[str, Any], host: str, node: str) -> None:
    """Count the first attempt, unless Nova has or there is no second."""
    is_forced = any(
        len(properties.get(key) or ()) == 1
        for key in ('force_hosts', 'force_nodes')
    )
    if is_forced or CONF.scheduler.max_attempts == 1:
        return
    if not properties.get('retry'):
        properties['retry'] = {'num_attempts': 1, 'hosts': [[host, node]]}
