"""Restart a service while other faults go on."""

from __future__ import annotations

import collections
import threading
import time

from lab.cloud import Lab
from lab.errors import LabError

# One thing at a time is done to each service, server or proxy.
TURNS: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)

# While the database is read-only, each start fails within seconds.
ATTEMPTS = 30
# A host with many servers is slow to start on a busy machine.
START_TIMEOUT = 400.0


def restart(lab: Lab, name: str) -> None:
    """Kill and start it; again, as systemd would, if an outage ends it."""
    for _ in range(ATTEMPTS):
        lab.kill(name)
        lab.start(name, wait=False)
        deadline = time.time() + START_TIMEOUT
        while lab.pids(name) and time.time() < deadline:
            if lab.is_ready(name):
                return
            time.sleep(0.5)
    raise LabError(f'{name} does not start; see {lab.log_path(name)}.')
