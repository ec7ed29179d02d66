"""Lets requests of one shape share placement's recent answer.

Only hosts that gained something can be overlooked. Room that was lost is in
the journal or is refused by placement; traits and aggregates are checked
again for the hosts that are chosen.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
import dataclasses
import functools
import itertools
import math
import threading
import time
from typing import Any

from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import placement
from nova_saferaces.scheduler import background
from nova_saferaces.scheduler import candidates as candidates_module

CONF = cfg.CONF

#: With fewer providers a query costs no more than checking its answer.
MIN_PROVIDERS = 50
# Each server's hosts cost calls to check; a larger request asks anew.
_MAX_SERVERS = 3
# In all the answers that a worker keeps. Each takes a few kilobytes.
_MAX_PROVIDERS = 30000
_READS_AT_ONCE = 3


def window(server_count: int) -> float:
    """How old an answer this request may use, in seconds."""
    allowed = (
        server_count <= _MAX_SERVERS
        and conf.is_on('verify_aggregates')
        and conf.is_on('count_claims_in_flight')
    )
    return float(CONF.saferaces.candidate_reuse) if allowed else 0


@dataclasses.dataclass
class _Slot:
    aggregates: Any
    asked_at: float = dataclasses.field(default_factory=time.monotonic)
    answered: threading.Event = dataclasses.field(
        default_factory=threading.Event
    )
    # Age counts from here, or the answers that take placement longest, and
    # are most worth keeping, would be too old on arrival.
    answered_at: float = math.inf
    candidates: candidates_module.Candidates | None = None

    def is_younger_than(self, seconds: float) -> bool:
        return seconds > 0 and time.monotonic() - self.answered_at < seconds


class Recent:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: Oldest first.
        self._slots: dict[tuple[str, ...], _Slot] = {}

    def look_back(self) -> float:
        """How long ago the oldest answer that is of use was asked for."""
        now, max_age = time.monotonic(), window(1)
        with self._lock:
            kept = [
                slot.asked_at
                for slot in self._slots.values()
                if slot.is_younger_than(max_age)
                and (slot.candidates or not slot.answered.is_set())
            ]
        return now - min(kept, default=now)

    def get(
        self,
        queries: Sequence[Any],
        aggregates: Any,
        max_age: float,
        ask: Callable[[], candidates_module.Candidates],
    ) -> tuple[candidates_module.Candidates, bool]:
        """Returns candidates, and whether another request asked for them."""
        shape = tuple(query.to_querystring() for query in queries)
        with self._lock:
            self._drop_old(aggregates)
            slot = self._slots.get(shape)
            if slot is None or not slot.is_younger_than(max_age):
                slot, mine = None, _Slot(aggregates)
                self._slots.pop(shape, None)
                self._slots[shape] = mine
        if slot is not None:
            slot.answered.wait()
            if slot.candidates:
                return slot.candidates, True
            return ask(), False
        try:
            answer = ask()
            if _is_reusable(answer):
                mine.candidates = answer
            return answer, False
        finally:
            mine.answered_at = time.monotonic()
            mine.answered.set()

    def _drop_old(self, aggregates: Any) -> None:
        max_age, space = window(1), _MAX_PROVIDERS
        for shape, slot in reversed(list(self._slots.items())):
            space -= len(slot.candidates.summaries) if slot.candidates else 1
            if (
                space < 0
                or not _are_alike(slot.aggregates, aggregates)
                or not slot.is_younger_than(max_age)
            ):
                del self._slots[shape]


def _are_alike(one: Any, other: Any) -> bool:
    # Requests that meet a change at once each make their own view of it.
    return one is other or (one and other and one.rows == other.rows)


def _is_reusable(candidates: candidates_module.Candidates) -> bool:
    """Whether `still_match` can judge these candidates."""
    summaries = candidates.summaries
    if len(summaries) < MIN_PROVIDERS:
        return False
    for query in candidates.queries:
        for suffix, group in query._rg_by_id.items():
            if suffix and (group.aggregates or group.forbidden_aggregates):
                return False
    # A sharing provider depends on aggregates that we cannot see.
    return not any(
        'MISC_SHARES_VIA_AGGREGATE' in summary['traits']
        for summary in summaries.values()
    )


def still_match(
    context: Any,
    candidates: candidates_module.Candidates,
    chosen: Iterable[Any],
    since: float = math.inf,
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

    def read(share: list[tuple[str, str]]) -> dict[Any, Any]:
        client, found = placement.Client(), {}
        for provider, topic in share:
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
        background.start(context, functools.partial(read, share))
        for share in others
        if share
    ]
    answers = read(own)
    for each in reading:
        answers.update(each.result())
    return answers
