"""Asks placement whether reused candidates have kept their traits and
aggregates."""

from __future__ import annotations

from collections.abc import Iterable
import functools
import itertools
import time
from typing import Any

from nova_saferaces.cloud import placement
from nova_saferaces.scheduler import background
from nova_saferaces.scheduler.candidates import offers as candidates_module

_READS_AT_ONCE = 3


def still_match(
    context: Any,
    candidates: candidates_module.Candidates,
    chosen: Iterable[Any],
    since: float,
) -> bool:
    """Whether placement offered the `chosen` candidates at or after `since`.

    Reading a provider's traits costs far less than an `in_tree` query, and
    does not grow with the cloud.
    """
    began = time.monotonic()
    confirmed = candidates.confirmed_at
    doubted = {
        providers
        for providers in map(_providers_of, chosen)
        if confirmed.get(providers, candidates.asked_at) < since
    }
    summaries = candidates.summaries
    lineages = [
        {provider, summaries[provider]['root_provider_uuid']}
        for provider in frozenset().union(*doubted)
    ]
    everyone = set().union(*lineages)
    group = candidates.queries[0]._rg_by_id.get(None)
    has_aggregates = group and (group.aggregates or group.forbidden_aggregates)
    topics = ('traits', 'aggregates') if has_aggregates else ('traits',)
    now = _read_all(context, candidates.version, everyone, topics)
    if any(now[p, 'traits'] != set(summaries[p]['traits']) for p in everyone):
        return False
    for lineage in lineages if has_aggregates else ():
        member_of = {a for p in lineage for a in now[p, 'aggregates'] or ()}
        if member_of & group.forbidden_aggregates:
            return False
        if not all(map(member_of.intersection, group.aggregates)):
            return False
    confirmed.update(dict.fromkeys(doubted, began))
    return True


def _providers_of(candidate: Any) -> frozenset[str]:
    return frozenset(candidate['allocations']).union(
        *candidate['mappings'].values()
    )


def _read_all(
    context: Any,
    version: str | None,
    providers: Iterable[str],
    topics: Iterable[str],
) -> dict[tuple[str, str], set[str] | None]:
    """Each provider's traits or aggregates; None if it is gone."""

    def read(part: list[tuple[str, str]]) -> dict[Any, Any]:
        client, found = placement.Client(), {}
        for provider, topic in part:
            response = client.get(
                f'/resource_providers/{provider}/{topic}',
                version=version,
                global_request_id=context.global_id,
            )
            found[provider, topic] = (
                set(response.json()[topic]) if response.ok else None
            )
        return found

    wanted = list(itertools.product(providers, topics))
    if not wanted:
        return {}
    own, *others = (wanted[n::_READS_AT_ONCE] for n in range(_READS_AT_ONCE))
    reading = [
        background.start(context, functools.partial(read, part))
        for part in others
        if part
    ]
    answers = read(own)
    for each in reading:
        answers.update(each.result())
    return answers
