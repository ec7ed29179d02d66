"""Reads all that choosing needs, in an order that can miss no claim.

A claim passes from the journal to placement to its compute node's row, and
is read in that order. One that moves on meanwhile is counted twice.
"""

from __future__ import annotations

import time

from oslo_config import cfg

from nova_saferaces import errors
from nova_saferaces.claims import groups
from nova_saferaces.claims import inflight
from nova_saferaces.claims import request as requests
from nova_saferaces.scheduler.host_manager import HostManager
from nova_saferaces.scheduler.scheduling import Scheduling
from nova_saferaces.scheduler.scheduling import Servers
from nova_saferaces.scheduler.snapshot import Snapshot

CONF = cfg.CONF


class Observer:
    def __init__(self, host_manager: HostManager) -> None:
        switches = host_manager.switches
        self._host_manager = host_manager
        self._candidates = host_manager.candidate_source
        self._hosts = host_manager.host_source
        self._counts_claims = switches.count_claims_in_flight
        self._checks_groups = switches.check_groups
        self._widens = switches.exhaustive_search

    def begin(
        self, request: requests.Request, alternate_count: int
    ) -> Scheduling:
        return Scheduling(
            request,
            alternate_count,
            groups.group_of(request.spec) if self._checks_groups else None,
            CONF.saferaces.max_search_results if self._widens else 0,
        )

    def observe(self, scheduling: Scheduling, unplaced: Servers) -> Snapshot:
        context = scheduling.request.context
        spec = scheduling.request.spec.obj_clone()
        with self._host_manager.current_view() as aggregates:
            search = self._candidates.search(
                scheduling, spec, len(unplaced), aggregates
            )
            in_flight, since = search.in_flight, search.checked_at
            members = None
            if scheduling.group and in_flight:
                members = _members(scheduling, unplaced, in_flight)
                since = time.monotonic()
            hosts = self._hosts.read(
                context.elevated(), spec, search, since, aggregates
            )
        usable = hosts.states
        if scheduling.request.ignore_hosts:
            # When the source of an earlier evacuation comes back, it destroys
            # its copy of the server. The server holds that host until then.
            held = {p for each in unplaced.values() for p in each.held.amounts}
            sources = {
                move.source
                for each in unplaced.values()
                for move in each.record.migrations
                if move.kind == 'evacuation'
            }
            usable = {
                uuid: state
                for uuid, state in usable.items()
                if uuid not in held or state.host not in sources
            }
        return Snapshot(
            spec=spec,
            search=search,
            candidates=search.candidates(),
            hosts=hosts,
            usable=usable,
            in_flight=in_flight,
            counts_claims=self._counts_claims,
            # Builds in flight add to num_io_ops, unless that left no host.
            counts_io_ops=not scheduling.times_blocked,
            members=members,
            placing=unplaced.keys(),
            broken_providers=scheduling.broken_providers,
        )


def _members(
    scheduling: Scheduling, unplaced: Servers, in_flight: inflight.InFlight
) -> groups.Members:
    members = groups.Members(
        scheduling.request.context,
        scheduling.group,
        unplaced,
        in_flight.entries,
        scheduling.unjournalled_members,
        scheduling.is_dry_run,
    )
    if members.has_unknown_host and not scheduling.request.is_forced:
        raise errors.RequestRefused(
            'cell_down',
            "a group member's cell did not answer",
            'A cell that the server group may be in is unavailable.',
        )
    return members
