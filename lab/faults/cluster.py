"""The faults of a Galera cluster behind HAProxy."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
import contextlib
import itertools
import random
import threading
import time

from lab import haproxy
from lab import mariadb
from lab.cloud import Lab
from lab.faults.history import Fault
from lab.faults.plan import Step
from lab.site import NODES
from lab.spec import LOOPBACK

#: Seconds that each statement takes longer on the `distant` route.
DISTANCE = 0.003


class Cluster:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._routes = itertools.cycle(('spread', 'distant', 'writer'))
        self._route = 'writer'

    def strike(self, step: Step, begin: Callable[[str], Fault]) -> Fault:
        """`begin` is told the victim. Returns once the fault is over."""
        site = self._lab.site
        writer = haproxy.writer(site)
        if step.kind == 'reroute':
            self._route = next(self._routes)
            fault = begin(f'to {self._route}')
            haproxy.reroute(site, self._route)
        elif step.kind == 'kill':
            fault = begin(f'{writer}, the writer')
            self._lab.kill(writer)
            time.sleep(step.seconds)
            self._lab.start(writer)
        elif step.kind == 'lag':
            node = random.Random(step.seed).choice(NODES)
            fault = begin(f'{node}, on the {self._route} route')
            # It applies nothing meanwhile, and still answers reads.
            with mariadb.connect(site, name=node) as connection:
                connection.query('FLUSH TABLES WITH READ LOCK')
                time.sleep(step.seconds)
        else:
            fault = begin('every node')
            self._set_read_only(True)
            time.sleep(step.seconds)
            self._set_read_only(False)
        return fault

    def _set_read_only(self, value: bool) -> None:
        for node in NODES:
            with mariadb.connect(self._lab.site, name=node) as connection:
                connection.query(f'SET GLOBAL read_only = {value}')


@contextlib.contextmanager
def distant_route(lab: Lab) -> Iterator[None]:
    """Relay the `distant` route to the writer, with each request delayed."""
    ports = lab.site.ports

    async def relay(
        source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float
    ) -> None:
        with contextlib.suppress(OSError), contextlib.closing(sink):
            while data := await source.read(2**16):
                await asyncio.sleep(delay)
                sink.write(data)

    async def serve(
        requests: asyncio.StreamReader, replies: asyncio.StreamWriter
    ) -> None:
        with contextlib.suppress(OSError), contextlib.closing(replies):
            answers, questions = await asyncio.open_connection(
                LOOPBACK, ports['mariadb-writer']
            )
            await asyncio.gather(
                relay(requests, questions, DISTANCE),
                relay(answers, replies, 0),
            )

    loop = asyncio.new_event_loop()
    listening = asyncio.start_server(serve, LOOPBACK, ports['mariadb-distant'])
    server = loop.run_until_complete(listening)
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(server.close)
