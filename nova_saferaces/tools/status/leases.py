"""The leases that are held, and the API workers that announce themselves."""

from __future__ import annotations

from collections.abc import Callable, Collection
import json
import time
from typing import Any

import sqlalchemy as sa

from nova_saferaces.coordination import resend_topic
from nova_saferaces.coordination import service_registry
from nova_saferaces.db import engine
from nova_saferaces.db.tables import LEASES
from nova_saferaces.tools.status import report

_LIVE = (
    sa.select(LEASES, engine.Now().label('now'))
    .where(LEASES.c.expires_at > engine.Now())
    .order_by(LEASES.c.acquired_at)
)
# These only say that a worker is there.
_ANNOUNCEMENTS = (service_registry.API_PREFIX, resend_topic.PREFIX)


def held() -> list[report.Row]:
    rows = []
    for lease in engine.rows(_LIVE):
        if not lease.name.startswith(_ANNOUNCEMENTS):
            host, pid, _ = ['', '', *lease.owner.rsplit(':', 2)][-3:]
            left = (lease.expires_at - lease.now) / 1000
            rows.append(
                report.Row(
                    'lease',
                    lease.name,
                    host,
                    state=report.HELD,
                    age=round((lease.now - lease.acquired_at) / 1000, 1),
                    detail=f'process {pid}; {left:.0f} s left',
                )
            )
    return rows


class ApiWatch:
    """Believes an announcement only once it has seen it renewed.

    One that is merely unexpired may be from before a restart as stock.
    """

    def __init__(self) -> None:
        self._before = _announcements()
        self._ends = time.monotonic() + 1.5 * service_registry.API_BEAT

    def by_host(self, progress: Callable[[str], None]) -> dict[str, list[Any]]:
        """Each host's introductions; none if its workers have stopped."""
        while True:
            now = _announcements()
            found: dict[str, list[Any]] = {
                note['host'].lower(): [] for _, note in now.values()
            }
            for name, (expiry, note) in now.items():
                if name not in self._before or expiry != self._before[name][0]:
                    found[note['host'].lower()].append(note)
            if _all_confirmed(now.values(), found) or (
                time.monotonic() > self._ends
            ):
                return found
            progress('Waiting for the API services to report.')
            time.sleep(0.5)


def _announcements() -> dict[str, tuple[int, Any]]:
    query = _LIVE.where(LEASES.c.name.startswith(service_registry.API_PREFIX))
    return {
        row.name: (row.expires_at, json.loads(row.note))
        for row in engine.rows(query)
    }


def _all_confirmed(
    announced: Collection[tuple[int, Any]], confirmed: dict[str, list[Any]]
) -> bool:
    """Whether each host has shown each of the ways in which it is set up."""
    return all(
        any(
            (note['version'], note['on']) == (other['version'], other['on'])
            for other in confirmed[note['host'].lower()]
        )
        for _, note in announced
    )
