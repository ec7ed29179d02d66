"""Reads and writes allocations. An unknown outcome is read back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import datetime
import email.utils
import time
from typing import Any, Dict

from nova.context import RequestContext
from nova.scheduler.client import report
from oslo_log import log as logging

from nova_saferaces import errors
from nova_saferaces.cloud import placement

LOG = logging.getLogger(__name__)

# The last microversion that does not ask for consumer generations.
_WITHOUT_GENERATIONS = '1.27'
# The first with consumer types.
_WITH_TYPES = '1.38'

#: Amounts by provider and resource class.
Amounts = Dict[str, Dict[str, int]]


@dataclasses.dataclass(frozen=True)
class Allocations:
    amounts: Amounts = dataclasses.field(default_factory=dict)
    generation: int | None = None
    owner: tuple[str, str] | None = None
    # Filled only when read in detail.
    changed_at: datetime.datetime | None = None
    consumer_type: str | None = None


@dataclasses.dataclass(frozen=True)
class Change:
    consumer: str
    before: Allocations
    after: Amounts


def amounts_of(allocation_request: Mapping[str, Any]) -> Amounts:
    return {
        provider: allocation['resources']
        for provider, allocation in allocation_request['allocations'].items()
    }


def as_request(amounts: Amounts) -> dict[str, Any]:
    return {
        'allocations': {
            provider: {'resources': resources}
            for provider, resources in amounts.items()
        }
    }


def read(
    context: RequestContext, consumer: str, in_detail: bool = False
) -> Allocations:
    url = f'/allocations/{consumer}'
    version = _WITH_TYPES if in_detail else report.CONSUMER_GENERATION_VERSION
    response = placement.Client().ask(context, url, version)
    body = placement.json_of(response, url)
    if not body['allocations']:
        return Allocations()
    owner = body['project_id'], body['user_id']
    held = Allocations(amounts_of(body), body['consumer_generation'], owner)
    if not in_detail:
        return held
    at = email.utils.parsedate_to_datetime(response.headers['Last-Modified'])
    kind = body['consumer_type']
    return dataclasses.replace(
        held,
        changed_at=at.replace(tzinfo=None),
        consumer_type=None if kind == 'unknown' else kind,
    )


def set_type(
    context: RequestContext, consumer: str, consumer_type: str
) -> None:
    client, url = placement.Client(), f'/allocations/{consumer}'
    body = client.read(context, url, _WITH_TYPES)
    body['consumer_type'] = consumer_type
    client.replace(context, url, body, _WITH_TYPES)


def consumers_on(context: RequestContext, provider: str) -> set[str]:
    url = f'/resource_providers/{provider}/allocations'
    return set(placement.Client().read(context, url)['allocations'])


def delete(context: RequestContext, consumer: str) -> bool:
    """Free all that a dead consumer holds; False if that was nothing."""
    response = placement.Client().delete(
        f'/allocations/{consumer}', global_request_id=context.global_id
    )
    if response.status_code not in (204, 404):
        raise errors.PlacementUnavailable(f'HTTP {response.status_code}')
    return bool(response.status_code == 204)


def write(
    context: RequestContext,
    changes: Sequence[Change],
    owner: tuple[str, str],
    check_leases: Callable[[], None] = lambda: None,
) -> None:
    """Make all the changes or none.

    Raises WriteRefused or ConcurrentChange if none was made, and
    PlacementUnavailable if that is not known.
    """
    try:
        return _post(context, changes, owner)
    except errors.ConcurrentChange:
        if any(change.before.amounts for change in changes):
            raise
    # A consumer exists but holds nothing. Placement creates consumers before
    # the transaction that fills them. So either such a write is still running,
    # and racing it could lose a consumer row, or placement died in between and
    # the row will never go away. Only time tells the two apart.
    patience = placement.longest_wait() * _patience(changes)
    deadline = time.monotonic() + patience
    while True:
        expired = time.monotonic() >= deadline
        if any(read(context, change.consumer).amounts for change in changes):
            raise errors.ConcurrentChange()
        check_leases()
        try:
            return _post(context, changes, owner, generations=not expired)
        except errors.ConcurrentChange:
            if time.monotonic() >= deadline + patience:
                raise
            time.sleep(min(1, patience / 4))


def _patience(changes: Sequence[Change]) -> float:
    return 1 + len(changes) / 100


def _post(
    context: RequestContext,
    changes: Sequence[Change],
    owner: tuple[str, str],
    generations: bool = True,
) -> None:
    body = {}
    for change in changes:
        body[change.consumer] = consumer = as_request(change.after)
        consumer['project_id'], consumer['user_id'] = owner
        if generations:
            consumer['consumer_generation'] = change.before.generation
    version = report.CONSUMER_GENERATION_VERSION
    try:
        response = placement.Client(_patience(changes), reads_back=True).post(
            '/allocations',
            body,
            version=version if generations else _WITHOUT_GENERATIONS,
            global_request_id=context.global_id,
        )
    except errors.PlacementUnavailable as error:
        # All of them, since a duplicate may have made part of the same write.
        if any(read(context, c.consumer).amounts != c.after for c in changes):
            raise
        LOG.info('Placement made the write but lost its reply (%s)', error)
        return
    if response.status_code == 204:
        return
    if 'consumer generation conflict' in response.text:
        raise errors.ConcurrentChange()
    raise errors.WriteRefused(' '.join(response.text.split()))
