"""Passes each of Nova's checks of a counted limit through `admission`.

Nova still decides, and words the refusal. What a request reserves is held
until Nova has made its records.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
import contextlib
import dataclasses
import functools
import threading
from typing import Any

from nova import exception
from nova import objects
from nova.compute import api as compute_api
from nova.context import RequestContext
from nova.db.api import models
from nova.limit import utils as limit_utils
import sqlalchemy as sa

from nova_saferaces.api import admission
from nova_saferaces.api import checks
from nova_saferaces.api import pending
from nova_saferaces.db import engine

_MEMBERS = models.InstanceGroupMember.__table__
_MEMBERS_OF = sa.select(_MEMBERS.c.instance_uuid).where(
    _MEMBERS.c.group_id == sa.bindparam('group_id')
)


@dataclasses.dataclass
class _Request:
    held: contextlib.ExitStack
    server: checks.RequestedServer | None = None
    #: The most rows that it adds to any table.
    count: int = 1
    #: The checks that it has passed. Nova repeats some.
    passed: set[str] = dataclasses.field(default_factory=set)

    def admit(self, check: admission.Check) -> bool:
        with _as_current(None):  # The check calls what we have wrapped.
            is_reserved = admission.admit(check, self.held)
        self.passed.add(check.lease_name)
        return is_reserved


class _Current(threading.local):
    #: While there is none, Nova's checks are left as they are.
    request: _Request | None = None


_current = _Current()


@contextlib.contextmanager
def _as_current(request: _Request | None) -> Iterator[None]:
    outer, _current.request = _current.request, request
    try:
        yield
    finally:
        _current.request = outer


@contextlib.contextmanager
def _request(
    server: checks.RequestedServer | None = None, count: int = 1
) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with _as_current(_Request(held, server, count)):
            yield


def dispatch(
    stock: Callable[..., object], *args: Any, **kwargs: Any
) -> object:
    with _request():
        return stock(*args, **kwargs)


def _during_a_request(check: Callable[..., object]) -> Callable[..., object]:
    """Hands `check` the current request. With none, only Nova's is called."""

    def call(
        stock: Callable[..., object], *args: Any, **kwargs: Any
    ) -> object:
        if _current.request is None:
            return stock(*args, **kwargs)
        return check(_current.request, stock, *args, **kwargs)

    return call


class API(compute_api.API):
    """Records what a request's servers will become, for the checks to see."""

    def _provision_instances(
        self,
        context: RequestContext,
        flavor: objects.Flavor,
        min_count: int,
        max_count: int,
        base_options: object,
        boot_meta: dict[str, Any],
        security_groups: object,
        block_device_mapping: objects.BlockDeviceMappingList,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        root = block_device_mapping and block_device_mapping.root_bdm()
        is_bfv = bool(root and root.is_volume)
        server = checks.RequestedServer(context, flavor, is_bfv, boot_meta)
        with _request(server, max_count):
            return super()._provision_instances(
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

    def _check_quota_for_upsize(
        self,
        context: RequestContext,
        instance: objects.Instance,
        current_flavor: objects.Flavor,
        new_flavor: objects.Flavor,
        is_bfv: bool,
        is_revert: bool,
    ) -> None:
        _will_become(context, instance, new_flavor, is_bfv)
        super()._check_quota_for_upsize(
            context, instance, current_flavor, new_flavor, is_bfv, is_revert
        )

    def _check_quota_unshelve_offloaded(
        self,
        context: RequestContext,
        instance: objects.Instance,
        request_spec: objects.RequestSpec,
    ) -> None:
        is_bfv = 'is_bfv' in request_spec and request_spec.is_bfv
        _will_become(context, instance, instance.flavor, is_bfv)
        super()._check_quota_unshelve_offloaded(
            context, instance, request_spec
        )

    def restore(
        self, context: RequestContext, instance: objects.Instance
    ) -> None:
        # Leave its disk out, since it has kept its allocation.
        _will_become(context, instance, instance.flavor, is_bfv=True)
        super().restore(context, instance)


def _will_become(
    context: RequestContext,
    instance: objects.Instance,
    flavor: objects.Flavor,
    is_bfv: bool,
) -> None:
    if _current.request:
        _current.request.server = checks.RequestedServer(
            context, flavor, is_bfv, instance=instance
        )


@_during_a_request
def check_deltas(
    request: _Request,
    stock: Callable[..., None],
    context: RequestContext,
    deltas: dict[str, int],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Legacy quota."""

    def ask(amount: int | None = None) -> None:
        asked = dict.fromkeys(deltas, amount) if amount else deltas
        stock(context, asked, *args, **kwargs)

    def ask_with_present_members(amount: int) -> None:
        # Nova would count the members that it read as the request began.
        if amount != admission.BEYOND_ANY_LIMIT:
            rows = engine.rows(_MEMBERS_OF, group_id=args[0].id)
            args[0].members = [row.instance_uuid for row in rows]
        ask(amount)

    if limit_utils.use_unified_limits() or not any(deltas.values()):
        ask()
    elif 'cores' in deltas:
        too_much = functools.partial(ask, admission.BEYOND_ANY_LIMIT)
        _admit_servers(request, deltas.get('instances') or 1, ask, too_much)
    elif 'server_group_members' in deltas:
        name, group = 'server_group_members', args[0]
        _admit_rows(request, name, group.uuid, ask_with_present_members)
    else:
        _admit_rows(request, min(deltas), args[0], ask)


@_during_a_request
def enforce_db_limit(
    request: _Request,
    stock: Callable[..., None],
    context: RequestContext,
    entity_type: str,
    entity_scope: str,
    delta: int,
) -> None:
    """Unified limits on key pairs, server groups and their members."""
    ask = functools.partial(stock, context, entity_type, entity_scope)
    if limit_utils.use_unified_limits() and delta:
        _admit_rows(request, entity_type, entity_scope, ask)
    else:
        ask(delta)


@_during_a_request
def enforce_servers(
    request: _Request, stock: Callable[..., int], *args: Any, **kwargs: Any
) -> int:
    """Unified limits on servers. Returns how many of a range fit."""
    *subject, least, most = args

    def ask(at_least: int, at_most: int) -> int:
        with _as_current(None):  # Nova's function calls itself.
            return stock(*subject, at_least, at_most, **kwargs)

    if not limit_utils.use_unified_limits() or not request.server:
        return ask(least, most)
    beyond = admission.BEYOND_ANY_LIMIT
    too_much = functools.partial(ask, beyond, beyond)
    count: int = most
    while True:
        try:
            exactly = functools.partial(ask, count, count)
            _admit_servers(request, count, exactly, too_much)
            return count
        except exception.OverQuota:
            if count <= least:
                raise
        count = checks.most_that_fit(request.server, ask, least, count - 1)


def _admit_servers(
    request: _Request,
    count: int,
    ask: Callable[[], object],
    ask_too_much: Callable[[], object],
) -> None:
    server = request.server
    if not server:
        ask()
        return
    check = checks.Servers(server, count, ask, ask_too_much)
    if request.admit(check) and server.instance:
        # This runs just before the reservation ends.
        request.held.callback(
            pending.record_change,
            server.project_id,
            server.context.request_id,
            dataclasses.replace(
                check.size, instance_uuid=server.instance.uuid
            ),
        )


def _admit_rows(
    request: _Request, name: str, owner: str, ask: Callable[[int], object]
) -> None:
    check = checks.Rows(name, owner, request.count, ask)
    if check.lease_name in request.passed:
        ask(1)
    else:
        request.admit(check)
