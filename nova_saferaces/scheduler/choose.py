"""Picks each server's host and alternates from a draft. Reads nothing."""

from __future__ import annotations

import collections
from collections.abc import Sequence
import dataclasses
import time
from typing import NamedTuple
import uuid

from nova import objects
from nova.scheduler.host_manager import HostState

from nova_saferaces.claims import demand
from nova_saferaces.claims.request import field
from nova_saferaces.cloud import allocations
from nova_saferaces.scheduler import interfaces
from nova_saferaces.scheduler import rankings
from nova_saferaces.scheduler.candidates import offers
from nova_saferaces.scheduler.hosts.copies import Draft


class Option(NamedTuple):
    host: HostState
    candidate: offers.AllocationRequest


@dataclasses.dataclass
class Choice:
    instance_uuid: str
    #: The host to claim, then the alternates.
    options: list[Option]
    #: What the server takes from that host's state.
    demand: dict[str, object]
    ranking: rankings.Ranking


class NoHostFits(Exception):
    """No host in this draft fits. The text is for operators only."""

    def __init__(
        self, cause: str, server: str, ranking: rankings.Ranking
    ) -> None:
        super().__init__(f'{cause}, at {server}')
        self.cause = cause
        self.ranking = ranking


def choose(
    ranker: interfaces.Ranker,
    draft: Draft,
    hosts: list[HostState],
    instance_uuids: Sequence[str],
    alternate_count: int = 0,
    spreads_alternates: bool = True,
) -> list[Choice]:
    """Raises NoHostFits unless every server fits on the working copies."""
    spec, choices = draft.spec, []
    for index, instance_uuid in enumerate(instance_uuids):
        _set_server(spec, instance_uuid)
        with rankings.recording():
            hosts = ranker.rank(spec, hosts, index)
            ranking = rankings.current()
        option = _first_with_room(hosts, draft.room)
        if not option:
            why = _why_none_fits(hosts, draft, ranking.emptying_filter)
            server = f'server {index + 1} of {len(instance_uuids)}'
            raise NoHostFits(why, server, ranking)
        host, candidate = option
        takes = demand.of(spec, candidate, host.limits.get('numa_topology'))
        choices.append(Choice(instance_uuid, [option], takes, ranking))
        draft.room.take(allocations.amounts_of(candidate))
        for group in field(spec, 'requested_resources') or ():
            group.provider_uuids = candidate['mappings'][group.requester_id]
        ranker.consume(spec, host, hosts)
        time.sleep(0)  # Under eventlet, this lets leases be renewed.
    if alternate_count and len(choices) > 1:
        # Under a new UUID, since anti-affinity passes a server's own host.
        _set_server(spec, str(uuid.uuid4()))
        hosts = ranker.rank(spec, hosts, len(choices))
        _set_server(spec, instance_uuids[-1])
    _add_alternates(
        choices, hosts, draft.room, alternate_count, spreads_alternates
    )
    return choices


def _add_alternates(
    choices: Sequence[Choice],
    ranked: Sequence[HostState],
    room: offers.Room,
    count: int,
    spreads: bool,
) -> None:
    """Give each choice up to `count` alternates in its own cell.

    Spread, they differ between servers, so failed builds do not meet again.
    """
    chosen = [choice.options[0].host for choice in choices]
    excluded = set() if spreads else {host.uuid for host in chosen}
    by_cell: dict[str, collections.deque[Option]] = {
        host.cell_uuid: collections.deque() for host in chosen
    }
    cells_in_need = set(by_cell)
    for host in ranked:
        if host.cell_uuid in cells_in_need and host.uuid not in excluded:
            options = by_cell[host.cell_uuid]
            if candidate := room.first_fit(host.allocation_candidates):
                options.append(Option(host, candidate))
            if len(options) == len(choices) * (count + 1):
                cells_in_need.remove(host.cell_uuid)
        if not cells_in_need:
            break
    # Every server gets its first alternate before any gets a second.
    for _ in range(count):
        for choice, host in zip(choices, chosen):
            options = by_cell[host.cell_uuid]
            has = {option.host.uuid for option in choice.options}
            option = next((o for o in options if o.host.uuid not in has), None)
            if option:
                choice.options.append(option)
                if spreads:
                    options.remove(option)
                    options.append(option)


def _set_server(spec: objects.RequestSpec, instance_uuid: str) -> None:
    spec.instance_uuid = instance_uuid
    spec.obj_reset_changes(['instance_uuid'])


def _first_with_room(
    hosts: Sequence[HostState], room: offers.Room
) -> Option | None:
    for host in hosts:
        if candidate := room.first_fit(host.allocation_candidates):
            return Option(host, candidate)
    return None


def _why_none_fits(
    ranked: Sequence[HostState], draft: Draft, remover: str | None
) -> str:
    if ranked:
        return f'none of the {len(ranked)} hosts that pass has room'
    if not draft.offered:
        return "none of placement's candidates is a usable host with room"
    return (
        f'{remover or "the forced, requested or ignored hosts"} removed the '
        f'last of {len(draft.offered)} hosts'
    )
