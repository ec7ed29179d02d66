"""The periodic look for interrupted operations, and the wait before it acts.

The fence makes ending any operation safe. The wait is there so that only dead
ones are ended: it runs only while every service that could have the operation
or its message says that it does not.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
import datetime
import json
import time
from typing import Callable, Collection, NamedTuple

from nova.context import RequestContext
from oslo_config import cfg
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces import mode
from nova_saferaces import threads
from nova_saferaces.cloud import cells
from nova_saferaces.coordination import finding_counts
from nova_saferaces.coordination import gauges
from nova_saferaces.db import leases
from nova_saferaces.db import outages
from nova_saferaces.db import schema
from nova_saferaces.recovery import conductors
from nova_saferaces.recovery import endings
from nova_saferaces.recovery import operations
from nova_saferaces.recovery import overdue
from nova_saferaces.recovery import plans
from nova_saferaces.recovery.hosts import Hosts
from nova_saferaces.recovery.operations import Operation

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

# Its source host destroys the guest if it returns while the migration is open.
_EVACUATION_SHARE = 0.25
# After so many operations, a long look renews its lease.
_RENEW_EVERY = 50


#: Takes a context, servers and a grace period. It puts the allocations of the
#: idle ones right, and returns those that it has judged.
Mend = Callable[[RequestContext, Collection[str], float], Collection[str]]


class _Wait(NamedTuple):
    progress: object
    #: None while something may still have the operation.
    seconds: float | None


class Recoverer:
    """One worker of all the schedulers looks, for as long as it lives."""

    def __init__(
        self,
        switches: conf.Switches,
        mend: Mend,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._is_on = switches.recover_operations
        self._acts = False
        self._mend = mend
        self._clock = clock
        self._lease: leases.Lease | None = None
        self._background = threads.OneAtATime('recovery')
        self._due: float | None = None
        self._waits: dict[str, _Wait] = {}
        # When the last look read the cells, and when it ended.
        self._read_at = self._ended_at = 0.0
        # When each server had last changed, as its allocations were judged.
        self._judged: dict[str, datetime.datetime] = {}
        # What was last logged about each operation that is stuck.
        self._said: dict[str, str] = {}

    def run_if_due(self, context: RequestContext) -> None:
        """Returns at once."""
        is_due = self._due is not None and self._clock() >= self._due
        if is_due or self._due is None:
            self._due = self._clock() + CONF.saferaces.sweep_interval
        if is_due:
            self._background.start(lambda: self.run(context))

    def run(self, context: RequestContext) -> None:
        """Look once, unless another worker does. Never raises."""
        # A look that fails starts every wait anew.
        waits, self._waits = self._waits, {}
        try:
            with outages.not_waiting(), cells.in_background():
                schema.ensure()
                is_shadow = mode.is_shadow()
                self._acts = self._is_on and not is_shadow
                # One that only watches must not keep the others from acting.
                name = finding_counts.RECOVERY + '-shadow' * is_shadow
                if not self._lease or self._lease.name != name:
                    # Made here, since a lease's owner is this process.
                    self._lease = leases.Lease(name, term=_longest_gap())
                if self._lease.try_acquire():
                    self._look(context, self._lease, waits)
                finding_counts.publish()
                gauges.publish()
        except Exception as error:
            cause = error_messages.describe(error)
            LOG.warning('Recovery will try again: %s', cause)
        self._ended_at = self._clock()

    def _look(
        self,
        context: RequestContext,
        lease: leases.Lease,
        waits: dict[str, _Wait],
    ) -> None:
        every = cells.AllCells(context)
        found, hosts = operations.find(every), Hosts(context, every)
        now, interval = self._clock(), CONF.saferaces.sweep_interval
        if now - self._ended_at > _longest_gap():
            waits = {}
        # A look that was slow may have been waiting out an outage.
        passed, self._read_at = min(now - self._read_at, 2 * interval), now
        waits = {
            op.uuid: waits[op.uuid]
            for op in found
            if op.uuid in waits and waits[op.uuid].progress == op.progress
        }
        # The others are under way, and cost no question to any service.
        least = min(interval, _wait_for('evacuation'))
        still = [
            op for op in found if op.uuid in waits or op.idle_for >= least
        ]
        obstacles = self._obstacles(every, hosts, still, lease)
        self._waits = {op.uuid: _Wait(op.progress, None) for op in found}
        due = []
        for op in still:
            if op.uuid not in obstacles:
                before = waits.get(op.uuid, self._waits[op.uuid]).seconds
                seconds = 0 if before is None else before + passed
                self._waits[op.uuid] = _Wait(op.progress, seconds)
                if seconds >= _wait_for(op.kind):
                    due.append(op)
        ended = {op.uuid for op in due if self._end(context, every, op, lease)}
        left = [op for op in still if op.uuid not in ended]
        lease.note = json.dumps(self._report(hosts, left, obstacles))
        if lease.try_acquire() and self._acts:
            self._mend_after_failures(context, every)

    def _obstacles(
        self,
        every: cells.AllCells,
        hosts: Hosts,
        ops: Sequence[Operation],
        lease: leases.Lease,
    ) -> dict[str, str]:
        """Why each of those that may be alive cannot be ended."""
        roll_call, found = conductors.RollCall(every), {}
        for number, op in enumerate(ops, 1):
            if number % _RENEW_EVERY == 0:
                lease.renew()
            if advice := plans.of(op).advice:
                found[op.uuid] = advice
            elif not self._acts:
                found[op.uuid] = (
                    'recover_operations is off, or the mode is shadow'
                )
            elif why := _may_be_alive(op, roll_call.about(op.cell), hosts):
                found[op.uuid] = why
        quiet = [op for op in ops if op.uuid not in found]
        hosts.ping(quiet)
        for op in quiet:
            if host := hosts.that_is_silent(op):
                found[op.uuid] = f'{host} did not answer'
        return found

    def _end(
        self,
        context: RequestContext,
        every: cells.AllCells,
        op: Operation,
        lease: leases.Lease,
    ) -> bool:
        step = plans.of(op).step
        if not step or not lease.renew():
            return False
        try:
            endings.Ending(every, op).take(step)
            if step is not plans.Step.RESEND:
                self._mend(context, [op.uuid], 0)
        except errors.ConcurrentChange:
            return False
        except Exception as error:
            # One odd server must not keep the others waiting.
            cause = error_messages.describe(error)
            LOG.warning('Recovery of %s will try again: %s', op.uuid, cause)
            return False
        return True

    def _report(
        self, hosts: Hosts, ops: Sequence[Operation], obstacles: dict[str, str]
    ) -> dict[str, int]:
        """Log each stuck operation once, and count them as the audit does."""
        grace = CONF.saferaces.audit_grace
        stuck = [
            op
            for op in ops
            if op.idle_for >= grace or overdue.is_overdue(op, hosts)
        ]
        said = {op.uuid: obstacles.get(op.uuid, '') for op in stuck}
        for op in stuck:
            if said[op.uuid] and said[op.uuid] != self._said.get(op.uuid):
                text = 'The %s of server %s is stuck: %s'
                LOG.warning(text, op.kind, op.uuid, said[op.uuid])
        self._said = said
        by_kind = collections.Counter(op.kind for op in stuck)
        term = _longest_gap()
        gauges.post(
            'stuck', {k: by_kind[k] for k in operations.ACTION_NAMES}, term
        )
        oldest = max((op.idle_for for op in stuck), default=0)
        gauges.post('oldest_stuck', {'': round(oldest)}, term)
        counts = collections.Counter(op.finding_kind for op in stuck)
        return {kind: counts[kind] for kind in operations.FINDING_KINDS}

    def _mend_after_failures(
        self, context: RequestContext, every: cells.AllCells
    ) -> None:
        failed = operations.lately_failed(every)
        self._judged = {
            uuid: at
            for uuid, at in self._judged.items()
            if failed.get(uuid) == at
        }
        new = [uuid for uuid in failed if uuid not in self._judged]
        grace = CONF.saferaces.recovery_wait
        for uuid in self._mend(context, new, grace):
            self._judged[uuid] = failed[uuid]


def _longest_gap() -> float:
    """Between two looks. After a longer one, something has been down."""
    interval: int = CONF.saferaces.sweep_interval
    return 2 * interval + 15


def _wait_for(kind: str) -> float:
    wait: float = CONF.saferaces.recovery_wait
    return wait * _EVACUATION_SHARE if kind == 'evacuation' else wait


def _may_be_alive(
    op: Operation, answer: conductors.Answer, hosts: Hosts
) -> str | None:
    if why := answer.doubt or answer.absent:
        return why
    if conductor := answer.working_on.get(op.uuid):
        return f'{conductor} is at work on it'
    if host := hosts.that_is_down(op):
        return f'{host} is down, and may have its message'
    if host := hosts.that_has_it_queued(op):
        return f'{host} is at work on other builds'
    return None
