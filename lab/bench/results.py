"""Measurements, and whether they meet the targets."""

from __future__ import annotations

from collections.abc import Sequence
import dataclasses
import math
import statistics
from typing import NamedTuple

from lab.bench.plan import CASES
from lab.bench.plan import FLOOR
from lab.bench.plan import PROTECTED
from lab.bench.plan import STOCK


def p99(times: Sequence[float]) -> float:
    """By nearest rank: the slowest, of fewer than 100 requests."""
    return sorted(times)[math.ceil(0.99 * len(times)) - 1]


@dataclasses.dataclass
class Result:
    hosts: int
    case: str
    contender: str
    #: Of each request, as its caller saw it.
    times_ms: list[float]
    #: The time for which any request was outstanding.
    busy_ms: float
    #: The meter's totals, divided by the number of requests.
    per_request: dict[str, float]
    #: The largest worker's resident size after each round.
    worker_mb: list[float]
    #: Of each single boot that a stream made meanwhile.
    streamed_ms: list[float] = dataclasses.field(default_factory=list)
    #: Requests that got no host, the streams' included.
    refused: int = 0

    @property
    def p50(self) -> float:
        return statistics.median(self.times_ms)

    @property
    def p99(self) -> float:
        return p99(self.times_ms)

    @property
    def throughput(self) -> float:
        """Servers a second."""
        servers = len(self.times_ms) * CASES[self.case].servers
        return 1000 * servers / self.busy_ms


def joined(parts: Sequence[Result]) -> Result:
    """One contender's turns at one case, as one result."""
    times = [time for part in parts for time in part.times_ms]
    used = {
        key: sum(p.per_request[key] * len(p.times_ms) for p in parts)
        / len(times)
        for key in parts[0].per_request
    }
    return dataclasses.replace(
        parts[0],
        times_ms=times,
        busy_ms=sum(part.busy_ms for part in parts),
        per_request=used,
        worker_mb=[size for part in parts for size in part.worker_mb],
        streamed_ms=[time for part in parts for time in part.streamed_ms],
        refused=sum(part.refused for part in parts),
    )


class Verdict(NamedTuple):
    title: str
    measured: float
    bound: float
    is_ceiling: bool = False
    unit: str = 'x'

    @property
    def is_met(self) -> bool:
        if self.is_ceiling:
            return self.measured <= self.bound
        return self.measured >= self.bound


# Hosts, case, and how many times faster than stock.
_SPEED_UPS = [
    (1000, 'seen', 6),
    (1000, 'new', 2.5),
    (1000, 'untracked', 15),
    (1000, 'multi', 7),
    (1000, 'burst', 10),
    (100, 'busy', 3),
    (14, 'seen', 1),
    (14, 'crowd', 1),
]


def verdicts(results: Sequence[Result]) -> list[Verdict]:
    """Of the targets for which there are measurements."""
    found = {(r.hosts, r.case, r.contender): r for r in results}
    judged = []
    for hosts, case, bound in _SPEED_UPS:
        stock = found.get((hosts, case, STOCK))
        ours = found.get((hosts, case, PROTECTED))
        if stock and ours:
            gain = stock.p50 / ours.p50
            if CASES[case].at_once > 1:
                gain = ours.throughput / stock.throughput
            title = f'{CASES[case].title}, {hosts:,} hosts'
            judged.append(Verdict(f'{title}: gain over stock', gain, bound))
            judged += _fairness_verdicts(title, stock, ours)
    for case, baseline, against, bound in (
        ('seen', (1000, 'seen', PROTECTED), '1,000 hosts', 2),
        ('huge', (10000, 'huge', FLOOR), 'the floor', 3),
        ('audited', (10000, 'unaudited', PROTECTED), 'before it', 1.2),
    ):
        ours = found.get((10000, case, PROTECTED))
        if ours and baseline in found:
            title = f'{CASES[case].title}, 10,000 hosts: time over {against}'
            ratio = ours.p50 / found[baseline].p50
            judged.append(Verdict(title, ratio, bound, is_ceiling=True))
    soak = found.get((10000, 'memory', PROTECTED))
    return judged + (_memory_verdicts(soak) if soak else [])


def _fairness_verdicts(
    title: str, stock: Result, ours: Result
) -> list[Verdict]:
    """A gain must not come from delaying or refusing others."""
    case = CASES[ours.case]
    judged = []
    if case.streams:
        ratio = p99(ours.streamed_ms) / p99(stock.streamed_ms)
        measure = f"{title}: single boots' p99 over stock's"
        judged.append(Verdict(measure, ratio, 1, is_ceiling=True))
    if case.streams or case.through_api:
        measure = f'{title}: refused'
        judged.append(
            Verdict(measure, ours.refused, 0, is_ceiling=True, unit='')
        )
    return judged


def _memory_verdicts(soak: Result) -> list[Verdict]:
    sizes = soak.worker_mb
    # The first fifth fills the caches.
    fifth = max(1, len(sizes) // 5)
    second, last = max(sizes[fifth:][:fifth] or sizes), max(sizes[-fifth:])
    title = f'Largest worker in {len(soak.times_ms):,} requests, 10,000 hosts'
    return [
        Verdict(title, max(sizes), 1024, is_ceiling=True, unit=' MB'),
        Verdict(
            'Its size in the last fifth of them over the second',
            last / second,
            1.05,
            is_ceiling=True,
        ),
    ]
