"""Wait until a cloud has done all that it will do by itself."""

from __future__ import annotations

from collections.abc import Callable
import time

from lab.cloud import Lab
from lab.faults import database
from lab.faults import settings
from lab.faults.checker import excuses
from lab.faults.checker import last_row
from lab.faults.checker import verdict
from lab.faults.checker.finding import Finding
from lab.faults.history import History
from lab.faults.snapshot import Snapshot

# Seconds.
LONGEST = 300.0
# Longer than any call can hang, and than the audit takes to call work stuck.
STILL = 2 * settings.RECOVERY_WAIT + 5


def wait(lab: Lab, history: History, under_way: Callable[[], int]) -> Snapshot:
    recovering = all(map(lab.is_protected, lab.names('conductor'))) and any(
        map(lab.is_protected, lab.names('scheduler'))
    )
    started = time.time()
    since: dict[Finding, float] = {}
    changed = started
    while True:
        snapshot = database.read(lab, with_events=True)
        before = since
        since = {
            found: before.get(found, snapshot.at)
            for found in verdict.of_state(snapshot)
            if not excuses.is_stock_race(found, history)
        }
        if since != before:
            changed = snapshot.at
        snapshot.recovering, snapshot.changed = recovering, changed
        waiting = under_way() or any(
            cast.is_held(snapshot.at) for cast in history.casts
        )
        curable = any(
            snapshot.at < seen + STILL
            or (recovering and not last_row.case_of(found, snapshot))
            for found, seen in since.items()
        )
        if not (waiting or curable) or snapshot.at > started + LONGEST:
            return snapshot
        time.sleep(1)
