"""Reads all that choosing needs. Claims in flight first, to miss none."""

from __future__ import annotations

from collections.abc import Collection
import functools
import time
from typing import Any

from nova_saferaces import conf
from nova_saferaces.claims import groups
from nova_saferaces.claims import inflight
from nova_saferaces.scheduler import attempt as attempts
from nova_saferaces.scheduler import candidates
from nova_saferaces.scheduler import commit
from nova_saferaces.scheduler import hosts as hosts_module
from nova_saferaces.scheduler import outcomes
from nova_saferaces.scheduler import owner
from nova_saferaces.scheduler import past_offers
from nova_saferaces.scheduler import reuse
from nova_saferaces.scheduler import snapshot

# How long a reading serves. Old heartbeats would look like dead hosts.
_FRESH_FOR = 2


class Observer:
    """One per scheduler worker."""

    def __init__(self, host_manager: Any) -> None:
        self._host_manager = host_manager
        self._recent = reuse.Recent()
        self._owner = owner.OwnerTrait()
        self._past = past_offers.PastOffers()

    def observe(
        self, attempt: attempts.Attempt, unplaced: commit.Standings
    ) -> snapshot.Snapshot:
        context = attempt.request.context
        spec = attempt.request.spec.obj_clone()
        max_age = 0 if attempt.number else reuse.window(len(unplaced))
        in_flight = self._in_flight(context, spec)
        manager = self._host_manager
        with manager.current_view(_lately(attempt.began)) as aggregates:
            with self._owner.presumed(spec, max_age) as is_presumed:
                queries = candidates.queries_for(
                    context, spec, manager, attempt.limit
                )
            ask = functools.partial(
                candidates.Candidates,
                context,
                queries,
                in_flight.accounted if in_flight else (),
            )
            search = self._recent.search(
                context, queries, aggregates, max_age, ask
            )
            # While placement works:
            members = _sort_out(in_flight, attempt, spec, unplaced)
            reader = _HostReader(manager, context, spec)
            if search.is_under_way() and manager.can_read_ahead:
                reader.read(self._past.like(queries))
            offered, is_reused = search.result()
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
        )

    def _in_flight(self, context: Any, spec: Any) -> inflight.InFlight | None:
        look_back = self._recent.look_back()
        if groups.group_of(spec):
            # Its members count in every cell.
            return inflight.InFlight(context, look_back)
        if conf.is_on('count_claims_in_flight'):
            cells = self._host_manager.cells_for(spec)
            return inflight.InFlight(context, look_back, cells)
        return None


class _HostReader:
    """Make it once the claims in flight are sorted out."""

    def __init__(self, host_manager: Any, context: Any, spec: Any) -> None:
        self._host_manager = host_manager
        self._context, self._spec = context.elevated(), spec
        self._made_at = self._read_at = time.monotonic()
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
                _lately(self._made_at),
            )
            self._providers, self._read_at = providers, time.monotonic()
        return self._hosts


def _sort_out(
    in_flight: inflight.InFlight | None,
    attempt: attempts.Attempt,
    spec: Any,
    unplaced: Collection[str],
) -> groups.Members | None:
    """Returns the other members of the request's group, if it has one."""
    entries = in_flight.sort_out(not attempt.is_dry_run) if in_flight else []
    group = groups.group_of(spec)
    if not group:
        return None
    members = groups.Members(
        attempt.request.context, group, unplaced, entries, attempt.suspects
    )
    if members.policy == groups.AFFINITY and not members.are_all_found:
        raise outcomes.Refusal(
            "a group member's cell did not answer", outcomes.NOT_ENOUGH_HOSTS
        )
    return members


def _lately(but_after: float) -> float:
    """The earliest start of another request's reading that will do."""
    return max(but_after, time.monotonic() - _FRESH_FOR)
