"""Has one scheduler worker count the services that are protected."""

from __future__ import annotations

import collections

from nova.context import RequestContext
from oslo_config import cfg
from oslo_log import log as logging

from nova_saferaces import error_messages
from nova_saferaces import threads
from nova_saferaces.cloud import cells
from nova_saferaces.coordination import gauges
from nova_saferaces.db import leases
from nova_saferaces.db import outages
from nova_saferaces.tools.status import broker
from nova_saferaces.tools.status import report
from nova_saferaces.tools.status import service_report

LOG = logging.getLogger(__name__)

LEASE = 'service-count'

_TIMEOUT = 10
# Seconds: long enough to span a count that is slow, and the minute after it.
_TERM = 180


class Counter:
    def __init__(self) -> None:
        self._background = threads.OneAtATime('service count')
        self._lease: leases.Lease | None = None
        self._report: service_report.ServiceReport | None = None

    def run(self, context: RequestContext) -> None:
        """Call it every minute. Returns at once."""
        if cfg.CONF.saferaces.metrics_port:
            self._background.start(self._try)

    def _try(self) -> None:
        try:
            with outages.not_waiting(), cells.in_background():
                # The worker keeps it, and so its connections to the brokers.
                self._lease = self._lease or leases.Lease(LEASE, term=_TERM)
                if self._lease.try_acquire():
                    gauges.post('services', self._count(), _TERM)
        except Exception as error:
            cause = error_messages.describe(error)
            LOG.warning('Cannot count the protected services: %s', cause)

    def _count(self) -> dict[str, int]:
        if self._report:
            self._report.reconnect()
        else:
            main = broker.Broker(None, _TIMEOUT)
            self._report = service_report.ServiceReport(
                main, True, _TIMEOUT, lambda _: None
            )
        found = collections.Counter(
            (row.name, row.state)
            for row in self._report.rows()
            if row.kind == 'service'
        )
        return {
            f'{kind},{state}': found[kind, state]
            for kind in ('api', 'conductor', 'scheduler')
            for state in report.SERVICE_STATES
        }
