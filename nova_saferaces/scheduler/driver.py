"""Chooses and claims hosts for a request, once, however often it comes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
import contextlib
from typing import Any, List

from nova import exception
from oslo_config import cfg
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.claims import groups
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.db import claim_journal
from nova_saferaces.db import leases
from nova_saferaces.db import outages
from nova_saferaces.scheduler import attempt as attempts
from nova_saferaces.scheduler import choose
from nova_saferaces.scheduler import snapshot as snapshots
from nova_saferaces.scheduler.fastpath import recheck
from nova_saferaces.scheduler.phases import answer
from nova_saferaces.scheduler.phases import commit
from nova_saferaces.scheduler.phases import decide
from nova_saferaces.scheduler.phases import existing_claims
from nova_saferaces.scheduler.phases import observe

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_STALE = (
    errors.StartOver,
    errors.ConcurrentChange,
    errors.WriteRefused,
)

Answer = List[List[Any]]


class Driver:
    """One per scheduler worker. A site may subclass it."""

    def __init__(self, manager: Any) -> None:
        self.manager = manager
        self.host_manager = manager.host_manager
        self._observer = observe.Observer(manager.host_manager)
        self._reserver = decide.Reserver(manager)

    def select_destinations(
        self,
        context: Any,
        spec: Any,
        instance_uuids: Sequence[str],
        return_alternates: bool,
    ) -> Answer:
        """Each server's Selections, the claimed one first, or NoValidHost."""
        attempt = attempts.Attempt(
            requests.Request(context, spec, instance_uuids),
            CONF.scheduler.max_attempts - 1 if return_alternates else 0,
        )
        self._observer.expect(attempt)
        with metrics.phase('total'), _as_no_valid_host(attempt.request):
            selected = self._until_settled(attempt)
        self._notify_start(attempt, spec)
        self.manager._notify(context, attempt.spec, 'end')
        return selected

    def _schedule(self, attempt: attempts.Attempt) -> Answer:
        """One attempt, under its leases. Any phase may raise StartOver."""
        with metrics.phase('recall'):
            standings = self._recall(attempt)
        unplaced = {u: s for u, s in standings.items() if s.needs_host}
        if unplaced:
            with metrics.phase('observe'):
                snapshot = self._observer.observe(attempt, unplaced)
            if snapshot.candidates.summaries:
                self._notify_start(attempt, snapshot.spec)
            with metrics.phase('decide'):
                entries = self._decide(attempt, unplaced, snapshot)
            with metrics.phase('commit'):
                commit.claim(attempt, unplaced, entries)
                if snapshot.members:
                    commit.check_group(attempt, snapshot.members)
                commit.confirm(attempt)
            for entry in entries:
                standings[entry.instance_uuid].entry = entry
        else:
            commit.confirm(attempt)
            if not attempt.has_notified:  # Another copy chose the hosts.
                metrics.count(metrics.DUPLICATE_ABSORBED)
        attempt.unconfirmed = []
        return self._answer(attempt, standings)

    def _until_settled(self, attempt: attempts.Attempt) -> Answer:
        while True:
            try:
                with leases.hold(attempt.request.lease_name) as lease:
                    with _all_or_nothing(attempt):
                        return self._under_lease(attempt, lease)
            except errors.LeaseLost as why:
                attempt.start_over(why)

    def _under_lease(
        self, attempt: attempts.Attempt, lease: leases.Lease
    ) -> Answer:
        group = groups.group_of(attempt.request.spec)
        while True:
            try:
                with groups.lease(group) as turn:
                    attempt.held = [lease, *turn]
                    return self._schedule(attempt)
            except _STALE as why:
                attempt.start_over(why)
            except errors.PlacementUnavailable as why:
                if not attempt.survives_outage():
                    raise
                attempt.start_over(why)

    # Recall: must find every claim that an earlier copy made.

    def _recall(
        self, attempt: attempts.Attempt
    ) -> dict[str, existing_claims.Standing]:
        known = {entry.id for entry in attempt.unconfirmed}
        standings = existing_claims.recall(
            attempt.request, attempt.thorough, known
        )
        attempt.unconfirmed = [
            standing.entry
            for standing in standings
            if standing.entry and standing.entry.state == claim_journal.PENDING
        ]
        is_partial = any(standing.needs_host for standing in standings)
        if attempt.unconfirmed and not _may_keep(attempt, known, is_partial):
            commit.undo(attempt)
            raise errors.StartOver('unconfirmed claims were undone')
        return {standing.server.uuid: standing for standing in standings}

    # Decide: writes only the journal, so it can be taken back at no cost.

    def _decide(
        self,
        attempt: attempts.Attempt,
        unplaced: commit.Standings,
        snapshot: snapshots.Snapshot,
    ) -> list[claim_journal.Entry]:
        try:
            choices, entries = self._reserver.reserve(
                attempt, unplaced, snapshot
            )
        except errors.NoHostFits as no_hosts:
            raise self._verdict(attempt, snapshot, no_hosts) from None
        chosen = [offer for choice in choices for _, offer in choice.options]
        if snapshot.is_reused and not recheck.still_match(
            attempt.request.context, snapshot.candidates, chosen, attempt.began
        ):
            claim_journal.remove(entries)
            metrics.count(metrics.STALE_VIEW_CORRECTED)
            raise errors.StartOver('reused candidates are out of date')
        return entries

    def _verdict(
        self,
        attempt: attempts.Attempt,
        snapshot: snapshots.Snapshot,
        no_hosts: errors.NoHostFits,
    ) -> Exception:
        """Refuse only if another look could not find a host."""
        request = attempt.request
        if snapshot.may_overlook:
            return errors.StartOver('no host among recent candidates')
        if not attempt.thorough and not request.is_move:
            # An earlier copy may be what took the last free slot.
            first = next(iter(snapshot.placing))
            if allocations.read(request.context, first).amounts:
                attempt.thorough = True
                return errors.StartOver('a server holds allocations')
        if attempt.widen(snapshot.candidates.cut_at):
            return errors.StartOver(f'widening to {attempt.limit} results')
        if attempt.unconfirmed:
            # Two large requests may each hold what the other lacks.
            commit.undo(attempt)
            return errors.StartOver('no host for the remaining servers')
        if attempt.counts_others and (doubt := self._doubt(attempt, snapshot)):
            attempt.note_doubt()
            return errors.StartOver(doubt)
        if not snapshot.candidates.summaries:
            return errors.RequestRefused('placement offered no candidates', '')
        return errors.RequestRefused(
            f'{no_hosts}; {snapshot.candidates.extent}',
            errors.NOT_ENOUGH_HOSTS,
        )

    def _doubt(
        self, attempt: attempts.Attempt, snapshot: snapshots.Snapshot
    ) -> str | None:
        """How the claims of others may be wrongly keeping the request out."""
        if snapshot.members and snapshot.members.has_unconfirmed_claims:
            return "a group member's claim may yet be withdrawn"
        if snapshot.counts_io_ops and snapshot.claims_of_others():
            doubt = 'the I/O of other builds will pass'
        elif not snapshot.is_exact():
            doubt = 'other claims are still landing'
        else:
            return None
        try:
            draft = snapshot.draft(with_others=False)
            choose.choose(self.manager, draft, list(snapshot.placing), 0)
        except errors.NoHostFits:
            return None
        return doubt

    # Answer: the same for every copy of the request.

    def _answer(
        self, attempt: attempts.Attempt, standings: commit.Standings
    ) -> Answer:
        selected = []
        for standing in standings.values():
            if standing.entry:
                selections = existing_claims.selections_of(standing.entry)
                selected.append(selections[: attempt.alternates + 1])
            else:
                adopted = answer.selection_for(
                    attempt.request, standing, self.host_manager
                )
                selected.append([adopted])
        # The consumers have moved on, so those writes can no longer land.
        claim_journal.remove(e for s in standings.values() for e in s.doubtful)
        return selected

    def _notify_start(self, attempt: attempts.Attempt, spec: Any) -> None:
        if not attempt.has_notified:
            attempt.has_notified = True
            attempt.spec = spec
            self.manager._notify(attempt.request.context, spec, 'start')


