"""The audit that one scheduler at a time runs in the background."""

from __future__ import annotations

import collections
import json
import os
import time

from nova.context import RequestContext
from oslo_config import cfg
from oslo_log import log as logging

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces import mode
from nova_saferaces import threads
from nova_saferaces.cloud import cells
from nova_saferaces.coordination import finding_counts
from nova_saferaces.coordination import gauges
from nova_saferaces.db import leases
from nova_saferaces.db import schema
from nova_saferaces.tools.audit import findings
from nova_saferaces.tools.audit import full_audit
from nova_saferaces.tools.audit import repair
from nova_saferaces.tools.audit import repair_journal
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.cloud import Pace

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

#: Held during an audit.
RUNNING = 'audit'
RESTING = finding_counts.AUDIT

# Seconds in which a restarted cloud catches up with its own work.
_WARM_UP = 300
# Seconds of rest for each second of work.
_REST = 4
# Progress renews the lease, not a timer, so a hung audit loses it.
_TERM = 900
_RENEW_EVERY = 60
_RETRY = 300
_MOST_LOGGED = 20
# Seconds for which the time of the last audit is reported.
_REMEMBERED = 365 * 86400


class Auditor:
    def __init__(self) -> None:
        self._due: float | None = None
        self._background = threads.OneAtATime('audit')

    def run_if_due(self, context: RequestContext) -> None:
        """Returns at once."""
        if self._due is None:
            # Not in __init__: a worker may be forked long after that.
            self._due = time.monotonic() + _WARM_UP
        is_on = CONF.saferaces.periodic_audit != 'off'
        if is_on and time.monotonic() >= self._due:
            self._background.start(lambda: self._run(context))

    def _run(self, context: RequestContext) -> None:
        try:
            with cells.in_background():
                run(context)
        except Exception as error:
            LOG.warning('The audit failed: %s', error_messages.describe(error))
            self._due = time.monotonic() + _RETRY


def run(context: RequestContext) -> None:
    """Audit, unless another worker is at it or lately was."""
    schema.ensure()
    lease = leases.Lease(RUNNING, term=_TERM)
    if _is_resting() or not lease.try_acquire():
        return
    renewed_at = time.monotonic()

    def renew(progress: str) -> None:
        nonlocal renewed_at
        if time.monotonic() - renewed_at >= _RENEW_EVERY:
            if not lease.renew():
                raise errors.Failure('another scheduler has taken it over')
            renewed_at = time.monotonic()

    try:
        if not _is_resting():
            counts = _audit(context, Pace(renew, _REST))
            interval = CONF.saferaces.audit_interval
            leases.Lease(RESTING, json.dumps(counts), interval).try_acquire()
            finding_counts.publish()
            gauges.post('last_audit', {'': round(time.time())}, _REMEMBERED)
    finally:
        lease.release()


def _is_resting() -> bool:
    return RESTING in leases.live(RESTING)


def _audit(context: RequestContext, pace: Pace) -> dict[str, int]:
    """How many findings of each kind are left."""
    cloud = Cloud(context, CONF.saferaces.audit_grace, pace)
    report = full_audit.run(cloud)
    found = collections.Counter(each.kind for each in report.findings)
    counts = {kind: found[kind] for kind in findings.KINDS}
    for gap in cloud.gaps():
        LOG.warning('The audit is partial: %s', gap)
    for finding in report.findings[:_MOST_LOGGED]:
        LOG.warning('Audit: %s %s: %s (%s). %s', *finding[:5])
    LOG.log(
        logging.WARNING if found else logging.INFO,
        'Audited %d nodes and %d servers; findings: %s',
        len(cloud.topology.live_nodes),
        report.servers,
        ', '.join(f'{n} {kind}' for kind, n in counts.items() if n) or 'none',
    )
    # Gaps are counted too, so that a partial audit does not look clean.
    counts['unreachable-cell'] = len(cloud.gaps())
    if CONF.saferaces.periodic_audit == 'repair' and not mode.is_shadow():
        log = repair_journal.Writer(
            os.path.join(CONF.state_path, repair_journal.default_name()),
            lambda path: LOG.warning('The journal of this repair is %s', path),
        )
        for each in repair.Repair(cloud, log).run(report.findings):
            if each.is_well:
                counts[each.kind] -= 1
            if each.outcome not in (repair.MANUAL, repair.NOT_TRIED):
                LOG.warning('Repair of %s %s: %s: %s', *each)
    return counts
