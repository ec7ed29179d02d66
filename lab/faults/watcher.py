"""Keep a fresh snapshot at hand, so that no operation polls the API."""

from __future__ import annotations

import threading
import time

import pymysql

from lab.cloud import Lab
from lab.faults import database
from lab.faults.history import History
from lab.faults.history import Room
from lab.faults.snapshot import Snapshot

INTERVAL = 0.5
# Two of the largest flavor that the workload uses.
AMPLE = {'VCPU': 4, 'MEMORY_MB': 4096, 'DISK_GB': 2}


class Watcher:
    def __init__(self, lab: Lab, history: History) -> None:
        self._lab = lab
        self._history = history
        self._changed = threading.Condition()
        self._closed = False
        self.latest = database.read(lab)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def after(self, moment: float) -> Snapshot | None:
        """Wait for a snapshot begun after ``moment``; None once closed."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or self.latest.at > moment
            )
            return None if self._closed else self.latest

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _watch(self) -> None:
        room = self._history.room
        try:
            while not self._closed:
                time.sleep(INTERVAL)
                try:
                    snapshot = database.read(self._lab)
                except pymysql.OperationalError:
                    # MariaDB is being restarted.
                    continue
                hosts = len(snapshot.hosts_with_room(AMPLE))
                if not room or room[-1].hosts != hosts:
                    room.append(Room(snapshot.at, hosts))
                with self._changed:
                    self.latest = snapshot
                    self._changed.notify_all()
        finally:
            self.close()
