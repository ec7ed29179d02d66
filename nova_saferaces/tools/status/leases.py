"""The leases that are held, and the API workers that announce themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterable
import json
import time
from typing import Any

import sqlalchemy as sa

from nova_saferaces.coordination import gauges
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
# These only carry a note, or say that a worker is there.
_ANNOUNCEMENTS = (
    service_registry.API_PREFIX,
    resend_topic.PREFIX,
    gauges.PREFIX,
)


def held() -> list[report.Row]:
    leases = engine.rows(_LIVE)
    return [_row(e) for e in leases if not e.name.startswith(_ANNOUNCEMENTS)]


def _row(lease: sa.Row) -> report.Row:
    host, pid, _ = ['', '', *lease.owner.rsplit(':', 2)][-3:]
    age = round((lease.now - lease.acquired_at) / 1000, 1)
    left = (lease.expires_at - lease.now) / 1000
    row = report.Row('lease', lease.name, host, state=report.HELD, age=age)
    return row._replace(detail=f'process {pid}; {left:.0f} s left')


class ApiWatch:
    """Believes an announcement only once it has seen it renewed.

    One that is merely unexpired may be from before a restart as stock.
    """

    def __init__(self) -> None:
        self._before = _announcements()
        self._ends = time.monotonic() + 1.5 * service_registry.API_BEAT

    def by_host(self, progress: Callable[[str], None]) -> dict[str, list[Any]]:
        """The introductions of each host's workers that are running."""
        while True:
            now = _announcements()
            renewed = [now[key] for key in now if key not in self._before]
            is_whole = _setups(renewed) == _setups(now.values())
            if is_whole or time.monotonic() > self._ends:
                break
            progress('Waiting for the API services to report.')
            time.sleep(0.5)
        found: dict[str, list[Any]] = {}
        for note in renewed:
            found.setdefault(note['host'].lower(), []).append(note)
        return found


def _announcements() -> dict[tuple[str, int], Any]:
    """By name and expiry, so that one that is renewed has a new key."""
    query = _LIVE.where(LEASES.c.name.startswith(service_registry.API_PREFIX))
    rows = engine.rows(query)
    return {(row.name, row.expires_at): json.loads(row.note) for row in rows}


def _setups(notes: Iterable[Any]) -> set[tuple[str, ...]]:
    """Each of the ways in which each host is set up."""
    return {(n['host'].lower(), n['version'], *n['on']) for n in notes}
