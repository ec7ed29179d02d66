"""Reads all that choosing needs. Claims in flight first, to miss none."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
import functools
import threading
import time
from typing import Any

from nova_saferaces import conf
from nova_saferaces.claims import groups
from nova_saferaces.claims import inflight
from nova_saferaces.scheduler import attempt as attempts
from nova_saferaces.scheduler import background
from nova_saferaces.scheduler import candidates
from nova_saferaces.scheduler import commit
from nova_saferaces.scheduler import hosts as hosts_module
from nova_saferaces.scheduler import outcomes
from nova_saferaces.scheduler import reuse
from nova_saferaces.scheduler import snapshot

# What was read a while ago, or for another request, serves for this long.
_FRESH_FOR = 2
# In all the offers that a worker remembers.
_MAX_PROVIDERS = 30000


class Observer:
    """One per scheduler worker."""

    def __init__(self, host_manager: Any) -> None:
        self._host_manager = host_manager
        self._recent = reuse.Recent()
        self._past = _PastOffers()

    def observe(
        self, attempt: attempts.Attempt, unplaced: commit.Standings
    ) -> snapshot.Snapshot:
        spec = attempt.request.spec.obj_clone()
        in_flight, members = self._others(attempt, spec, unplaced)
        others_read_at = time.monotonic()

        def read(providers: Collection[str]) -> hosts_module.Hosts:
            if not providers:
                return hosts_module.Hosts([])
            return self._host_manager.read_hosts(
                attempt.request.context.elevated(),
                list(providers),
                spec,
                since=_lately(others_read_at),
            )

        with self._host_manager.current_view(
            _lately(attempt.began)
        ) as aggregates:
            offered, is_reused = self._candidates(
                attempt, spec, unplaced, in_flight, aggregates, read
            )
            source = read(offered.summaries)
        hosts = source.states
        if attempt.request.ignore_hosts:
            # The source of an earlier evacuation destroys its copy on return.
            held = {p for each in unplaced.values() for p in each.held.amounts}
            hosts = {uuid: hosts[uuid] for uuid in hosts if uuid not in held}
        return snapshot.Snapshot(
            spec=spec,
            candidates=offered,
            is_reused=is_reused,
            hosts=hosts,
            source=source,
            is_pure=self._host_manager.is_pure,
            in_flight=in_flight,
            members=members,
            placing=unplaced.keys(),
            shunned=attempt.shunned,
        )

    def _others(
        self, attempt: attempts.Attempt, spec: Any, unplaced: Collection[str]
    ) -> tuple[inflight.InFlight | None, groups.Members | None]:
        context, group = attempt.request.context, groups.group_of(spec)
        if not group and not conf.is_on('count_claims_in_flight'):
            return None, None
        in_flight = inflight.InFlight(
            context,
            self._recent.look_back(),
            tidy=not attempt.is_dry_run,
            # A group's members count in every cell.
            cells=None if group else self._host_manager.cells_for(spec),
        )
        if not group:
            return in_flight, None
        members = groups.Members(
            context, group, unplaced, in_flight.entries, attempt.suspects
        )
        if members.policy == groups.AFFINITY and not members.are_all_found:
            raise outcomes.Refusal(
                "a group member's cell did not answer",
                outcomes.NOT_ENOUGH_HOSTS,
            )
        return in_flight, members

    def _candidates(
        self,
        attempt: attempts.Attempt,
        spec: Any,
        unplaced: Collection[str],
        in_flight: inflight.InFlight | None,
        aggregates: Any,
        read_hosts: Callable[[Collection[str]], object],
    ) -> tuple[candidates.Candidates, bool]:
        context = attempt.request.context
        queries = candidates.queries_for(
            context, spec, self._host_manager, attempt.limit
        )
        search = functools.partial(
            candidates.Candidates,
            context,
            queries,
            in_flight.accounted if in_flight else (),
        )

        def ask() -> candidates.Candidates:
            kind = _without_amounts(queries)
            likely = self._past.get(kind)
            if likely and self._host_manager.shares_hosts:
                searching = background.start(context, search)
                read_hosts(likely)
                answer = searching.result()
            else:
                answer = search()
            self._past.note(kind, frozenset(answer.summaries))
            return answer

        max_age = 0 if attempt.number else reuse.window(len(unplaced))
        return self._recent.get(queries, aggregates, max_age, ask)


class _PastOffers:
    """The providers that placement last offered for each kind of query."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: Oldest first.
        self._offers: dict[str, frozenset[str]] = {}

    def get(self, kind: str) -> frozenset[str] | None:
        return self._offers.get(kind)

    def note(self, kind: str, providers: frozenset[str]) -> None:
        with self._lock:
            self._offers.pop(kind, None)
            self._offers[kind] = providers
            # The kinds count too, since users can make up any number.
            size = sum(len(each) + 100 for each in self._offers.values())
            while size > _MAX_PROVIDERS:
                size -= len(self._offers.pop(next(iter(self._offers)))) + 100


def _lately(but_after: float) -> float:
    return max(but_after, time.monotonic() - _FRESH_FOR)


def _without_amounts(queries: Sequence[Any]) -> str:
    return '&'.join(
        parameter
        for query in queries
        for parameter in query.to_querystring().split('&')
        if not parameter.startswith('resources')
    )
