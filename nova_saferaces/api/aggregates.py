"""Nova's aggregate changes, one at a time across the cloud."""

from __future__ import annotations

from collections.abc import Callable, Iterator
import contextlib
import functools
import threading
from typing import Any

from nova import exception
from nova import objects
from nova.compute import api as compute_api
from nova.scheduler.client import query
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.api import http_errors
from nova_saferaces.cloud import placement
from nova_saferaces.coordination import aggregate_sync
from nova_saferaces.db import commit_guard
from nova_saferaces.db import leases
from nova_saferaces.db import schema

LOG = logging.getLogger(__name__)

_FANOUT_DEADLINE = 5


class AggregateAPI(compute_api.AggregateAPI):
    def __init__(self) -> None:
        super().__init__()
        if conf.is_on('serialize_aggregates'):
            self.query_client = _FanoutWithDeadline()

    @property
    def placement_client(self) -> Any:
        if conf.is_on('serialize_aggregates'):
            return _FirstNodeMirror()
        return super().placement_client

    def update_aggregate(
        self, context: Any, aggregate_id: Any, values: Any
    ) -> Any:
        with _serialized():
            return super().update_aggregate(context, aggregate_id, values)

    def update_aggregate_metadata(
        self, context: Any, aggregate_id: Any, metadata: Any
    ) -> Any:
        with _serialized():
            return super().update_aggregate_metadata(
                context, aggregate_id, metadata
            )

    def delete_aggregate(self, context: Any, aggregate_id: Any) -> Any:
        with _serialized():
            return super().delete_aggregate(context, aggregate_id)

    def add_host_to_aggregate(
        self, context: Any, aggregate_id: Any, host_name: str
    ) -> Any:
        with _mirrored(context, aggregate_id, host_name, joins=True):
            return super().add_host_to_aggregate(
                context, aggregate_id, host_name
            )

    def remove_host_from_aggregate(
        self, context: Any, aggregate_id: Any, host_name: str
    ) -> Any:
        with _mirrored(context, aggregate_id, host_name, joins=False):
            return super().remove_host_from_aggregate(
                context, aggregate_id, host_name
            )


@contextlib.contextmanager
def _serialized() -> Iterator[leases.Lease | None]:
    if not conf.is_on('serialize_aggregates'):
        yield None
        return
    try:
        with http_errors.outage_is_503():
            schema.ensure()
            with leases.hold(
                aggregate_sync.LEASE
            ) as lease, commit_guard.commits_need(lease):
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
def _mirrored(
    context: Any, aggregate_id: Any, host: str, joins: bool
) -> Iterator[None]:
    """Serialise a change of membership and bring placement in line.

    Operators sort bare metal nodes in placement by hand, so a call that Nova
    refuses must leave them as they are.
    """
    with _serialized() as lease:
        aggregate = lease and _find(context, aggregate_id)
        if (
            not lease
            or not aggregate
            or aggregate_sync.has_host(aggregate, host) == joins
        ):
            yield
            return
        note = aggregate_sync.record_change(aggregate.uuid, host, joins)
        finish = functools.partial(
            _finish_mirror, context, aggregate.uuid, host, note, lease
        )
        try:
            yield
        except exception.InvalidAggregateAction:
            aggregate_sync.forget_change(
                note
            )  # Refused before anything was written.
            raise
        except exception.NovaException:
            finish()
            raise
        finish()


def _find(context: Any, aggregate_id: Any) -> Any:
    try:
        return objects.Aggregate.get_by_id(context, aggregate_id)
    except exception.AggregateNotFound:
        return None  # Nova reports it, after its notification.


def _finish_mirror(
    context: Any,
    aggregate_uuid: str,
    host: str,
    note: str,
    lease: leases.Lease,
) -> None:
    try:
        aggregate_sync.finish_change(context, note, aggregate_uuid, host)
        lease.check()
        aggregate_sync.forget_change(note)
    except Exception as error:
        LOG.warning(
            "Placement's aggregates for host %s are left to the sweep: %r",
            host,
            error,
        )


class _FirstNodeMirror:
    """Stands in for the client with which Nova mirrors a host's first node."""

    def aggregate_add_host(self, *args: Any, **kwargs: Any) -> None:
        """Left to `_mirrored`, which adds every node."""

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

    sender = threading.Thread(target=run, name='fanout', daemon=True)
    sender.start()
    sender.join(_FANOUT_DEADLINE)
