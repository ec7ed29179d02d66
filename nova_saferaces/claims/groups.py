"""Where the members of a server group are, or are about to be."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
import contextlib
import time
from typing import Any

from nova import exception
from nova import objects
from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces.claims import allocations
from nova_saferaces.claims import request as requests
from nova_saferaces.claims import servers
from nova_saferaces.db import journal
from nova_saferaces.db import leases

CONF = cfg.CONF

AFFINITY = 'affinity'
ANTI_AFFINITY = 'anti-affinity'


def group_of(spec: Any) -> Any:
    """The request's group, if it has one that we are to check."""
    group = requests.field(spec, 'instance_group')
    if conf.is_on('check_groups') and requests.field(group, 'uuid'):
        return group
    return None


def is_hard(group: Any) -> bool:
    return group is not None and group.policy in (AFFINITY, ANTI_AFFINITY)


def limit_per_host(group: Any) -> int:
    return int((group.rules or {}).get('max_server_per_host', 1))


@contextlib.contextmanager
def turn(group: Any) -> Iterator[list[leases.Lease]]:
    """Be the only request that decides for the group, if there is one."""
    with contextlib.ExitStack() as stack:
        yield _wait_for_turn(group, stack) if group is not None else []


def _wait_for_turn(
    group: Any, stack: contextlib.ExitStack
) -> list[leases.Lease]:
    name = f'group:{group.uuid}'
    # By then the caller has stopped waiting.
    deadline = time.monotonic() + CONF.long_rpc_timeout
    while True:
        try:
            return [stack.enter_context(leases.hold(name))]
        except leases.Timeout:
            if not is_hard(group):
                return []  # A preference is no reason to refuse a server.
            # A long queue is no fault, as long as it moves.
            is_stuck = (
                leases.held_for(name) or 0
            ) >= CONF.saferaces.lease_wait
            if is_stuck or time.monotonic() > deadline:
                raise


class Members:
    """Read it during the group's turn, after the claims in flight."""

    def __init__(
        self,
        context: Any,
        group: Any,
        placing: Collection[str],
        in_flight: Iterable[journal.Entry],
        suspects: Collection[str] = (),
    ) -> None:
        """`suspects` are members known to hold an unrecorded claim."""
        self._context = context
        self._placing = set(placing)
        # Those who joined after the request was made count too.
        with contextlib.suppress(exception.InstanceGroupNotFound):
            group = objects.InstanceGroup.get_by_uuid(context, group.uuid)
        self.policy = group.policy
        self._limit = limit_per_host(group)
        claims = [
            entry
            for entry in in_flight
            if entry.facts.group == group.uuid
            and entry.instance_uuid not in self._placing
        ]
        self.uuids = self._placing.union(
            requests.field(group, 'members') or (),
            (entry.instance_uuid for entry in claims),
        )
        #: Every host that a member is on, is leaving or is going to.
        self.by_host: dict[str, set[str]] = {}
        self._heading: dict[str, str] = {}

        members = servers.look_up(context, self.uuids)
        #: False if a member's cell did not answer.
        self.are_all_found = all(
            member.reachable or member.deleted for member in members.values()
        )
        for member in members.values():
            self._add_recorded(member)
        claimed = {e.instance_uuid for e in claims if self._add_claimed(e)}
        for member in members.values():
            # In a cell with no claim of ours: a stock scheduler or a cell's
            # conductor chose its host, and only placement knows which.
            unexplained = (
                member.cell_uuid
                and member.reachable
                and member.awaits_first_host
                and member.uuid not in claimed | self._placing
            )
            if unexplained or member.uuid in suspects:
                self._add_from_placement(member.uuid)

    @property
    def hosts(self) -> list[str]:
        """Where the members will be once their moves are over."""
        return sorted(set(self._heading.values()))

    def allows(self, host: str, instance_uuid: str) -> bool:
        """Whether the policy lets one of the servers being placed go there."""
        if self.policy == AFFINITY:
            return self.are_all_found and (
                not self.hosts or host in self.hosts
            )
        if self.policy == ANTI_AFFINITY:
            present = self.by_host.get(host, set())
            return instance_uuid in present or len(present) < self._limit
        return True

    def rivals_on(self, host: str, node_uuid: str) -> set[str]:
        """After a claim: unseen members that make it break anti-affinity.

        Whoever claims without the group's turn does so in placement, so of
        two such claims the later one finds the earlier here.
        """
        if self.policy != ANTI_AFFINITY:
            return set()
        seen = self.by_host.get(host, set())
        there = allocations.consumers_on(self._context, node_uuid) & self.uuids
        unseen = servers.look_up(self._context, there - seen - self._placing)
        rivals = {
            member.uuid
            for member in unseen.values()
            # Not a leak, nor the source of a finished evacuation.
            if member.host == host
            or member.awaits_first_host
            or member.is_moving
            or member.task_state in ('unshelving', 'spawning')
        }
        total = seen | rivals | (there & self._placing)
        return rivals if len(total) > self._limit else set()

    def _add(self, instance_uuid: str, host: str | None) -> None:
        if host:
            self.by_host.setdefault(host, set()).add(instance_uuid)
            self._heading[instance_uuid] = host

    def _add_recorded(self, member: servers.Server) -> None:
        move = member.move if member.is_moving else None
        if move and move.kind != 'evacuation':
            self._add(member.uuid, move.source)
        self._add(member.uuid, member.host)
        # Without a node, the destination is only a wish.
        if move and move.destination_node and member.uuid not in self._placing:
            self._add(member.uuid, move.destination)

    def _add_claimed(self, entry: journal.Entry) -> bool:
        # The turn is ours, so a pending entry's writer died or stalled.
        # Should its claim land later, it is undone before anyone is told.
        if entry.state == journal.PENDING:
            held = allocations.read(self._context, entry.instance_uuid)
            if not held.includes(entry.facts.claim, entry.facts.kept):
                return False
        self._add(entry.instance_uuid, entry.facts.host)
        return True

    def _add_from_placement(self, instance_uuid: str) -> None:
        held = allocations.read(self._context, instance_uuid)
        if held.amounts:
            for node in servers.nodes_among(self._context, held.amounts):
                self._add(instance_uuid, node.host)
