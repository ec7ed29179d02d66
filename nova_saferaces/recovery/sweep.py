"""The periodic task that finishes what crashes and outages left undone."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from nova.context import RequestContext
from oslo_config import cfg
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces.claims import inflight
from nova_saferaces.cloud import cells
from nova_saferaces.coordination import aggregate_sync
from nova_saferaces.db import claim_journal
from nova_saferaces.db import cleanups
from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db import outages
from nova_saferaces.db import schema
from nova_saferaces.recovery import dead_claims

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_HOUR = 3600


class Sweeper:
    """Runs the sweep at most once a sweep_interval in this worker."""

    #: How often the managers call `run_if_due`.
    TICK = 2

    def __init__(self, switches: conf.Switches) -> None:
        self._frees_claims = switches.release_claims
        self._due = 0.0

    def run_if_due(self, context: RequestContext) -> None:
        if not engine.is_configured() or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + CONF.saferaces.sweep_interval
        self.run(context)

    def run(self, context: RequestContext) -> None:
        """Sweep once, unless another worker is at it."""
        cleanups.retry()
        try:
            with outages.not_waiting(), cells.in_background():
                schema.ensure()
                with contextlib.suppress(errors.LeaseTimeout):
                    with leases.hold('sweep', wait=0):
                        self._run_steps(context)
        except outages.ERRORS as error:
            LOG.warning(
                'The sweep will try again: %s', error_messages.describe(error)
            )

    def _run_steps(self, context: RequestContext) -> None:
        for step in (self._sweep_claims, aggregate_sync.finish_interrupted):
            try:
                step(context)
            except (errors.PlacementUnavailable, errors.LeaseLost) as error:
                LOG.warning('The sweep will try again: %r', error)
            except errors.LeaseTimeout:
                continue

    def _sweep_claims(self, context: RequestContext) -> None:
        inflight.retire_finished(context, claim_journal.open_or_newer_than(0))
        if self._frees_claims:
            dead_claims.free(context)
        # Purge last, so that an outage above loses no entry that needs work.
        # A duplicate or a late claim can come until the request's message
        # expires, which is after long_rpc_timeout.
        keep = max(_HOUR, 2 * CONF.long_rpc_timeout)
        claim_journal.purge(keep, claimed_older_than=keep + 24 * _HOUR)
        leases.purge(_HOUR)


class TicksQuietly:
    """A mixin for a manager whose periodic tasks may run while it stops.

    Nova then returns no interval, which oslo.service logs with a traceback.
    """

    def periodic_tasks(self, *args: Any, **kwargs: Any) -> float:
        manager: Any = super()
        interval = manager.periodic_tasks(*args, **kwargs)
        return Sweeper.TICK if interval is None else interval
