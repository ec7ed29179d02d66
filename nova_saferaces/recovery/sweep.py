"""The periodic task that finishes what crashes and outages left undone."""

from __future__ import annotations

import collections
from collections.abc import MutableMapping
import contextlib
import datetime
import itertools
import time
from typing import Any

import cachetools
from nova.context import RequestContext
from oslo_config import cfg
from oslo_log import log as logging
from oslo_utils import timeutils
import sqlalchemy as sa

from nova_saferaces import conf
from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces import mode
from nova_saferaces.claims import inflight
from nova_saferaces.claims import release
from nova_saferaces.claims import request as requests
from nova_saferaces.claims import rules
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers
from nova_saferaces.coordination import aggregate_sync
from nova_saferaces.db import claim_journal
from nova_saferaces.db import cleanups
from nova_saferaces.db import decisions
from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db import outages
from nova_saferaces.db import schema

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_HOUR = 3600
_DAY = 24 * _HOUR
_PURGE_EVERY = 600
_BUSY = (errors.LeaseTimeout, errors.ConcurrentChange, errors.WriteRefused)

# The deleted servers that this process need not sweep again.
_freed: MutableMapping[str, bool] = cachetools.TTLCache(100000, _DAY)


class Sweeper:
    """Runs the sweep at most once a sweep_interval in this worker."""

    #: How often the managers call `run_if_due`.
    TICK = 2

    def __init__(self, switches: conf.Switches) -> None:
        self._frees_claims = switches.release_claims
        self._due = self._purge_due = 0.0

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
            _free_dead_claims(context)
        # Purge last, so that an outage above loses no entry that needs work.
        # A duplicate or a late claim can come until the request's message
        # expires, which is after long_rpc_timeout.
        keep = max(_HOUR, 2 * CONF.long_rpc_timeout)
        claim_journal.purge(keep, claimed_older_than=keep + _DAY)
        leases.purge(_HOUR)
        if time.monotonic() >= self._purge_due and schema.has_decisions():
            self._purge_due = time.monotonic() + _PURGE_EVERY
            decisions.purge()


class PeriodicTasksMixin:
    """A mixin for a manager whose periodic tasks may run while it stops.

    Nova then returns no interval, which oslo.service logs with a traceback.
    """

    def periodic_tasks(self, *args: Any, **kwargs: Any) -> float:
        manager: Any = super()
        interval = manager.periodic_tasks(*args, **kwargs)
        return Sweeper.TICK if interval is None else interval


def _free_dead_claims(context: RequestContext) -> None:
    """Free what was claimed after its request was given up or cut short."""
    due = [e for e in claim_journal.due_for_sweep() if not e.writer_is_alive]
    builds = [entry for entry in due if not entry.facts.is_move]
    now = servers.look_up(context, {e.instance_uuid for e in builds})
    dead = (e for e in builds if rules.is_dead_build(now[e.instance_uuid], e))
    for uuid in {entry.instance_uuid for entry in dead}:
        release.free_failed_build(context, uuid)
    for entry in due:
        if entry.facts.is_move and entry.facts.tracked:
            name = requests.lease_name(entry.instance_uuid)
            with contextlib.suppress(*_BUSY), leases.hold(name, wait=0):
                _free_move(context, entry)
    claim_journal.mark_swept(due)
    # In shadow mode, only finish what was begun while enforcing.
    if not mode.is_shadow():
        _free_deleted(context)


def _free_move(context: RequestContext, entry: claim_journal.Entry) -> None:
    uuid, facts = entry.instance_uuid, entry.facts
    # A copy of the request may have confirmed the entry since it was read.
    now = claim_journal.of_servers([uuid])
    if (entry.id, entry.state) not in [(e.id, e.state) for e in now]:
        return
    if facts.hand_back:
        release.hand_back_source(context, uuid, facts)
    else:
        release.free_destination(context, uuid, facts, must_be_idle=True)


def _free_deleted(context: RequestContext) -> None:
    """Free the servers that were deleted while a host was moving them."""
    table = servers.MIGRATIONS
    since = timeutils.utcnow() - datetime.timedelta(seconds=_DAY)
    query = sa.select(table.c.instance_uuid, table.c.uuid).where(
        table.c.deleted != 0, table.c.deleted_at > since, release.MAY_HOLD
    )
    answers = cells.ask_cells(
        context, lambda _, conn: conn.execute(query).all()
    )
    migrations = collections.defaultdict(list)
    for instance_uuid, migration_uuid in itertools.chain(*answers.values()):
        if instance_uuid not in _freed:
            migrations[instance_uuid].append(migration_uuid)
    # After a cross-cell resize, the server may live on in another cell.
    for uuid, server in servers.look_up(context, migrations).items():
        if server.reachable and (server.deleted or not server.tracked):
            release.free_consumers(context, uuid, migrations[uuid])
            _freed[uuid] = True
