"""Asks placement whether reused candidates have kept their traits and
aggregates."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent import futures
import functools
import itertools
import time
from typing import Dict, Optional, Set, Tuple, TypeVar

from nova.context import RequestContext

from nova_saferaces import errors
from nova_saferaces import threads
from nova_saferaces.cloud import placement
from nova_saferaces.scheduler.candidates.offers import AllocationRequest
from nova_saferaces.scheduler.candidates.offers import Candidates

_READS_AT_ONCE = 3

T = TypeVar('T')
# Each provider's 'traits' or 'aggregates'; None if the provider is gone.
_Found = Dict[Tuple[str, str], Optional[Set[str]]]


def can_judge(candidates: Candidates) -> bool:
    """Not with aggregates in a numbered group, nor with sharing providers."""
    for query in candidates.queries:
        for suffix, group in query._rg_by_id.items():
            if suffix and (group.aggregates or group.forbidden_aggregates):
                return False
    return not any(
        'MISC_SHARES_VIA_AGGREGATE' in summary['traits']
        for summary in candidates.summaries.values()
    )


def still_match(
    context: RequestContext,
    candidates: Candidates,
    chosen: Iterable[AllocationRequest],
    since: float,
) -> bool:
    """Whether placement offered the `chosen` candidates at or after `since`.

    Reading a provider's traits costs far less than an `in_tree` query, and
    does not grow with the cloud.
    """
    began = time.monotonic()
    confirmed = candidates.confirmed_at
    unchecked = {
        providers
        for providers in map(_providers_of, chosen)
        if confirmed.get(providers, candidates.asked_at) < since
    }
    summaries = candidates.summaries
    with_roots = [
        {provider, summaries[provider]['root_provider_uuid']}
        for provider in frozenset().union(*unchecked)
    ]
    everyone = set().union(*with_roots)
    group = candidates.queries[0]._rg_by_id.get(None)
    has_aggregates = group and (group.aggregates or group.forbidden_aggregates)
    topics = ('traits', 'aggregates') if has_aggregates else ('traits',)
    now = _read_all(context, str(candidates.version), everyone, topics)
    if any(now[p, 'traits'] != set(summaries[p]['traits']) for p in everyone):
        return False
    for with_root in with_roots if has_aggregates else ():
        member_of = {a for p in with_root for a in now[p, 'aggregates'] or ()}
        if member_of & group.forbidden_aggregates:
            return False
        if not all(map(member_of.intersection, group.aggregates)):
            return False
    confirmed.update(dict.fromkeys(unchecked, began))
    return True


def _providers_of(candidate: AllocationRequest) -> frozenset[str]:
    return frozenset(candidate['allocations']).union(
        *candidate['mappings'].values()
    )


def _read_all(
    context: RequestContext,
    version: str,
    providers: Iterable[str],
    topics: Iterable[str],
) -> _Found:
    def read(part: list[tuple[str, str]]) -> _Found:
        client, found = placement.Client(), {}
        for provider, topic in part:
            url = f'/resource_providers/{provider}/{topic}'
            body = client.read_or_none(context, url, version)
            found[provider, topic] = set(body[topic]) if body else None
        return found

    wanted = list(itertools.product(providers, topics))
    if not wanted:
        return {}
    own, *others = (wanted[n::_READS_AT_ONCE] for n in range(_READS_AT_ONCE))
    reading = [
        in_background(context, functools.partial(read, part))
        for part in others
        if part
    ]
    answers = read(own)
    for each in reading:
        answers.update(each.result())
    return answers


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
