"""Lets requests of one shape share placement's recent answer.

Only hosts that gained something can be overlooked. Room that was lost is in
the journal or is refused by placement; traits and aggregates are checked
again for the hosts that are chosen.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
import dataclasses
import threading
import time
from typing import Any

from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import placement
from nova_saferaces.scheduler import candidates as candidates_module

CONF = cfg.CONF

#: With fewer providers a query costs no more than checking its answer.
MIN_PROVIDERS = 50
# Each server's hosts cost calls to check; a larger request asks anew.
_MAX_SERVERS = 3
_MAX_SHAPES = 32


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
    candidates: candidates_module.Candidates | None = None


class Recent:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots: dict[tuple[str, ...], _Slot] = {}

    def get(
        self,
        queries: Sequence[Any],
        aggregates: Any,
        max_age: float,
        ask: Callable[[], candidates_module.Candidates],
    ) -> tuple[candidates_module.Candidates, bool]:
        """Returns candidates, and whether another request asked for them."""
        shape = tuple(query.to_querystring() for query in queries)
        now = time.monotonic()
        with self._lock:
            self._drop_old(now, aggregates)
            slot = self._slots.get(shape)
            if slot is None or now - slot.asked_at >= max_age:
                slot, mine = None, _Slot(aggregates)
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
            mine.answered.set()

    def _drop_old(self, now: float, aggregates: Any) -> None:
        oldest = now - CONF.saferaces.candidate_reuse
        fresh = [
            (shape, slot)
            for shape, slot in self._slots.items()
            if slot.asked_at > oldest and slot.aggregates is aggregates
        ]
        self._slots = dict(fresh[-_MAX_SHAPES:])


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
) -> bool:
    """Whether placement would still offer the `chosen` candidates.

    Reading a provider's traits costs a sixth of an `in_tree` query, and does
    not grow with the cloud.
    """
    summaries = candidates.summaries
    providers = set()
    for candidate in chosen:
        providers.update(candidate['allocations'])
        providers.update(*candidate['mappings'].values())
    roots = {p: summaries[p]['root_provider_uuid'] for p in providers}
    providers.update(roots.values())
    client = placement.Client()

    def read(provider: str, what: str) -> set[str] | None:
        response = client.get(
            f'/resource_providers/{provider}/{what}',
            version=candidates.version,
            global_request_id=context.global_id,
        )
        return set(response.json()[what]) if response.ok else None

    if any(
        read(p, 'traits') != set(summaries[p]['traits']) for p in providers
    ):
        return False
    group = candidates.queries[0]._rg_by_id.get(None)
    if not group or not (group.aggregates or group.forbidden_aggregates):
        return True
    member_of = {p: read(p, 'aggregates') or set() for p in providers}
    for provider, root in roots.items():
        own = member_of[provider] | member_of[root]
        if own & group.forbidden_aggregates:
            return False
        if not all(own.intersection(any_of) for any_of in group.aggregates):
            return False
    return True
