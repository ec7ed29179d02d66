"""Where the members of a server group are, or are about to be.

A request writes its choice to the journal and then reads the journal again.
Of two choices that clash, the later therefore sees the earlier. The group's
lease only makes that rare.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Iterator, Sequence
import contextlib

from nova import exception
from nova import objects
from nova.compute import vm_states
from nova.context import RequestContext
from oslo_config import cfg

from nova_saferaces import errors
from nova_saferaces.claims import request as requests
from nova_saferaces.claims import rules
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers
from nova_saferaces.db import claim_journal
from nova_saferaces.db import leases

CONF = cfg.CONF

AFFINITY = 'affinity'
ANTI_AFFINITY = 'anti-affinity'

_LEASE_WAIT = 3


def group_of(spec: objects.RequestSpec) -> objects.InstanceGroup | None:
    group = requests.field(spec, 'instance_group')
    return group if requests.field(group, 'uuid') else None


def is_hard(group: objects.InstanceGroup | None) -> bool:
    return group is not None and group.policy in (AFFINITY, ANTI_AFFINITY)


@contextlib.contextmanager
def lease(group: objects.InstanceGroup | None) -> Iterator[list[leases.Lease]]:
    """Yields the lease of a group with a hard policy, if that comes soon."""
    held = []
    with contextlib.ExitStack() as stack:
        if group and is_hard(group):
            wait = min(_LEASE_WAIT, CONF.saferaces.lease_wait)
            hold = leases.hold(f'group:{group.uuid}', wait, is_optional=True)
            with contextlib.suppress(errors.LeaseTimeout):
                held.append(stack.enter_context(hold))
        yield held


class Members:
    """Make it after reading the claims in flight, so no member is missed."""

    def __init__(
        self,
        context: RequestContext,
        group: objects.InstanceGroup,
        placing: Collection[str],
        in_flight: Iterable[claim_journal.Entry] = (),
        suspects: Collection[str] = (),
        is_dry_run: bool = False,
    ) -> None:
        """`suspects` are members known to hold an unrecorded claim."""
        self._context = context
        self._placing = set(placing)
        self._is_dry_run = is_dry_run
        self.group = self._read_group(group)
        self.uuids = self._placing.union(self.group.members)
        self._claims: dict[tuple[str, str], claim_journal.Entry] = {}
        self._void: set[tuple[str, str]] = set()
        self.count_claims(in_flight)

        self._servers = self._look_up(self.uuids)
        #: Each member's hosts, the one that it will end on last.
        self._recorded = {
            uuid: self._recorded_hosts(member)
            for uuid, member in self._servers.items()
        }
        claimed = {entry.instance_uuid for entry in self._claims.values()}
        for uuid, member in self._servers.items():
            # In a cell with no claim of ours: a stock scheduler or a cell's
            # conductor chose its host, and only placement knows which.
            unexplained = (
                member.vm_state
                and member.awaits_first_host
                and uuid not in claimed | self._placing
            )
            if unexplained or uuid in suspects:
                held = allocations.read(context, uuid).amounts
                self._recorded[uuid] += self._hosts_of(held) if held else []

    def count_claims(
        self, in_flight: Iterable[claim_journal.Entry]
    ) -> list[claim_journal.Entry]:
        """Count these in place of the earlier ones; return the new ones."""
        known, self._claims = self._claims, {}
        for entry in in_flight:
            if (
                entry.facts.group == self.group.uuid
                and entry.instance_uuid not in self._placing
                and (entry.id in known or not self._is_void(entry))
            ):
                self._claims[entry.id] = entry
                self.uuids.add(entry.instance_uuid)
        return [e for e in self._claims.values() if e.id not in known]

    @property
    def by_host(self) -> dict[str, set[str]]:
        """The members that are on, are leaving or are going to each host."""
        found: dict[str, set[str]] = {}
        for uuid, host in self._stays():
            found.setdefault(host, set()).add(uuid)
        return found

    @property
    def hosts(self) -> list[str]:
        """Nova's `InstanceGroup.hosts`, once all claims and moves are over."""
        last = dict(self._stays())
        for member in self._servers.values():
            if member.vm_state == vm_states.SOFT_DELETED:
                last.pop(member.uuid, None)
        return sorted(set(last.values()))

    @property
    def has_unconfirmed_claims(self) -> bool:
        """Whether a hard policy counts a claim that may be withdrawn."""
        return is_hard(self.group) and any(
            entry.state == claim_journal.PENDING
            for entry in self._claims.values()
        )

    @property
    def is_in_dispute(self) -> bool:
        """Whether an affinity group has a second host only by a pending claim.
        That claim may be withdrawn, so following it could split the group."""
        if self.group.policy != AFFINITY or len(self.hosts) < 2:
            return False
        firm = {host for hosts in self._recorded.values() for host in hosts}
        tentative: set[str] = set()
        for entry in self._claims.values():
            may_yield = (
                entry.state == claim_journal.PENDING and entry.writer_is_alive
            )
            (tentative if may_yield else firm).add(str(entry.facts.host))
        return not tentative <= firm

    @property
    def has_unknown_host(self) -> bool:
        """Whether an affinity group may be in a cell that did not answer."""
        return (
            self.group.policy == AFFINITY
            and not self.hosts
            and not all(
                member.reachable or member.deleted
                for member in self._servers.values()
            )
        )

    def clash(self, host: str | None, other: str | None) -> bool:
        """Whether a choice of one host is a reason not to choose the other."""
        keeps_apart: bool = self.group.policy.endswith(ANTI_AFFINITY)
        return (host == other) == keeps_apart

    def allows(self, host: str, instance_uuid: str) -> bool:
        """Whether the policy lets one of the servers being placed go there."""
        if self.group.policy == AFFINITY:
            is_known = not (self.has_unknown_host or self.is_in_dispute)
            return is_known and host in (self.hosts or [host])
        present = self.by_host.get(host, set())
        return instance_uuid in present or len(present) < self._limit_per_host

    def breach(self, hosts: Sequence[str]) -> str | None:
        """Of the hosts of the servers being placed, one against the policy."""
        others = {
            host: count
            for host, uuids in self.by_host.items()
            if (count := len(uuids - self._placing))
        }
        for host, count in collections.Counter(hosts).items():
            if self.group.policy == AFFINITY:
                if others and host not in others:
                    return host
            elif others.get(host, 0) + count > self._limit_per_host:
                return host
        return None

    def rivals_on(self, host: str, node_uuid: str) -> set[str]:
        """After a claim: unseen members that make it break anti-affinity.

        Whoever claims without the journal does so in placement, so of two
        such claims the later one finds the earlier here.
        """
        if self.group.policy != ANTI_AFFINITY:
            return set()
        seen = self.by_host.get(host, set())
        consumers = allocations.consumers_on(self._context, node_uuid)
        if consumers - self.uuids:  # They may have joined meanwhile.
            self.uuids.update(self._read_group(self.group).members)
        there = consumers & self.uuids
        rivals = {
            member.uuid
            for member in self._look_up(there - seen - self._placing).values()
            # Not a leak, nor the source of a finished evacuation.
            if member.host == host
            or member.awaits_first_host
            or member.is_moving
            or member.task_state in ('unshelving', 'spawning')
        }
        total = seen | rivals | (there & self._placing)
        return rivals if len(total) > self._limit_per_host else set()

    @property
    def _limit_per_host(self) -> int:
        return int((self.group.rules or {}).get('max_server_per_host', 1))

    def _stays(self) -> Iterator[tuple[str, str]]:
        for uuid, hosts in self._recorded.items():
            yield from ((uuid, host) for host in hosts)
        for entry in self._claims.values():
            yield entry.instance_uuid, str(entry.facts.host)

    def _recorded_hosts(self, member: servers.Server) -> list[str]:
        hosts = [member.host]
        migration = member.migration
        if migration and member.is_moving:
            if migration.kind != 'evacuation':
                hosts.insert(0, migration.source)
            # A destination with no node yet was only asked for, not claimed.
            if migration.destination_node and member.uuid not in self._placing:
                hosts.append(migration.destination)
            if migration.status == 'reverting':
                hosts.reverse()
        return [host for host in hosts if host]

    def _is_void(self, entry: claim_journal.Entry) -> bool:
        """Whether it holds nothing, and can never be confirmed."""
        if entry.state != claim_journal.PENDING or entry.writer_is_alive:
            return False
        if entry.id not in self._void:
            # Revoke the lease, since its writer may only have stalled.
            if not self._is_dry_run:
                leases.revoke_if_expired(entry.lease_name)
            held = allocations.read(self._context, entry.instance_uuid)
            if not rules.includes(
                held.amounts, entry.facts.claim, entry.facts.kept
            ) and not any(
                now.id == entry.id and now.writer_is_alive
                for now in claim_journal.of_servers([entry.instance_uuid])
            ):
                self._void.add(entry.id)
        return entry.id in self._void

    # A conductor without the API database overrides the methods below.

    def _read_group(
        self, group: objects.InstanceGroup
    ) -> objects.InstanceGroup:
        """The group, with members that joined after the request was made."""
        try:
            return objects.InstanceGroup.get_by_uuid(self._context, group.uuid)
        except exception.InstanceGroupNotFound:
            return with_members(group, ())

    def _look_up(self, uuids: Collection[str]) -> dict[str, servers.Server]:
        return servers.look_up(self._context, uuids)

    def _hosts_of(self, providers: Collection[str]) -> list[str]:
        is_held = cells.NODES.c.uuid.in_(list(providers))
        answers = cells.find_nodes(self._context, is_held)
        return [node.host for nodes in answers.values() for node in nodes]


def with_members(
    group: objects.InstanceGroup, more: Iterable[str]
) -> objects.InstanceGroup:
    """A copy of a request's group, which may have come without members."""
    group = group.obj_clone()
    group.members = sorted({*(requests.field(group, 'members') or ()), *more})
    return group