def _may_keep(
    attempt: attempts.Attempt, known: Collection[Any], is_partial: bool
) -> bool:
    """Whether to go on from the claims that an earlier attempt left."""
    if groups.is_hard(groups.group_of(attempt.request.spec)) and not (
        # Only a choice for the other servers checks the policy again, and a
        # claim that landed out of sight may have been overlooked by others.
        is_partial and all(entry.id in known for entry in attempt.unconfirmed)
    ):
        return False
    # Without these, choosing would not see the servers that have a host.
    return not is_partial or all(
        map(conf.is_on, ('count_claims_in_flight', 'check_groups'))
    )


@contextlib.contextmanager
def _all_or_nothing(attempt: attempts.Attempt) -> Iterator[None]:
    try:
        yield
    except errors.LeaseLost:
        attempt.unconfirmed = []  # They are for the next holder to judge.
        raise
    except Exception:
        try:
            commit.undo(attempt)
        except Exception as error:
            LOG.warning('Claims are left to the sweep: %r', error)
        raise


@contextlib.contextmanager
def _as_no_valid_host(request: requests.Request) -> Iterator[None]:
    """Callers clean up after NoValidHost, and not after any new exception."""
    try:
        yield
        return
    except errors.RequestRefused as refusal:
        cause, reason = str(refusal), refusal.reason
    except errors.PlacementUnavailable as error:
        cause = f'placement is unavailable: {error}'
        reason = 'The placement service is unavailable.'
    except errors.LeaseTimeout as error:
        cause = f'timed out waiting for lease {error}'
        reason = 'Timed out waiting for another request to finish.'
    except outages.ERRORS as error:
        cause = f'a database is unavailable: {str(error).splitlines()[0]}'
        reason = 'The database is unavailable.'
    LOG.info(
        'No valid host for request %s (%d servers, first %s): %s',
        request.context.request_id,
        len(request.instance_uuids),
        request.instance_uuids[0],
        cause,
    )
    raise exception.NoValidHost(reason=reason) from None
