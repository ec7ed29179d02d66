"""Nova's aggregate changes, one at a time across the cloud."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent import futures
import contextlib
import functools
from typing import Any

from nova import exception
from nova import objects
from nova.compute import api as compute_api
from nova.context import RequestContext
from nova.db.api import api as api_db
from nova.scheduler.client import query
from oslo_log import log as logging
from sqlalchemy import orm

from nova_saferaces import errors
from nova_saferaces import mode
from nova_saferaces import threads
from nova_saferaces.api import http_errors
from nova_saferaces.cloud import placement
from nova_saferaces.coordination import aggregate_sync
from nova_saferaces.db import leases
from nova_saferaces.db import schema

LOG = logging.getLogger(__name__)

_FANOUT_DEADLINE = 5

_held: threads.Current[leases.Lease] = threads.Current()


def _unless_shadow(ours: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(ours)
    def method(self: AggregateAPI, *args: Any, **kwargs: Any) -> object:
        if mode.is_shadow():
            return getattr(self._stock, ours.__name__)(*args, **kwargs)
        return ours(self, *args, **kwargs)

    return method


class AggregateAPI(compute_api.AggregateAPI):
    def __init__(self) -> None:
        super().__init__()
        self._stock = AggregateAPI.__bases__[0]()
        self.query_client = _FanoutWithDeadline()

    @property
    def placement_client(self) -> object:
        return _FirstNodeClient() if _held.get() else super().placement_client

    @_unless_shadow
    def update_aggregate(self, *args: Any, **kwargs: Any) -> object:
        with _serialized():
            return super().update_aggregate(*args, **kwargs)

    @_unless_shadow
    def update_aggregate_metadata(self, *args: Any, **kwargs: Any) -> object:
        with _serialized():
            return super().update_aggregate_metadata(*args, **kwargs)

    @_unless_shadow
    def delete_aggregate(self, *args: Any, **kwargs: Any) -> object:
        with _serialized():
            return super().delete_aggregate(*args, **kwargs)

    @_unless_shadow
    def add_host_to_aggregate(self, *args: Any) -> objects.Aggregate:
        with _synced(*args, joins=True):
            return super().add_host_to_aggregate(*args)

    @_unless_shadow
    def remove_host_from_aggregate(self, *args: Any) -> objects.Aggregate:
        with _synced(*args, joins=False):
            return super().remove_host_from_aggregate(*args)

    def ensure_no_instances_need_to_move_az_when_host_removed(
        self, context: RequestContext, aggregate: objects.Aggregate, host: str
    ) -> None:
        """Nova would keep a host that has servers in two zones for ever."""
        if not _may_leave_second_zone(context, aggregate, host):
            super().ensure_no_instances_need_to_move_az_when_host_removed(
                context, aggregate, host
            )


def _may_leave_second_zone(
    context: RequestContext, aggregate: objects.Aggregate, host: str
) -> bool:
    """Whether it has another zone, and no server that asked for this one."""
    zone = aggregate.availability_zone
    its = objects.AggregateList.get_by_host(context, host) if zone else ()
    if not {each.availability_zone for each in its} - {zone, None}:
        return False
    specs = (
        objects.RequestSpec.get_by_instance_uuid(context, each.uuid)
        for each in objects.InstanceList.get_by_host(context, host, [])
    )
    return all(spec.availability_zone != zone for spec in specs)


def check_lease(session: orm.Session) -> None:
    """Before each commit: stop Nova's own change if our lease is gone."""
    lease = _held.get()
    if lease and session.get_bind().engine is api_db.get_engine():
        lease.check(session)


@contextlib.contextmanager
def _serialized() -> Iterator[leases.Lease]:
    try:
        with http_errors.outage_is_503():
            schema.ensure()
            with leases.hold(aggregate_sync.LEASE) as lease, _held.set(lease):
                yield lease
    except errors.LeaseTimeout:
        raise http_errors.TryAgain(
            detail='Timed out waiting for other aggregate changes to finish.'
        ) from None
    except errors.LeaseLost:
        raise http_errors.TryAgain(
            detail='The change stalled and another one went ahead of it.'
        ) from None


@contextlib.contextmanager
def _synced(
    context: RequestContext, aggregate_id: int, host: str, *, joins: bool
) -> Iterator[None]:
    """Serialise a change of membership and bring placement in line.

    Operators edit the placement aggregates of bare metal nodes by hand, so a
    call that Nova refuses must leave them as they are.
    """
    with _serialized() as lease:
        try:
            aggregate = objects.Aggregate.get_by_id(context, aggregate_id)
        except exception.AggregateNotFound:
            aggregate = None  # Nova reports it, after its notification.
        if not aggregate or aggregate_sync.has_host(aggregate, host) == joins:
            yield
            return
        change = aggregate_sync.record_change(aggregate.uuid, host, joins)

        def finish() -> None:
            try:
                aggregate_sync.finish_change(context, change)
                lease.check()
                aggregate_sync.forget_change(change)
            except Exception as error:
                LOG.warning(
                    "Placement's aggregates for host %s are left to the "
                    'sweep: %r',
                    host,
                    error,
                )

        try:
            yield
        except exception.InvalidAggregateAction:
            # Nova refused before it wrote anything.
            aggregate_sync.forget_change(change)
            raise
        except exception.NovaException:
            finish()
            raise
        finish()


class _FirstNodeClient:
    """For Nova's own update of placement, which covers only a first node."""

    def aggregate_add_host(self, *args: Any, **kwargs: Any) -> None:
        """Left to `_synced`, which adds every node."""

    def aggregate_remove_host(self, *args: Any, **kwargs: Any) -> None:
        # Nova removes from placement first, so that an outage fails the call.
        remove = placement.Client().aggregate_remove_host
        try:
            remove(*args, **kwargs)
        except errors.PlacementUnavailable:
            # Only the reply may be lost. This reads before it writes again.
            remove(*args, **kwargs)


class _FanoutWithDeadline(query.SchedulerQueryClient):
    """Tells the schedulers in order, but does not wait out a dead broker."""

    def update_aggregates(self, *args: Any) -> None:
        _wait_a_while_for(super().update_aggregates, *args)

    def delete_aggregate(self, *args: Any) -> None:
        _wait_a_while_for(super().delete_aggregate, *args)


def _wait_a_while_for(send: Callable[..., None], *args: Any) -> None:
    def run() -> None:
        try:
            send(*args)
        except Exception:
            LOG.exception('Cannot tell the schedulers of an aggregate change')

    futures.wait([threads.start(run)], _FANOUT_DEADLINE)
