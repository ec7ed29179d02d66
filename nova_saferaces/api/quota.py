"""Passes each of Nova's checks of a counted limit through `admission`.

Nova still decides, and words the refusal. What a request reserves is held
until Nova has made its records.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
import contextlib
import dataclasses
import functools
from typing import Any

from nova import exception
from nova import objects
from nova.compute import api as compute_api
from nova.context import RequestContext
from nova.db.api import models
from nova.limit import utils as limit_utils
import sqlalchemy as sa

from nova_saferaces import mode
from nova_saferaces import threads
from nova_saferaces.api import admission
from nova_saferaces.api import http_errors
from nova_saferaces.api import pending
from nova_saferaces.api import usage
from nova_saferaces.db import engine

_MEMBERS = models.InstanceGroupMember.__table__
_MEMBERS_OF = sa.select(_MEMBERS.c.instance_uuid).where(
    _MEMBERS.c.group_id == sa.bindparam('group_id')
)


@dataclasses.dataclass
class _Request:
    held: contextlib.ExitStack
    server: pending.PlannedServer | None = None
    #: The most rows that it adds to any table.
    count: int = 1
    #: The checks that it has passed. Nova repeats some.
    passed: set[str] = dataclasses.field(default_factory=set)

    def admit_servers(self, count: int, ask: Callable[[int], object]) -> None:
        server = self.server
        if not server:
            ask(count)
            return
        check = admission.Servers(server.project_id, count, ask, server)
        if self._admit(check) and server.instance:
            uuid = server.instance.uuid
            size = dataclasses.replace(check.size, instance_uuid=uuid)
            # This runs just before the reservation ends.
            self.held.callback(pending.record_change, server, size)

    def admit_rows(
        self, name: str, owner: str, ask: Callable[[int], object]
    ) -> None:
        # An admin may give any user ID, and a lease's name has a length limit.
        check = admission.Rows(f'{name}:{owner[:64]}', self.count, ask)
        if check.scope in self.passed:
            ask(1)
        else:
            self._admit(check)

    def _admit(self, check: admission.Check) -> bool:
        with _current.set(None):  # The check calls what we have wrapped.
            is_reserved = admission.admit(check, self.held)
        self.passed.add(check.scope)
        return is_reserved


# While there is none, Nova's checks are left as they are.
_current: threads.Current[_Request] = threads.Current()


@contextlib.contextmanager
def _request(
    server: pending.PlannedServer | None = None, count: int = 1
) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with _current.set(_Request(held, server, count)):
            yield


def dispatch(
    stock: Callable[..., object], *args: Any, **kwargs: Any
) -> object:
    with contextlib.nullcontext() if mode.is_shadow() else _request():
        return stock(*args, **kwargs)


class API(compute_api.API):
    """Records what a request's servers will become, for the checks to see."""

    def _provision_instances(self, *args: Any, **kwargs: Any) -> object:
        if mode.is_shadow():
            return super()._provision_instances(*args, **kwargs)
        context, flavor, _, max_count, _, image, _, disks = args[:8]
        root = disks and disks.root_bdm()
        is_bfv = bool(root and root.is_volume)
        server = pending.PlannedServer(context, flavor, is_bfv, image)
        with _request(server, max_count):
            return super()._provision_instances(*args, **kwargs)

    def _check_quota_for_upsize(self, *args: Any, **kwargs: Any) -> None:
        context, instance, _, new_flavor, is_bfv = args[:5]
        _will_become(context, instance, new_flavor, is_bfv)
        super()._check_quota_for_upsize(*args, **kwargs)

    def _check_quota_unshelve_offloaded(self, *args: Any) -> None:
        context, instance, spec = args
        is_bfv = 'is_bfv' in spec and spec.is_bfv
        _will_become(context, instance, instance.flavor, is_bfv)
        super()._check_quota_unshelve_offloaded(*args)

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
    if request := _current.get():
        request.server = pending.PlannedServer(
            context, flavor, is_bfv, instance=instance
        )


def check_deltas(
    stock: Callable[..., None],
    context: RequestContext,
    deltas: dict[str, int],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Legacy quota. `stock` is Nova's `Quotas.check_deltas`."""

    def ask(amount: int | None = None) -> None:
        asked = dict.fromkeys(deltas, amount) if amount else deltas
        stock(context, asked, *args, **kwargs)

    def ask_for_servers(count: int) -> None:
        ask(count if count == admission.BEYOND_ANY_LIMIT else None)

    def ask_with_present_members(amount: int) -> None:
        # Nova would count the members that it read as the request began.
        if amount != admission.BEYOND_ANY_LIMIT:
            rows = engine.rows(_MEMBERS_OF, group_id=args[0].id)
            args[0].members = [row.instance_uuid for row in rows]
        ask(amount)

    request = _current.get()
    is_legacy = not limit_utils.use_unified_limits()
    if not (request and is_legacy and any(deltas.values())):
        ask()
    elif 'cores' in deltas:
        request.admit_servers(deltas.get('instances') or 1, ask_for_servers)
    elif 'server_group_members' in deltas:
        name, group = 'server_group_members', args[0]
        request.admit_rows(name, group.uuid, ask_with_present_members)
    else:
        request.admit_rows(min(deltas), args[0], ask)


def enforce_db_limit(
    stock: Callable[..., None],
    context: RequestContext,
    entity_type: str,
    entity_scope: str,
    delta: int,
) -> None:
    """Unified limits on key pairs, server groups and their members."""
    ask = functools.partial(stock, context, entity_type, entity_scope)
    request = _current.get()
    if request and limit_utils.use_unified_limits() and delta:
        request.admit_rows(entity_type, entity_scope, ask)
    else:
        ask(delta)


def enforce_servers(
    stock: Callable[..., int], *args: Any, **kwargs: Any
) -> int:
    """Unified limits on servers. Returns how many of a range fit."""

    def ask(at_least: int, at_most: int) -> int:
        with _current.set(None):  # Nova's function calls itself.
            return stock(*args[:-2], at_least, at_most, **kwargs)

    request = _current.get()
    if not (request and request.server and limit_utils.use_unified_limits()):
        return stock(*args, **kwargs)
    least, count = args[-2:]
    while True:
        try:
            request.admit_servers(count, lambda n: ask(n, n))
            return count
        except exception.OverQuota:
            if count <= least:
                raise
        count = _most_that_fit(request.server, ask, least, count - 1)


def _most_that_fit(
    server: pending.PlannedServer,
    ask: Callable[[int, int], int],
    least: int,
    most: int,
) -> int:
    """How many servers of a range to try next. It reserves nothing."""
    with http_errors.outage_is_503():
        correction = usage.Correction(
            server.context, server.project_id, [], exact=True
        )
        fit = least
        with contextlib.suppress(exception.OverQuota):
            with usage.current.set(correction):
                fit = ask(least, most)
        return fit if correction.was_exact() else most
