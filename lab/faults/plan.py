"""Which faults a seed stands for, and when."""

from __future__ import annotations

from collections.abc import Sequence
import dataclasses
import random

# How often each fault comes up in one pass through the deck.
DECK = {
    'kill-scheduler': 2,
    'stop-scheduler': 2,
    'kill-conductor': 3,
    'stop-conductor': 2,
    'kill-api': 1,
    'stop-api': 1,
    'kill-holder': 2,
    'stop-holder': 2,
    'kill-compute': 2,
    'stop-compute': 2,
    'kill-placement': 1,
    'stop-placement': 1,
    'restart-broker': 1,
    'restart-database': 1,
    'down-placement': 2,
    'slow-placement': 1,
    '5xx-placement': 2,
    'drop-reply-placement': 2,
    'lose-messages': 2,
    'duplicate-messages': 2,
    'lose-operation': 8,
    'delay-operation': 4,
    'late-operation': 4,
}
#: What a highly available lab has in place of `restart-database`.
CLUSTER = {
    'kill-cluster': 2,
    'lag-cluster': 4,
    'read-only-cluster': 1,
    'reroute-cluster': 3,
}
HA_DECK = {**DECK, 'restart-database': 0, **CLUSTER}

# Seconds. Only in a calm are refusals judged and most operations recovered,
# so there is one between passes.
WARM_UP = 10.0
CALM = 40.0
GAP = (1.0, 5.0)
LENGTH = (2.0, 9.0)


@dataclasses.dataclass(frozen=True)
class Step:
    # Seconds after the step before.
    delay: float
    # Whether every earlier fault has to be over before the delay starts.
    after_calm: bool
    kind: str
    role: str
    seconds: float
    # Picks the victim.
    seed: int


def make(
    seed: int, count: int, only: Sequence[str] = (), ha: bool = False
) -> list[Step]:
    rng = random.Random(f'faults {seed}')
    odds = HA_DECK if ha else DECK
    deck = list(only) or [n for n, times in odds.items() for _ in range(times)]
    between_calms = sum(odds.values())
    names: list[str] = []
    while len(names) < count:
        names += rng.sample(deck, len(deck))
    del names[count:]
    for first in range(0, count, between_calms):
        # Just before a calm, or its connection would break before its fence.
        one_pass = slice(first, first + between_calms)
        names[one_pass] = sorted(names[one_pass], key='late-operation'.__eq__)
    steps = []
    for index, name in enumerate(names):
        kind, _, role = name.rpartition('-')
        calm = index % between_calms == 0
        delay = (CALM if index else WARM_UP) if calm else rng.uniform(*GAP)
        seconds = rng.uniform(*LENGTH)
        steps.append(
            Step(delay, calm, kind, role, seconds, rng.getrandbits(32))
        )
    return steps
