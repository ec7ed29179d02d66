"""Hands a build or a move to its host, and notes that it was handed over."""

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


@contextlib.contextmanager
def noting_messages() -> Iterator[list[str]]:
    """Yields a list of the messages that may have reached a host."""
    _current.messages = []
    try:
        yield _current.messages
    finally:
        _current.messages = None


def _note(message: str) -> None:
    """Call before sending: a cast that raises may still be delivered."""
    if getattr(_current, 'messages', None) is not None:
        _current.messages.append(message)


class ComputeAPI(rpcapi.ComputeAPI):
    def prep_resize(self, *args: Any, **kwargs: Any) -> Any:
        _note('prep_resize')
        return super().prep_resize(*args, **kwargs)

    def prep_snapshot_based_resize_at_dest(
        self, *args: Any, **kwargs: Any
    ) -> Any:
        _note('prep_snapshot_based_resize_at_dest')
        return super().prep_snapshot_based_resize_at_dest(*args, **kwargs)

    def live_migration(self, *args: Any, **kwargs: Any) -> Any:
        _note('live_migration')
        return super().live_migration(*args, **kwargs)

    def rebuild_instance(self, *args: Any, **kwargs: Any) -> Any:
        _note('rebuild_instance')
        return super().rebuild_instance(*args, **kwargs)

    def unshelve_instance(self, *args: Any, **kwargs: Any) -> Any:
        _note('unshelve_instance')
        return super().unshelve_instance(*args, **kwargs)

    def start_instance(self, *args: Any, **kwargs: Any) -> Any:
        _note('start_instance')
        return super().start_instance(*args, **kwargs)

    def build_and_run_instance(self, ctxt: Any, **kwargs: Any) -> Any:
        _note('build_and_run_instance')
        batch = batches.current()
        if batch:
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
