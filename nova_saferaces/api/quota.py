"""Admits boots against quota one at a time in each project.

Nova's own checks decide, and word the refusal. While they run, `usage` adds
the servers that are admitted but not yet counted to what they see.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
import contextlib
import time
from typing import Any
import uuid

from nova import exception
from nova.compute import api as compute_api
from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import placement
from nova_saferaces import plugin
from nova_saferaces.api import errors
from nova_saferaces.api import unbuilt
from nova_saferaces.api import usage
from nova_saferaces.db import leases
from nova_saferaces.db import schema

CONF = cfg.CONF

_RECOUNT_PAUSE = 0.1


def install(patch: plugin.Patch) -> None:
    patch(compute_api, 'API', API)
    usage.install(patch)


class _Miscounted(Exception):
    """Servers moved on while they were being counted."""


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
        admission = usage.current.admission
        if admission:
            usage.current.admission = None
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
            admission = usage.Admission(context, exact=False)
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
        admission = usage.Admission(context, exact=True)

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
def _counting(
    admission: usage.Admission, recount: bool = False
) -> Iterator[None]:
    """Let a refusal stand only if the count behind it was exact."""
    usage.current.admission = admission
    try:
        yield
    except exception.TooManyInstances:
        if usage.current.admission and (recount or not admission.was_exact()):
            raise _Miscounted() from None
        raise
    finally:
        usage.current.admission = None


def _has_no_quotas() -> bool:
    return bool(CONF.quota.driver == 'nova.quota.NoopQuotaDriver')
