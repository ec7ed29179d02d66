"""Has placement confirm the traits and aggregates of predicted candidates.

Their room is left to the claim. These reads cost far less than an `in_tree`
query, and do not grow with the cloud.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set
from concurrent import futures
import functools
import math
import time
from typing import Any, TypeVar

from nova.context import RequestContext

from nova_saferaces import errors
from nova_saferaces import threads
from nova_saferaces.cloud import placement
from nova_saferaces.scheduler.candidates.offers import AllocationRequest
from nova_saferaces.scheduler.fastpath import providers

_READS_AT_ONCE = 3

T = TypeVar('T')


class Recheck:
    """Requests that arrive together share its reads."""

    def __init__(self) -> None:
        # By provider and topic: when it was asked, and the names if it exists.
        self._read: dict[tuple[str, str], tuple[float, set[str] | None]] = {}

    def confirms(
        self,
        context: RequestContext,
        chosen: Iterable[AllocationRequest],
        predicted: Mapping[str, Any],
        names: Mapping[str, Set[str]],
        since: float,
    ) -> bool:
        """Whether, after `since`, they had just the `predicted` `names`.

        `names` has the 'traits' and the 'aggregates' that matter.
        """
        uuids = {uuid for each in chosen for uuid in each['allocations']}
        uuids.update([predicted[uuid]['root_provider_uuid'] for uuid in uuids])
        wanted = [(u, topic) for u in uuids for topic in names if names[topic]]
        never = (-math.inf, None)
        due = [key for key in wanted if self._read.get(key, never)[0] < since]
        own, *others = (due[n::_READS_AT_ONCE] for n in range(_READS_AT_ONCE))
        reads = [
            in_background(context, functools.partial(self._ask, context, part))
            for part in others
            if part
        ]
        self._ask(context, own)
        for each in reads:
            each.result()
        for uuid, topic in wanted:
            asked_at, now = self._read[uuid, topic]
            if asked_at < since or now is None:
                return False
            if now.symmetric_difference(predicted[uuid][topic]) & names[topic]:
                return False
        return True

    def _ask(
        self, context: RequestContext, keys: list[tuple[str, str]]
    ) -> None:
        for uuid, topic in keys:
            url, began = (
                f'/resource_providers/{uuid}/{topic}',
                time.monotonic(),
            )
            body = placement.Client().read_or_none(
                context, url, providers.VERSION
            )
            if began >= self._read.get((uuid, topic), (began,))[0]:
                names = set(body[topic]) if body else None
                self._read[uuid, topic] = began, names


def in_background(
    context: RequestContext, ask_placement: Callable[[], T]
) -> futures.Future[T]:
    def run() -> T:
        context.update_store()  # For the request ID in log lines.
        return ask_placement()

    try:
        return threads.start(run)
    except RuntimeError as error:
        raise errors.PlacementUnavailable(
            f'no thread to ask it: {error}'
        ) from None
