"""Admits boots against quota one at a time in each project.

Nova's own checks decide, and word the refusal. While they run, the servers
that are admitted but not yet counted are added to the usage they see.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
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
        stock = super()._provision_instances
        options = dict(base_options)

        def provision(at_least: int) -> Any:
            base_options.update(options)  # Each try takes some out.
            return stock(
                context,
                flavor,
                at_least,
                max_count,
                base_options,
                boot_meta,
                security_groups,
                block_device_mapping,
                *args,
                **kwargs,
            )

        if not conf.is_on('admit_quota') or _has_no_quotas():
            return provision(min_count)
        schema.ensure()
        root = block_device_mapping and block_device_mapping.root_bdm()
        is_bfv = bool(root and root.is_volume)
        wanted = unbuilt.of_request(
            flavor, boot_meta, context.user_id, max_count, is_bfv
        )
        deadline = time.monotonic() + CONF.saferaces.lease_wait
        try:
            with contextlib.suppress(_Miscounted, leases.Lost):
                return _admit_if_all_fits(
                    context, wanted, min_count, provision
                )
            while True:
                with contextlib.suppress(_Miscounted):
                    return _admit_exactly(
                        context, wanted, min_count, provision
                    )
                if time.monotonic() >= deadline:
                    break
                time.sleep(_RECOUNT_PAUSE)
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
            _current.admission = None
            admission.on_admitted()
        return super()._get_volumes_for_bdms(*args, **kwargs)


def _admit_if_all_fits(
    context: Any,
    wanted: unbuilt.Unbuilt,
    min_count: int,
    provision: Callable[[int], Any],
) -> Any:
    """The usual case. The turn does not cover the count, which may be slow."""
    with contextlib.ExitStack() as reservation:
        with leases.hold(f'quota:{context.project_id}') as turn:
            admission = _Admission(context, exact=False)
            reserved = reservation.enter_context(_reserve(context, wanted))
            turn.check()
        # If we stalled, a request that did not count us has taken it away.
        admission.on_admitted = reserved.check
        with _counting(admission, recount=min_count < wanted.count):
            return provision(wanted.count)


def _admit_exactly(
    context: Any,
    wanted: unbuilt.Unbuilt,
    min_count: int,
    provision: Callable[[int], Any],
) -> Any:
    """Near the limit: count while no other request can be admitted."""
    with contextlib.ExitStack() as reservation, contextlib.ExitStack() as held:
        turn = held.enter_context(leases.hold(f'quota:{context.project_id}'))
        admission = _Admission(context, exact=True)

        def trade_turn_for_reservation() -> None:
            # Given a range, counting too much would admit too few.
            if min_count < wanted.count and not admission.was_exact():
                raise _Miscounted()
            reservation.enter_context(_reserve(context, wanted))
            turn.check()
            held.close()

        admission.on_admitted = trade_turn_for_reservation
        with _counting(admission):
            return provision(min_count)


def _reserve(context: Any, wanted: unbuilt.Unbuilt) -> Any:
    name = unbuilt.reservation_prefix(context.project_id) + uuid.uuid4().hex
    return leases.hold(name, note=wanted.as_note())


@contextlib.contextmanager
def _counting(admission: _Admission, recount: bool = False) -> Iterator[None]:
    """Let a refusal stand only if the count behind it was exact."""
    _current.admission = admission
    try:
        yield
    except exception.TooManyInstances:
        if _current.admission and (recount or not admission.was_exact()):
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
