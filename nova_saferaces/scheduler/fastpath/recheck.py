"""Has placement confirm the providers of predicted candidates.

A change of traits or inventory raises a provider's generation. Reading that
costs far less than an `in_tree` query, on a cloud of any size.
"""

from __future__ import annotations

from collections.abc import Callable, Set
from concurrent import futures
import functools
import math
import threading
import time
from typing import TypeVar

from nova.context import RequestContext

from nova_saferaces import errors
from nova_saferaces import threads
from nova_saferaces.scheduler.fastpath import providers
from nova_saferaces.scheduler.fastpath.providers import Provider

T = TypeVar('T')


class Recheck:
    """For one index. Requests that arrive together share its reads."""

    def __init__(self) -> None:
        self._read: dict[tuple[str, bool], tuple[float, Provider]] = {}
        self._locks: dict[str, threading.Lock] = {}

    def since(
        self,
        began: float,
        context: RequestContext,
        predicted: providers.Tree,
        has_aggregates: bool,
        claimed: Set[str],
    ) -> providers.Tree:
        """Those providers as they were after `began`.

        Their aggregates are read only if the request `has_aggregates`.
        Raises ConcurrentChange if one is gone, or is in another tree.
        """

        def read(uuid: str) -> Provider:
            key = uuid, has_aggregates
            with self._locks.setdefault(uuid, threading.Lock()):
                if self._read.get(key, (-math.inf,))[0] < began:
                    self._read[key] = (
                        time.monotonic(),
                        _current(
                            context, *key, predicted[uuid], uuid in claimed
                        ),
                    )
                return self._read[key][1]

        reads = {
            uuid: in_background(context, functools.partial(read, uuid))
            for uuid in predicted
        }
        return {uuid: each.result() for uuid, each in reads.items()}


def _current(
    context: RequestContext,
    uuid: str,
    has_aggregates: bool,
    last: Provider,
    is_claimed: bool,
) -> Provider:
    reading, root = providers.Reading(context), last['root_provider_uuid']
    if uuid != root or not (has_aggregates or is_claimed):
        body = reading.about(uuid)
        generation = body['generation']
        if body['root_provider_uuid'] != root:
            raise errors.ConcurrentChange()
    if has_aggregates:  # Before microversion 1.19 they raise no generation.
        body = reading.about(uuid, '/aggregates')
        generation = body['resource_provider_generation']
        last = {**last, 'aggregates': body['aggregates']}
    if is_claimed:  # That raises it too. Its room is left to the next claim.
        return {**last, 'traits': reading.about(uuid, '/traits')['traits']}
    if generation == last['generation']:
        return last
    kept = {'aggregates': last['aggregates'], 'root_provider_uuid': root}
    return reading.provider(uuid, generation, kept)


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
