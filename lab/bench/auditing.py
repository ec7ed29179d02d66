"""Keeps the protected scheduler's periodic audit off, or lets it begin."""

from __future__ import annotations

from lab import waiting
from lab.cloud import Lab

# A worker does not audit in its first five minutes, and looks once a minute.
_LONGEST_WAIT = 480


def hold_back(lab: Lab) -> None:
    """As if another scheduler had just finished one."""
    lab.sql(
        'nova_api',
        'INSERT INTO saferaces_leases '
        '(name, owner, acquired_at, expires_at, checks, note) '
        "VALUES ('audit-interval', 'bench', 0, 1 << 62, 0, '{}')",
    )


def begin(lab: Lab) -> None:
    lab.sql('nova_api', "DELETE FROM saferaces_leases WHERE owner = 'bench'")
    waiting.until(lambda: is_running(lab), 'the periodic audit', _LONGEST_WAIT)


def is_running(lab: Lab) -> bool:
    query = "SELECT 1 FROM saferaces_leases WHERE name = 'audit'"
    return bool(lab.sql('nova_api', query))
