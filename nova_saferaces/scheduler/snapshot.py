"""All that one attempt has read, from which it can choose many times."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable
import dataclasses

from nova import objects
from nova.db.api import models
from nova.scheduler.host_manager import HostState
import sqlalchemy as sa

from nova_saferaces.claims import groups
from nova_saferaces.claims import inflight
from nova_saferaces.db import claim_journal
from nova_saferaces.db import engine
from nova_saferaces.db.claim_journal import Entry
from nova_saferaces.scheduler.candidates import offers
from nova_saferaces.scheduler.candidates.source import Search
from nova_saferaces.scheduler.hosts import copies

_HOST_MAPPINGS = models.HostMapping.__table__
_MAPPED = sa.select(_HOST_MAPPINGS.c.host)
_MAPPED_AMONG = _MAPPED.where(_HOST_MAPPINGS.c.host.in_(engine.many('names')))

# A build that no host has taken after so many seconds is stuck, and should
# not go on steering other requests.
_LONGEST_IN_FLIGHT = 600


@dataclasses.dataclass
class News:
    """Journal entries that a snapshot had not counted."""

    entries: list[Entry]
    of_members: list[Entry]


@dataclasses.dataclass
class Snapshot:
    #: After Nova's request filters.
    spec: objects.RequestSpec
    search: Search
    candidates: offers.Candidates
    hosts: copies.Hosts
    #: By node UUID, those of `hosts` that this request may use.
    usable: dict[str, HostState]
    #: Other requests' claims. If `counts_claims` is off, only for `members`.
    in_flight: inflight.InFlight | None
    counts_claims: bool
    counts_io_ops: bool
    members: groups.Members | None
    #: The servers being placed, whose own earlier entries do not count.
    placing: Collection[str]
    broken_providers: Collection[str]
    #: In the newest draft.
    hosts_with_room: int = 0
    _mapped: set[str] = dataclasses.field(default_factory=set)

    def draft(self, with_other_claims: bool = True) -> copies.Draft:
        spec = self.spec.obj_clone()
        if self.members:
            spec.instance_group.members = sorted(self.members.uuids)
            spec.instance_group.hosts = self.members.hosts
            spec.instance_group.obj_reset_changes(['members', 'hosts'])
        room = offers.Room(self.candidates)
        claims = collections.defaultdict(list)
        if with_other_claims:
            for entry in self._claims_unknown_to_placement():
                room.take(entry.facts.claim)
            for entry in self.claims_unknown_to_hosts():
                host = self.usable[str(entry.facts.node_uuid)].host
                claims[host].append(entry)
        offered = self._offered(room)
        self.hosts_with_room = len(offered)
        return copies.Draft(
            spec,
            len(self.placing),
            room,
            self.hosts,
            offered,
            claims,
            self.counts_io_ops,
            self._instances(claims),
            self.search.may_overlook,
        )

    def catch_up(self) -> News:
        """Count what other requests have chosen since the last look."""
        news = News([], [])
        if self.in_flight:
            news.entries = self.in_flight.refresh()
            if self.members:
                in_flight = self.in_flight.entries
                news.of_members = self.members.count_claims(in_flight)
        return news

    def claims_unknown_to_hosts(self) -> list[Entry]:
        """Those that the compute nodes' usage does not include yet."""
        if not (self.in_flight and self.counts_claims):
            return []
        entries = self._on_usable_hosts(self.in_flight.entries)
        return [entry for entry in entries if entry.age < _LONGEST_IN_FLIGHT]

    def is_exact(self) -> bool:
        """Whether no claim of another request can be counted twice."""
        return not self.in_flight or (
            not self._claims_unknown_to_placement()
            and self.in_flight.is_exact(self.claims_unknown_to_hosts())
        )

    def drop_unmapped(self, chosen: Collection[str]) -> bool:
        """If a chosen host is in no cell, drop all such and return True."""
        # MySQL ignores case, and so does Nova's look-up of a mapping.
        wanted = {name for name in chosen if name.lower() not in self._mapped}
        for names in engine.chunks(wanted):
            rows = engine.rows(_MAPPED_AMONG, names=names)
            self._mapped.update(row.host.lower() for row in rows)
        if self._mapped.issuperset(map(str.lower, wanted)):
            return False
        mapped = {row.host.lower() for row in engine.rows(_MAPPED)}
        before = len(self.usable)
        self.usable = {
            uuid: state
            for uuid, state in self.usable.items()
            if state.host.lower() in mapped
        }
        return len(self.usable) < before

    def _claims_unknown_to_placement(self) -> list[Entry]:
        """Those that may have reached placement after it answered."""
        if not (self.in_flight and self.counts_claims):
            return []
        entries = self._on_usable_hosts(self.in_flight.recent)
        return [e for e in entries if e.id not in self.candidates.accounted]

    def _on_usable_hosts(self, entries: Iterable[Entry]) -> list[Entry]:
        """Other servers' entries whose claims exist or may yet be made."""
        return [
            entry
            for entry in entries
            if entry.facts.node_uuid in self.usable
            and entry.instance_uuid not in self.placing
            and entry.state != claim_journal.ABANDONED
            and (
                entry.state != claim_journal.PENDING
                or entry.writer_is_alive
                or entry.id in self.candidates.accounted
            )
        ]

    def _offered(
        self, room: offers.Room
    ) -> dict[str, list[offers.AllocationRequest]]:
        broken, found = self.broken_providers, {}
        most = self.candidates.most_per_host(
            len(self.usable), len(self.placing)
        )
        for uuid in self.usable:
            offered = self.candidates.by_provider.get(uuid, [])
            if broken:
                offered = [
                    candidate
                    for candidate in offered
                    if candidate['allocations'].keys().isdisjoint(broken)
                ]
            # A host that the claims fill would change the others' weights.
            if room.is_untouched(uuid) or room.first_fit(offered):
                is_few = len(offered) <= most
                found[uuid] = offered if is_few else room.sample(offered, most)
        return found

    def _instances(
        self, claims: dict[str, list[Entry]]
    ) -> copies.InstanceSource:
        """Each host's instances, with claims added and members put right."""
        members = frozenset(self.members.uuids if self.members else ())
        expected = collections.defaultdict(set)
        for host, entries in claims.items():
            expected[host] = {e.instance_uuid for e in entries} - members
        if self.members:
            for host, uuids in self.members.by_host.items():
                expected[host] |= uuids
        # Not through `self`: a cycle would keep every copy from being freed.
        list_instances = self.hosts.instances(self.spec, members)

        def source(host: str) -> dict[str, objects.Instance]:
            listed = list_instances(host)
            found = {u: i for u, i in listed.items() if u not in members}
            for uuid in expected.get(host, ()):
                found[uuid] = listed.get(uuid) or copies.stand_in(uuid)
            return found

        return source
