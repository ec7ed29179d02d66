"""Force hosts down, so that there is something to evacuate, and back up."""

from __future__ import annotations

import contextlib
import threading
import time

from keystoneauth1 import exceptions as ks_exceptions

from lab.cloud import Lab
from lab.faults import restarts
from lab.faults.snapshot import MOVING
from lab.faults.stage import Stage
from lab.faults.watcher import Watcher

MOST_DOWN = 3
# From each host.
EVACUATIONS = 4
# Seconds.
FIRST = 5.0
BETWEEN = 40.0
LEAST_DOWN = 20.0
# A host that restarts destroys the guest of an open evacuation, so it waits
# for those. Not for ever, since on stock some never end.
LONGEST_DOWN = 240.0


class HostFailures:
    def __init__(self, lab: Lab, stage: Stage, watcher: Watcher) -> None:
        self._lab = lab
        self._stage = stage
        self._watcher = watcher
        # Since when each is forced down.
        self.down: dict[str, float] = {}
        # The servers that the workload is yet to evacuate.
        self.stranded: list[str] = []
        self._restarted: set[str] = set()

    def run(self, stopping: threading.Event) -> None:
        due = time.time() + FIRST
        while not stopping.wait(1):
            if time.time() > due and self._fail_one():
                due = time.time() + BETWEEN
            for host in list(self.down):
                if self._may_return(host):
                    self._bring_back(host)

    def _fail_one(self) -> bool:
        snapshot = self._watcher.latest
        able = [
            server
            for server in snapshot.servers
            if server.vm_state == 'active'
            and server.uuid not in snapshot.busy
            and server.host
            and server.host not in self.down
            and not restarts.TURNS[server.host].locked()
        ]
        hosts = [server.host for server in able if server.host]
        if not hosts or len(self.down) >= MOST_DOWN:
            return False
        host = max(hosts, key=hosts.count)
        self._force(host, down=True)
        # Even without an answer, since it may be down all the same.
        self.down[host] = time.time()
        self.stranded = [s.uuid for s in able if s.host == host][:EVACUATIONS]
        return True

    def _may_return(self, host: str) -> bool:
        evacuating = any(
            m.kind == 'evacuation' and m.source == host and m.status in MOVING
            for m in self._watcher.latest.migrations
        )
        least = LONGEST_DOWN if evacuating else LEAST_DOWN
        return time.time() > self.down[host] + least

    def _bring_back(self, host: str) -> None:
        # Nova takes a host back only once a restart has cleaned it up.
        if host not in self._restarted:
            with restarts.TURNS[host]:
                restarts.restart(self._lab, host)
            self._restarted.add(host)
        if self._force(host, down=False):
            self._restarted.remove(host)
            del self.down[host]
        elif any(
            m.source == host and m.status == 'done'
            for m in self._watcher.latest.migrations
        ):
            self._restarted.remove(host)

    def _force(self, host: str, down: bool) -> bool:
        with contextlib.suppress(ks_exceptions.ClientException):
            self._stage.admin.put(
                f'/os-services/{self._stage.service_ids[host]}',
                json={'forced_down': down},
            )
            return True
        return False
