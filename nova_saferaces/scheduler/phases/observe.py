"""Reads all that choosing needs. Claims in flight first, to miss none."""

from __future__ import annotations

from collections.abc import Collection
import time
from typing import Any

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.claims import groups
from nova_saferaces.claims import inflight
from nova_saferaces.scheduler import attempt as attempts
from nova_saferaces.scheduler import sharing
from nova_saferaces.scheduler import snapshot
from nova_saferaces.scheduler.candidates import offers
from nova_saferaces.scheduler.fastpath import arrivals
from nova_saferaces.scheduler.fastpath import owner_trait
from nova_saferaces.scheduler.fastpath import past_offers
from nova_saferaces.scheduler.fastpath import reuse
from nova_saferaces.scheduler.fastpath import survey as surveys
from nova_saferaces.scheduler.hosts import source as hosts_module
from nova_saferaces.scheduler.phases import commit

# How long a reading serves. Old heartbeats would look like dead hosts.
_FRESH_FOR = 2


class Observer:
    """One per scheduler worker."""

    def __init__(self, host_manager: Any) -> None:
        self._host_manager = host_manager
        self._recent = reuse.Recent()
        self._owner = owner_trait.OwnerTrait()
        self._past = past_offers.PastOffers()
        self._arrivals = arrivals.Arrivals()
        self._surveys: sharing.Readings[surveys.Survey] = sharing.Readings()

    def expect(self, attempt: attempts.Attempt) -> None:
        self._arrivals.note(attempt.began)

    def observe(
        self, attempt: attempts.Attempt, unplaced: commit.Standings
    ) -> snapshot.Snapshot:
        context = attempt.request.context
        spec = attempt.request.spec.obj_clone()
        max_age = 0 if attempt.number else reuse.window(len(unplaced))
        survey = self._survey(attempt)
        manager = self._host_manager
        with manager.current_view(_lately(attempt.began)) as aggregates:
            with self._owner.presumed(spec, max_age) as is_presumed:
                queries = offers.queries_for(
                    context, spec, manager, attempt.limit
                )
            likely = self._past.like(queries)

            def ask(may_be_shared: bool) -> offers.Candidates:
                accounted = survey.accounted if survey else frozenset()
                if (
                    may_be_shared
                    and survey
                    and self._is_burst(attempt, likely)
                ):
                    self._arrivals.await_lull()
                    accounted = survey.accounted_by_now()
                accounted |= {entry.id for entry in attempt.unconfirmed}
                return offers.Candidates(context, queries, accounted)

            search = self._recent.search(
                context, queries, aggregates, max_age, ask, len(likely)
            )
            # While placement works:
            in_flight, members, since = _sort_out(
                survey, attempt, spec, unplaced
            )
            reader = _HostReader(manager, context, spec, since)
            if search.is_under_way() and manager.can_read_ahead:
                reader.read(likely)
            offered, is_reused = search.result()
            if in_flight:
                in_flight.narrow_to(offered.asked_at)
            if not is_reused:
                self._past.note(queries, offered.summaries)
            source = reader.read(offered.summaries.keys())
        hosts = source.states
        if attempt.request.ignore_hosts:
            # The source of an earlier evacuation destroys its copy on return.
            held = {p for each in unplaced.values() for p in each.held.amounts}
            hosts = {uuid: hosts[uuid] for uuid in hosts if uuid not in held}
        return snapshot.Snapshot(
            spec=spec,
            candidates=offered,
            is_reused=is_reused,
            may_overlook=is_reused or is_presumed,
            hosts=hosts,
            source=source,
            is_pure=self._host_manager.is_pure,
            in_flight=in_flight,
            members=members,
            placing=unplaced.keys(),
            shunned=attempt.shunned,
            counts_io_ops=attempt.counts_io_ops,
        )

    def _is_burst(
        self, attempt: attempts.Attempt, likely: Collection[str]
    ) -> bool:
        """Whether requests are coming in that could use the same answer."""
        return (
            len(likely) >= reuse.MIN_PROVIDERS
            and self._arrivals.has_any_since(attempt.began)
            # Its peers are waiting for the group's lease, if it holds that.
            and len(attempt.held) <= 1
        )

    def _survey(self, attempt: attempts.Attempt) -> surveys.Survey | None:
        request = attempt.request

        def take(cells: Collection[Any] | None) -> surveys.Survey:
            look_back = self._recent.look_back()
            return surveys.Survey(
                inflight.InFlight(request.context, look_back, cells)
            )

        if groups.group_of(request.spec):
            # Its members count in every cell, and must be read afresh.
            return take(None)
        if not conf.is_on('count_claims_in_flight'):
            return None
        cells = self._host_manager.cells_for(request.spec)
        if attempt.number or attempt.is_dry_run:
            return take(cells)
        reading = self._surveys.of(frozenset(cell.uuid for cell in cells))
        return reading.share(lambda: take(cells), _lately(attempt.began))


class _HostReader:
    """Gives the hosts as they were at some time after `since`."""

    def __init__(
        self, host_manager: Any, context: Any, spec: Any, since: float
    ) -> None:
        self._host_manager = host_manager
        self._context, self._spec = context.elevated(), spec
        self._since, self._read_at = since, time.monotonic()
        self._providers: Collection[str] = frozenset()
        self._hosts = hosts_module.Hosts([])

    def read(self, providers: Collection[str]) -> hosts_module.Hosts:
        if not providers:
            return hosts_module.Hosts([])
        is_old = time.monotonic() - self._read_at > _FRESH_FOR
        if is_old or providers != self._providers:
            self._hosts = self._host_manager.read_hosts(
                self._context,
                list(providers),
                self._spec,
                _lately(self._since),
            )
            self._providers, self._read_at = providers, time.monotonic()
        return self._hosts


def _sort_out(
    survey: surveys.Survey | None,
    attempt: attempts.Attempt,
    spec: Any,
    unplaced: Collection[str],
) -> tuple[inflight.InFlight | None, groups.Members | None, float]:
    """The claims in flight, the other members of the request's group, and
    the time after which the hosts must be read."""
    if not survey:
        return None, None, time.monotonic()
    context = attempt.request.context
    in_flight, sorted_at = survey.sorted_out(context, not attempt.is_dry_run)
    group = groups.group_of(spec)
    if not group:
        return in_flight, None, sorted_at
    members = groups.Members(
        context,
        group,
        unplaced,
        in_flight.entries,
        attempt.suspects,
        attempt.is_dry_run,
    )
    if members.has_unknown_host and not attempt.request.is_forced:
        raise errors.RequestRefused(
            "a group member's cell did not answer", errors.NOT_ENOUGH_HOSTS
        )
    return in_flight, members, time.monotonic()


def _lately(but_after: float) -> float:
    """The earliest start of another request's reading that will do."""
    return max(but_after, time.monotonic() - _FRESH_FOR)
