"""Lets every scheduler report the findings that one of them has counted.

Each count is the note of a lease, and goes when the lease runs out.
"""

from __future__ import annotations

import json
import time

from oslo_config import cfg

from nova_saferaces import metrics
from nova_saferaces.db import leases

#: Taken at the end of an audit, for audit_interval.
AUDIT = 'audit-interval'
#: Held by the worker that looks for stuck operations. Its counts are newer.
RECOVERY = 'recovery'

# The last audit's counts stand in while the next runs, but not for ever.
_AUDITS_MISSED = 3
_last_audit: tuple[float, dict[str, int]] = (0, {})


def publish() -> None:
    global _last_audit
    now, interval = time.monotonic(), cfg.CONF.saferaces.audit_interval
    if counts := _noted(AUDIT):
        _last_audit = (now + (_AUDITS_MISSED - 1) * interval, counts)
    expiry, counts = _last_audit
    if counts := {**(counts if now < expiry else {}), **_noted(RECOVERY)}:
        metrics.set_findings(counts)


def _noted(name: str) -> dict[str, int]:
    return json.loads(leases.live(name).get(name) or '{}')
