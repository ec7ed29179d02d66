"""Finds what earlier copies of a request have already claimed."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence, Set

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.claims import groups
from nova_saferaces.claims import release
from nova_saferaces.claims import request as requests
from nova_saferaces.claims import rules
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.db import claim_journal
from nova_saferaces.db import engine
from nova_saferaces.scheduler.scheduling import RequestedServer
from nova_saferaces.scheduler.scheduling import Scheduling
from nova_saferaces.scheduler.scheduling import Servers


class Finder:
    def __init__(self, switches: conf.Switches) -> None:
        # Without both, choosing would not see the servers that have a host.
        self._can_complete = (
            switches.count_claims_in_flight and switches.check_groups
        )

    def find(self, scheduling: Scheduling) -> Servers:
        """Raises RequestRefused if the request is over and this copy late."""
        ours = {entry.id for entry in scheduling.unconfirmed}
        found = _read(scheduling, ours)
        scheduling.unconfirmed = [
            server.entry
            for server in found.values()
            if server.entry and server.entry.state == claim_journal.PENDING
        ]
        is_partial = any(server.needs_host for server in found.values())
        may_keep = self._can_complete or not is_partial
        if groups.is_hard(scheduling.group):
            # Only choosing for further servers checks the policy again. And
            # other requests may have overlooked a claim that landed late.
            is_ours = all(e.id in ours for e in scheduling.unconfirmed)
            may_keep = may_keep and is_partial and is_ours
        if scheduling.unconfirmed and not may_keep:
            scheduling.undo_claims()
            raise errors.StartOver('unconfirmed claims were undone')
        return found


def _read(scheduling: Scheduling, landed: Set[tuple[str, str]]) -> Servers:
    """`landed` are the entries that are known to be in placement."""
    request = scheduling.request
    uuids = request.instance_uuids
    if request.is_move:
        journalled = claim_journal.of_servers(uuids)
        found = servers.look_up(request.context, uuids)
    else:
        journalled, found = _entries_and_mappings(uuids, uuids)
    entries = collections.defaultdict(list)
    for entry in journalled:
        entries[entry.instance_uuid].append(entry)
    return {
        uuid: _requested_server(scheduling, found[uuid], entries[uuid], landed)
        for uuid in uuids
    }


def check_still_wanted(request: requests.Request) -> None:
    """Raise RequestRefused if the conductor has given the request up."""
    uuids = request.instance_uuids
    entries, found = _entries_and_mappings(uuids[:1], uuids)
    _refuse_if_abandoned(request, entries)
    if all(server.is_buried for server in found.values()):
        raise _over('its servers are buried in cell0')


def _entries_and_mappings(
    journalled: Sequence[str], mapped: Sequence[str]
) -> tuple[list[claim_journal.Entry], dict[str, servers.Server]]:
    return engine.read_together(
        lambda: (
            claim_journal.of_servers(journalled),
            servers.look_up_mappings(mapped),
        )
    )


def _requested_server(
    scheduling: Scheduling,
    server: servers.Server,
    entries: Sequence[claim_journal.Entry],
    landed: Set[tuple[str, str]],
) -> RequestedServer:
    request = scheduling.request
    _refuse_if_abandoned(request, entries)
    if not server.reachable:
        raise errors.RequestRefused(
            'cell_down',
            f'cell {server.cell_uuid} did not answer',
            "The server's cell is unavailable.",
        )
    ours = [e for e in entries if e.answer and _is_ours(request, server, e)]
    held = allocations.Allocations()
    if seen := [entry for entry in ours if entry.id in landed]:
        held = allocations.Allocations(seen[0].facts.claim)
    elif (
        # A build that is new to the journal is otherwise taken to hold
        # nothing. Placement refuses the claim if that is wrong.
        scheduling.reads_all_allocations
        or ours
        or request.is_move
        or server.cell_uuid
    ):
        held = allocations.read(request.context, server.uuid)
    if server.is_buried:
        raise _over(f'server {server.uuid} is buried in cell0')

    pending = [entry for entry in ours if entry.state == claim_journal.PENDING]
    for entry in seen or reversed(ours):
        if rules.includes(held.amounts, entry.facts.claim, entry.facts.kept):
            unseen = [other for other in pending if other is not entry]
            return RequestedServer(
                server, held, entry.facts.kept, entry, unseen
            )

    if _is_over(request, server, held, ours):
        raise _over(f'server {server.uuid} no longer waits for a host')
    kept: Sequence[str] = ()
    if request.is_move:
        kept = release.providers_to_keep(request.context, server, held)
    return RequestedServer(server, held, kept, unseen=pending)


def _is_ours(
    request: requests.Request,
    server: servers.Server,
    entry: claim_journal.Entry,
) -> bool:
    facts = entry.facts
    if facts.key == request.key:
        return True
    if request.is_move and server.tracked and not server.host:
        return False  # An unshelve has no migration to tell it from the next.
    # Asked again under another request ID, with no move begun since.
    return facts.shape == request.shape and (
        not request.is_move or facts.epoch == server.epoch
    )


def _is_over(
    request: requests.Request,
    server: servers.Server,
    held: allocations.Allocations,
    ours: Iterable[claim_journal.Entry],
) -> bool:
    """Whether a new claim would be one that nobody uses or frees."""
    if not server.tracked:
        return any(entry.facts.tracked for entry in ours)
    if not request.is_move:
        # A reschedule that has no alternates asks again, from its cell.
        retry = requests.field(request.spec, 'retry')
        if (requests.field(retry, 'num_attempts') or 0) > 1:
            return server.deleted
        return bool(server.cell_uuid and not held.amounts)
    answered_and_undone = any(
        entry.facts.key == request.key and entry.state != claim_journal.PENDING
        for entry in ours
    )
    failed = (
        server.migration
        and server.migration.has_failed
        and not server.task_state
    )
    return bool(server.deleted or answered_and_undone or failed)


def _refuse_if_abandoned(
    request: requests.Request, entries: Iterable[claim_journal.Entry]
) -> None:
    for entry in entries:
        if (
            entry.state == claim_journal.ABANDONED
            and entry.facts.key == request.key
        ):
            raise _over('the conductor gave it up')


def _over(why: str) -> errors.RequestRefused:
    return errors.RequestRefused(
        'request_over',
        f'the request is over: {why}',
        'The request is no longer current.',
    )
