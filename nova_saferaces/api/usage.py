"""Adds to Nova's counts of a project's usage the servers that they miss."""

from __future__ import annotations

from collections.abc import Callable
import functools
import threading
from typing import Any

from nova import quota
from nova.limit import placement as unified_limits
from oslo_config import cfg

from nova_saferaces import plugin
from nova_saferaces.api import unbuilt

CONF = cfg.CONF


class Admission:
    """One count of a project's usage, made during the project's turn."""

    def __init__(self, context: Any, exact: bool) -> None:
        self._context = context
        self.user_id = context.user_id
        #: If not, a server may be counted twice: fine, if all fits anyway.
        self._exact = exact
        self._unbuilt = unbuilt.read(context)
        self._missed: dict[Callable[..., Any], list[unbuilt.Unbuilt]] = {}
        #: Called once Nova's checks have passed.
        self.on_admitted: Callable[[], None] = lambda: None

    def missed_by(
        self, which: Callable[..., list[unbuilt.Unbuilt]]
    ) -> list[unbuilt.Unbuilt]:
        """Call before Nova counts, so that a server is never missed."""
        if which not in self._missed:
            self._missed[which] = (
                which(self._context, self._unbuilt)
                if self._exact and self._unbuilt
                else self._unbuilt
            )
        return self._missed[which]

    def was_exact(self) -> bool:
        if not self._unbuilt:
            return True
        return (
            self._exact
            and all(each.instance_uuid for each in self._unbuilt)
            and all(
                which(self._context, missed) == missed
                for which, missed in self._missed.items()
            )
        )


class _Current(threading.local):
    #: While there is none, Nova's counts are left as they are.
    admission: Admission | None = None


current = _Current()


def install(patch: plugin.Patch) -> None:
    # Each is what one way of counting ends in.
    for module, name, add in (
        (quota, '_instances_cores_ram_count_legacy', _add_to_cells),
        (
            quota,
            '_instances_cores_ram_count_api_db_placement',
            _add_to_placement,
        ),
        (unified_limits, '_get_usage', _add_to_limits),
    ):
        patch(module, name, _topped_up(getattr(module, name), add))


def _topped_up(
    count: Callable[..., Any], add: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(count)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        admission = current.admission
        if admission is None:
            return count(*args, **kwargs)
        return add(admission, functools.partial(count, *args, **kwargs))

    return wrapper


def _add_to_cells(admission: Admission, count: Callable[[], Any]) -> Any:
    missed = admission.missed_by(unbuilt.not_in_cells)
    return _add_by_scope(count(), missed, missed, admission)


def _add_to_placement(admission: Admission, count: Callable[[], Any]) -> Any:
    missed = admission.missed_by(unbuilt.not_in_placement)
    return _add_by_scope(count(), _unmapped(missed), missed, admission)


def _add_to_limits(admission: Admission, count: Callable[[], Any]) -> Any:
    missed = admission.missed_by(unbuilt.not_in_placement)
    usage = count()
    extra = unbuilt.totals(missed)
    extra['servers'] = unbuilt.totals(_unmapped(missed))['instances']
    if (
        CONF.workarounds.unified_limits_count_pcpu_as_vcpu
        and 'class:PCPU' not in usage
    ):
        extra['class:VCPU'] += extra['class:PCPU']
    return {name: used + extra[name] for name, used in usage.items()}


def _unmapped(missed: list[unbuilt.Unbuilt]) -> list[unbuilt.Unbuilt]:
    """Servers are counted by their mappings, which the API itself makes."""
    return [each for each in missed if not each.instance_uuid]


def _add_by_scope(
    usage: dict[str, dict[str, int]],
    as_servers: list[unbuilt.Unbuilt],
    as_resources: list[unbuilt.Unbuilt],
    admission: Admission,
) -> dict[str, dict[str, int]]:
    def totals(scope: str, missed: list[unbuilt.Unbuilt]) -> Any:
        return unbuilt.totals(
            each
            for each in missed
            if scope == 'project' or each.user_id == admission.user_id
        )

    for scope, used in usage.items():
        resources = totals(scope, as_resources)
        used['instances'] += totals(scope, as_servers)['instances']
        used['cores'] += resources['cores']
        used['ram'] += resources['ram']
    return usage
