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

#: Labs: the usual one; with a site's plugins; with NUMA, PCI and vGPUs; and a
#: whole one, for real boots.
USUAL, SITE, DEVICES, WHOLE = 'usual', 'site', 'devices', 'whole'


class Case(NamedTuple):
    title: str
    servers: int = 1
    #: In each round.
    requests: int = 1
    at_once: int = 1
    lab: str = USUAL
    #: The kind of `traffic` to send, with every host's rows rewritten before
    #: each request. Without it, all requests are small ones.
    traffic: str | None = None
    #: Seconds to wait before each round.
    pause: float = 0
    warms_up: bool = True
    is_refused: bool = False
    new_shapes: bool = False
    tracking: bool = True
    beside_audit: bool = False
    #: Each round asks for other racks, so that in time it meets every host.
    roams: bool = False
    #: Callers that ask for one server after another while a round lasts.
    streams: int = 0
    #: Each contender's rounds come in at most so many turns.
    turns: int = 1


CASES = {
    'first': Case("A worker's first request", warms_up=False),
    'everyday': Case('Everyday traffic', traffic='everyday', turns=4),
    'paused': Case('Everyday, a minute apart', traffic='everyday', pause=61),
    'site': Case(
        "Everyday, with a site's plugins",
        lab=SITE,
        traffic='everyday',
        turns=4,
    ),
    **{
        name: Case(f'{title} flavors', lab=DEVICES, traffic=name, turns=2)
        for name, title in (
            ('numa', 'NUMA'),
            ('pinned', 'Pinned'),
            ('pci', 'PCI'),
            ('vgpu', 'vGPU'),
        )
    },
    'too-large': Case(
        'No host has room', traffic='too-large', is_refused=True, turns=2
    ),
    'filtered': Case(
        'No host passes', traffic='filtered', is_refused=True, turns=2
    ),
    'untracked': Case('1 server, tracking off', tracking=False),
    'multi': Case('100 servers', servers=100, turns=2),
    'busy': Case('100 servers, busy cloud', servers=100, streams=3, turns=4),
    'boot': Case('A whole boot', lab=WHOLE, turns=2),
    'crowd': Case(
        '200 boots into one group', requests=200, at_once=200, lab=WHOLE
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
    'idle': Case('Idle, with 8 workers'),
    'unaudited': Case('1 server, before the periodic audit'),
    'audited': Case('1 server, during the periodic audit', beside_audit=True),
}

#: By number of hosts and case: the rounds for each contender. Cases that
#: change the lab come last.
ROUNDS = {
    14: {
        'everyday': {STOCK: 60, PROTECTED: 60, FLOOR: 40},
        'boot': {PROTECTED: 20, STOCK: 20},
        'crowd': {STOCK: 1, PROTECTED: 1},
    },
    100: {'busy': {STOCK: 4, PROTECTED: 8}},
    1000: {
        'first': {STOCK: 2, PROTECTED: 2},
        'everyday': {STOCK: 40, PROTECTED: 40, FLOOR: 40},
        'paused': {PROTECTED: 3},
        'too-large': {STOCK: 20, PROTECTED: 20},
        'filtered': {STOCK: 10, PROTECTED: 10},
        'multi': {STOCK: 2, PROTECTED: 6, FLOOR: 4},
        'burst': {STOCK: 2, PROTECTED: 12, FLOOR: 4},
        'untracked': {STOCK: 4, PROTECTED: 40},
        'site': {STOCK: 20, PROTECTED: 20},
        **{
            name: {STOCK: 6, PROTECTED: 6}
            for name in ('numa', 'pinned', 'pci', 'vgpu')
        },
    },
    10000: {
        'everyday': {PROTECTED: 100, FLOOR: 40},
        'huge': {PROTECTED: 2, FLOOR: 2},
        'memory': {PROTECTED: 15},
        'idle': {PROTECTED: 1},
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
