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
from lab.bench.plan import WHOLE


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
    (1000, 'everyday', 8),
    (1000, 'site', 5),
    (1000, 'numa', 4),
    (1000, 'pinned', 4),
    (1000, 'pci', 4),
    (1000, 'vgpu', 4),
    (1000, 'too-large', 1),
    (1000, 'filtered', 1),
    (1000, 'first', 1),
    (1000, 'untracked', 15),
    (1000, 'multi', 7),
    (1000, 'burst', 10),
    (100, 'busy', 3),
    (14, 'everyday', 1),
    (14, 'boot', 1),
    (14, 'crowd', 1),
]


def verdicts(results: Sequence[Result]) -> list[Verdict]:
    """Of the targets for which there are measurements."""
    found = {(r.hosts, r.case, r.contender): r for r in results}
    judged = []
    for hosts, case, least in _SPEED_UPS:
        stock = found.get((hosts, case, STOCK))
        ours = found.get((hosts, case, PROTECTED))
        if stock and ours:
            gain = stock.p50 / ours.p50
            if CASES[case].at_once > 1:
                gain = ours.throughput / stock.throughput
            title = f'{CASES[case].title}, {hosts:,} hosts'
            judged.append(Verdict(f'{title}: gain over stock', gain, least))
            judged += _fairness_verdicts(title, stock, ours)
    for hosts, case, baseline, against, bound in (
        (1000, 'everyday', (1000, 'everyday', FLOOR), 'the floor', 3),
        (10000, 'everyday', (1000, 'everyday', PROTECTED), '1,000 hosts', 2),
        (10000, 'huge', (10000, 'huge', FLOOR), 'the floor', 3),
        (10000, 'audited', (10000, 'unaudited', PROTECTED), 'before it', 1.2),
    ):
        ours = found.get((hosts, case, PROTECTED))
        if ours and baseline in found:
            title = (
                f'{CASES[case].title}, {hosts:,} hosts: time over {against}'
            )
            ratio = ours.p50 / found[baseline].p50
            judged.append(Verdict(title, ratio, bound, is_ceiling=True))
    if ours := found.get((10000, 'everyday', PROTECTED)):
        title = 'Everyday traffic, 10,000 hosts: p99 over p50'
        judged.append(Verdict(title, ours.p99 / ours.p50, 3, is_ceiling=True))
    if ours := found.get((10000, 'idle', PROTECTED)):
        title = 'Idle, 10,000 hosts, 8 workers: placement and database CPU'
        share = 100 * ours.per_request['idle_share']
        judged.append(Verdict(title, share, 5, is_ceiling=True, unit='%'))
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
    if case.streams or (case.lab == WHOLE and case.at_once > 1):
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
        Verdict(title, max(sizes), 500, is_ceiling=True, unit=' MB'),
        Verdict(
            'Its size in the last fifth of them over the second',
            last / second,
            1.05,
            is_ceiling=True,
        ),
    ]
