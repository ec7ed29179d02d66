"""What the promises need of a Galera cluster, and the plugin cannot set."""

from __future__ import annotations

import contextlib
import time

from nova.db.api import api as api_db
from oslo_config import cfg
import sqlalchemy as sa

from nova_saferaces.db import engine
from nova_saferaces.db import galera
from nova_saferaces.tools.status import report

# Held at once, so that a proxy that spreads connections shows every node.
_CONNECTIONS = 5
# Seconds. The claim journal allows a commit to lag its timestamp by as much.
_MOST_SKEW = 2


def check() -> list[report.Row]:
    """No rows unless the API database is on Galera."""
    with contextlib.ExitStack() as stack:
        defaults, sessions, offsets = [], [], [0.0]
        for _ in range(_CONNECTIONS):
            conn = stack.enter_context(api_db.get_engine().connect())
            default = galera.sync_wait(conn.connection, 'GLOBAL')
            if default is None:
                return []
            conn.detach()  # The pool may allow fewer.
            defaults.append(default)
            sessions.append(galera.sync_wait(conn.connection, 'SESSION') or 0)
            offsets.append(_clock_offset(conn))
        is_dirty = conn.scalar(sa.text('SELECT @@wsrep_dirty_reads'))
    advice = []
    if is_dirty:
        advice.append('no read waits for its node: turn wsrep_dirty_reads off')
    is_set_by_us = cfg.CONF.saferaces.causal_reads
    if not (is_set_by_us or all(each & galera.READS for each in sessions)):
        advice.append(
            'a node that lags can break every promise: set [saferaces] '
            'causal_reads = true'
        )
    if not all(each & galera.READS for each in defaults):
        advice.append(
            "if placement's database is on this cluster, its reads may be "
            'stale: set wsrep_sync_wait = 1 on every node, or add '
            'init_command=SET+wsrep_sync_wait%3D1 to the query of its '
            '[placement_database] connection'
        )
    if (skew := max(offsets) - min(offsets)) > _MOST_SKEW:
        advice.append(
            f'the clocks of this machine and the nodes are {skew:.0f} s '
            f"apart, and leases need the nodes' to agree: run NTP on all"
        )
    warnings = [
        report.check('galera', report.WARNING, each) for each in advice
    ]
    return warnings or [report.check('galera', report.OK)]


def _clock_offset(conn: sa.Connection) -> float:
    """The least by which the node's clock can be ahead of ours, or behind."""
    before = time.time()
    theirs: float = conn.execute(sa.select(engine.Now())).scalar() / 1000
    return theirs - min(max(theirs, before), time.time())
