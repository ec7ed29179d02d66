"""Does a repeated select_destinations claim once, and answer alike?"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from nova import exception
import oslo_messaging

from lab.trials.stage import Stage
from lab.trials.stage import in_pool
from nova_saferaces.probes import cloud as probe_cloud
from nova_saferaces.probes.races.base import Observation

# One server leaves no room for its double on the same host. With room, stock
# Nova may choose that host again and so be right by luck.
_LARGE_MB = 100 * 1024
_SMALL_MB = 128


def in_turn(stage: Stage, count: int = 1) -> Observation:
    """The same request to one scheduler and then to the other."""
    return _send_twice(stage, count, lambda ask, names: list(map(ask, names)))


def at_once(stage: Stage, count: int = 1) -> Observation:
    """The same request to two schedulers at the same moment."""
    return _send_twice(stage, count, probe_cloud.at_once)


def _send_twice(
    stage: Stage, count: int, send: Callable[..., Any]
) -> Observation:
    size = _LARGE_MB if count == 1 else _SMALL_MB
    # Without CPUs, of which the hosts have too few for 1,000 servers.
    request = stage.request(
        count=count, memory_mb=size, extra_specs={'resources:VCPU': '0'}
    )

    def ask(scheduler: str) -> list[str] | Exception:
        try:
            answer = stage.schedulers.select(request, scheduler)
        except (exception.NovaException, oslo_messaging.RemoteError) as error:
            return error
        return [selections[0].compute_node_uuid for selections in answer]

    before = stage.usage()
    first, second = send(ask, stage.lab.names('scheduler'))
    by_provider = stage.usage() - before
    by_consumer = in_pool(stage.held_by, request.servers)

    memory = sum(
        n for (_, kind), n in by_provider.items() if kind == 'MEMORY_MB'
    )
    claims = f'{memory // size} claimed for {count}'
    for answer in (first, second):
        if isinstance(answer, Exception):
            name = type(answer).__name__.removesuffix('_Remote')
            return Observation(False, f'{name}; {claims}')
    if first != second:
        return Observation(False, f'different hosts; {claims}')
    expected = [
        {(node, 'MEMORY_MB'): size, (node, 'DISK_GB'): 1} for node in first
    ]
    total: collections.Counter[tuple[str, str]] = collections.Counter()
    for allocation in expected:
        total.update(allocation)
    if by_provider != total:
        return Observation(False, f'same hosts, wrong by provider; {claims}')
    if by_consumer != expected:
        return Observation(False, f'same hosts, wrong by consumer; {claims}')
    return Observation(True, f'same hosts; {claims}')
