"""Ask each scheduler, over Nova's RPC, what it believes about aggregates."""

from __future__ import annotations

from collections.abc import Iterator
import concurrent.futures
import contextlib

from nova import exception

from lab import scheduler_rpc
from lab.cloud import Lab
from lab.faults.snapshot import Answer
from lab.faults.snapshot import Snapshot
from lab.faults.stage import POOL_KEY

# So little that even a busy host has it.
WANTED = {'MEMORY_MB': 1}


def questions(snapshot: Snapshot) -> Iterator[tuple[str, str, list[str]]]:
    """Yield a metadata item, and the hosts among which to look for it."""
    usable = snapshot.hosts_with_room(WANTED)
    for aggregate in snapshot.aggregates:
        if POOL_KEY not in aggregate.metadata:
            continue
        pool = aggregate.metadata[POOL_KEY]
        for host in usable:
            if host in aggregate.hosts:
                yield POOL_KEY, pool, [host]
        yield POOL_KEY, pool, [h for h in usable if h not in aggregate.hosts]
        for key, value in aggregate.metadata.items():
            if key != POOL_KEY:
                yield key, value, usable


def ask(lab: Lab, snapshot: Snapshot) -> list[Answer]:
    """Put every question to every scheduler worker."""
    schedulers = scheduler_rpc.Schedulers(lab)
    placement = lab.client('placement')

    def pick(name: str, key: str, value: str, among: list[str]) -> str | None:
        request = scheduler_rpc.new_request(
            memory_mb=WANTED['MEMORY_MB'],
            extra_specs={
                f'aggregate_instance_extra_specs:{key}': value,
                'resources:VCPU': '0',
                'resources:DISK_GB': '0',
            },
        )
        request.spec.ignore_hosts = [
            host.name for host in snapshot.hosts if host.name not in among
        ]
        try:
            [selections] = schedulers.select(request, name)
        except exception.NoValidHost:
            return None
        placement.delete(f'/allocations/{request.servers[0]}')
        return selections[0].service_host

    def ask_one(name: str) -> list[Answer]:
        # RabbitMQ hands a queue's messages to its workers in turn.
        return [
            Answer(name, key, value, asked, pick(name, key, value, asked))
            for key, value, asked in questions(snapshot)
            for _ in range(lab.services[name].workers)
        ]

    with (
        contextlib.closing(schedulers),
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        results = pool.map(ask_one, lab.names('scheduler'))
        return [answer for answers in results for answer in answers]
