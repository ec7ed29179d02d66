"""Admits boots against quota one at a time in each project.

Nova's own checks decide, and word the refusal. While they run, the servers
that are admitted but not yet counted are added to the usage they see.
"""

from __future__ import annotations

from collections.abc import Callable
import contextlib
import functools
import threading
import time
from typing import Any
import uuid

from nova import exception
from nova import quota
from nova.compute import api as compute_api
from nova.limit import placement as unified_limits
from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import placement
from nova_saferaces import plugin
from nova_saferaces.api import errors
from nova_saferaces.api import unbuilt
from nova_saferaces.db import leases
from nova_saferaces.db import schema

CONF = cfg.CONF

_RECOUNT_PAUSE = 0.1

_current = threading.local()


def install(patch: plugin.Patch) -> None:
    patch(compute_api, 'API', API)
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


class _Miscounted(Exception):
    """Servers moved on while they were being counted."""


class _Admission:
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


class API(compute_api.API):
    def _provision_instances(
        self,
        context: Any,
        flavor: Any,
        min_count: int,
        max_count: int,
        base_options: Any,
        boot_meta: Any,
        security_groups: Any,
        block_device_mapping: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        provision = functools.partial(
            super()._provision_instances,
            context,
            flavor,
            min_count,
            max_count,
            base_options,
            boot_meta,
            security_groups,
            block_device_mapping,
            *args,
            **kwargs,
        )
        if not conf.is_on('admit_quota') or _has_no_quotas():
            return provision()
        schema.ensure()
        root = block_device_mapping and block_device_mapping.root_bdm()
        wanted = unbuilt.of_flavor(
            flavor, context.user_id, max_count, bool(root and root.is_volume)
        )
        # Given a range, counting too much would admit too few.
        is_range = min_count < max_count
        exact = is_range
        deadline = time.monotonic() + CONF.saferaces.lease_wait
        try:
            while True:
                options = dict(base_options)
                try:
                    return _admit(context, wanted, exact, is_range, provision)
                except _Miscounted:
                    base_options.update(options)
                if exact and time.monotonic() >= deadline:
                    break
                time.sleep(_RECOUNT_PAUSE if exact else 0)
                exact = True
        except (leases.Timeout, leases.Lost):
            pass
        except placement.Unavailable:
            raise errors.TryAgain(detail='Placement is unavailable.') from None
        raise errors.TryAgain(
            detail="Timed out counting the project's usage against its quota."
        )

    def _get_volumes_for_bdms(self, *args: Any, **kwargs: Any) -> Any:
        # Nova's first step after its checks, and the first that may be slow.
        admission = getattr(_current, 'admission', None)
        if admission:
            admission.on_admitted()
        return super()._get_volumes_for_bdms(*args, **kwargs)


def _admit(
    context: Any,
    wanted: unbuilt.Unbuilt,
    exact: bool,
    is_range: bool,
    provision: Callable[[], Any],
) -> Any:
    project_id = context.project_id
    with contextlib.ExitStack() as reservation, contextlib.ExitStack() as turn:
        lease = turn.enter_context(leases.hold(f'quota:{project_id}'))
        admission = _Admission(context, exact)

        def trade_turn_for_reservation() -> None:
            _current.admission = None
            if is_range and not admission.was_exact():
                raise _Miscounted()
            name = unbuilt.reservation_prefix(project_id) + uuid.uuid4().hex
            reservation.enter_context(leases.hold(name, note=wanted.as_note()))
            lease.check()
            turn.close()

        admission.on_admitted = trade_turn_for_reservation
        _current.admission = admission
        try:
            return provision()
        except exception.TooManyInstances:
            if _current.admission and not admission.was_exact():
                raise _Miscounted() from None
            raise
        finally:
            _current.admission = None


def _has_no_quotas() -> bool:
    return bool(CONF.quota.driver == 'nova.quota.NoopQuotaDriver')


def _topped_up(
    count: Callable[..., Any], add: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(count)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        admission = getattr(_current, 'admission', None)
        if admission is None:
            return count(*args, **kwargs)
        return add(admission, functools.partial(count, *args, **kwargs))

    return wrapper


def _add_to_cells(admission: _Admission, count: Callable[[], Any]) -> Any:
    missed = admission.missed_by(unbuilt.not_in_cells)
    return _add_by_scope(count(), missed, missed, admission)


def _add_to_placement(admission: _Admission, count: Callable[[], Any]) -> Any:
    missed = admission.missed_by(unbuilt.not_in_placement)
    return _add_by_scope(count(), _unmapped(missed), missed, admission)


def _add_to_limits(admission: _Admission, count: Callable[[], Any]) -> Any:
    missed = admission.missed_by(unbuilt.not_in_placement)
    usage = count()
    extra = unbuilt.totals(missed)
    extra['servers'] = unbuilt.totals(_unmapped(missed))['instances']
    return {name: used + extra[name] for name, used in usage.items()}


def _unmapped(missed: list[unbuilt.Unbuilt]) -> list[unbuilt.Unbuilt]:
    """Servers are counted by their mappings, which the API itself makes."""
    return [each for each in missed if not each.instance_uuid]


def _add_by_scope(
    usage: dict[str, dict[str, int]],
    as_servers: list[unbuilt.Unbuilt],
    as_resources: list[unbuilt.Unbuilt],
    admission: _Admission,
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
