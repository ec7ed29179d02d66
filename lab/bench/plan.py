"""What is measured, on how many hosts, and how often."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

STOCK = 'stock'
PROTECTED = 'protected'
#: No scheduler: only the write to placement that each request must make.
FLOOR = 'floor'

#: A turn with streams has more rounds until they have made so many requests,
#: or a fast contender's p99 would rest on too few.
STREAMED_PER_TURN = 75


class Case(NamedTuple):
    title: str
    servers: int = 1
    #: In each round.
    requests: int = 1
    at_once: int = 1
    new_shapes: bool = False
    tracking: bool = True
    beside_audit: bool = False
    #: Each round asks for other racks, so that in time it meets every host.
    roams: bool = False
    #: Callers that ask for one server after another while a round lasts.
    streams: int = 0
    #: Real boots on a whole lab, and not only calls to a scheduler.
    through_api: bool = False
    #: Each contender's rounds come in at most so many turns.
    turns: int = 1


CASES = {
    'seen': Case('1 server, shape seen recently', turns=4),
    'new': Case('1 server, new shape', new_shapes=True, turns=4),
    'untracked': Case('1 server, tracking off', tracking=False),
    'multi': Case('100 servers', servers=100, turns=2),
    'busy': Case('100 servers, busy cloud', servers=100, streams=3, turns=4),
    'crowd': Case(
        '200 boots into one group',
        requests=200,
        at_once=200,
        through_api=True,
    ),
    'burst': Case(
        '32 requests at once',
        requests=32,
        at_once=32,
        new_shapes=True,
        turns=4,
    ),
    'huge': Case('1,000 servers', servers=1000),
    'memory': Case(
        '25 at once, all over the cloud', requests=100, at_once=25, roams=True
    ),
    'unaudited': Case('1 server, before the periodic audit'),
    'audited': Case('1 server, during the periodic audit', beside_audit=True),
}

#: By number of hosts and case: the rounds for each contender. Tracking is
#: turned off last, and the audit on.
ROUNDS = {
    14: {
        'seen': {STOCK: 120, PROTECTED: 120, FLOOR: 40},
        'crowd': {PROTECTED: 1, STOCK: 1},
    },
    100: {
        'seen': {STOCK: 20, PROTECTED: 40, FLOOR: 20},
        'new': {STOCK: 20, PROTECTED: 20},
        'busy': {STOCK: 4, PROTECTED: 8},
    },
    1000: {
        'seen': {STOCK: 12, PROTECTED: 100, FLOOR: 40},
        'new': {STOCK: 12, PROTECTED: 20},
        'multi': {STOCK: 2, PROTECTED: 6, FLOOR: 4},
        'burst': {STOCK: 4, PROTECTED: 12, FLOOR: 4},
        'untracked': {STOCK: 4, PROTECTED: 60},
    },
    10000: {
        'seen': {STOCK: 2, PROTECTED: 40, FLOOR: 40},
        'new': {PROTECTED: 2},
        'huge': {PROTECTED: 2, FLOOR: 2},
        'memory': {PROTECTED: 50},
        'unaudited': {PROTECTED: 60},
        'audited': {PROTECTED: 120},
    },
}


def select(
    sizes: Collection[int], cases: Collection[str]
) -> dict[int, dict[str, dict[str, int]]]:
    """The part of ROUNDS that has these sizes and cases."""
    chosen = {
        hosts: {case: rounds[case] for case in rounds if case in cases}
        for hosts, rounds in ROUNDS.items()
        if hosts in sizes
    }
    return {hosts: rounds for hosts, rounds in chosen.items() if rounds}
