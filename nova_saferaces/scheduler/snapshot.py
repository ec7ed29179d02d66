"""All that one attempt has read, from which it can choose many times."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable
import dataclasses
from typing import Any

from nova.db.api import models
import sqlalchemy as sa

from nova_saferaces import conf
from nova_saferaces.claims import demand
from nova_saferaces.claims import groups
from nova_saferaces.claims import inflight
from nova_saferaces.db import claim_journal
from nova_saferaces.db import engine
from nova_saferaces.scheduler.candidates import offers as candidates_module
from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.fastpath.leftovers import Leftovers
from nova_saferaces.scheduler.hosts import host_state
from nova_saferaces.scheduler.hosts import instances
from nova_saferaces.scheduler.hosts import source as hosts_module

_HOST_MAPPINGS = models.HostMapping.__table__
_MAPPED = sa.select(_HOST_MAPPINGS.c.host)
_MAPPED_AMONG = _MAPPED.where(
    _HOST_MAPPINGS.c.host.in_(sa.bindparam('names', expanding=True))
)
# A build that no host has taken by now is stuck, and should not go on
# steering others.
_WEIGHS_FOR = 600


@dataclasses.dataclass
class Draft:
    """The working copies that one round of choosing may change."""

    spec: Any
    hosts: list[Any]
    room: candidates_module.Room


@dataclasses.dataclass
class News:
    """Journal entries that a snapshot had not counted."""

    entries: list[claim_journal.Entry]
    of_members: list[claim_journal.Entry]


@dataclasses.dataclass
class Snapshot:
    #: After Nova's request filters.
    spec: Any
    candidates: candidates_module.Candidates
    is_reused: bool
    #: Whether it rests on what was learnt before the request began.
    may_overlook: bool
    #: By node UUID. Filters only ever see copies.
    hosts: dict[str, Any]
    source: hosts_module.Hosts
    is_pure: bool
    in_flight: inflight.InFlight | None
    members: groups.Members | None
    #: Servers being placed, whose own earlier entries do not count.
    placing: Collection[str]
    #: Providers that this request must not use.
    shunned: Collection[str]
    #: Whether builds in flight add to their hosts' I/O operations.
    counts_io_ops: bool
    #: Of the last draft, which may have been another request's.
    leftovers: Leftovers | None = None
    _mapped: set[str] = dataclasses.field(default_factory=set)

    def draft(self, with_others: bool = True) -> Draft:
        """Ends the use of any earlier draft."""
        spec = self.spec.obj_clone()
        room = candidates_module.Room(self.candidates)
        claims = self.claims_of_others() if with_others else []
        if with_others:
            for entry in self._unaccounted():
                room.take(entry.facts.claim)
        hosts = self._working_copies(room, claims)
        if self.members:
            spec.instance_group.members = sorted(self.members.uuids)
            spec.instance_group.hosts = self.members.hosts
            spec.instance_group.obj_reset_changes(['members', 'hosts'])
        return Draft(spec, list(hosts.values()), room)

    def catch_up(self) -> News:
        """Count what other requests have chosen since the last look."""
        news = News([], [])
        if self.in_flight:
            news.entries = self.in_flight.refresh()
            if self.members:
                in_flight = self.in_flight.entries
                news.of_members = self.members.count_claims(in_flight)
        return news

    def claims_of_others(self) -> list[claim_journal.Entry]:
        """Claims on these hosts that their compute nodes do not show."""
        if not self.in_flight or not conf.is_on('count_claims_in_flight'):
            return []
        return [
            entry
            for entry in self._of_others(self.in_flight.entries)
            if entry.facts.node_uuid in self.hosts and entry.age < _WEIGHS_FOR
        ]

    def is_exact(self) -> bool:
        """Whether no claim of another request can be counted twice."""
        return not self.in_flight or (
            not self._unaccounted()
            and self.in_flight.is_exact(self.claims_of_others())
        )

    def drop_unmapped(self, chosen: Collection[str]) -> bool:
        """If a chosen host is in no cell, drop all such and return True."""
        for names in engine.chunks(set(chosen) - self._mapped):
            self._mapped.update(_mapped_among(names))
        if self._mapped.issuperset(chosen):
            return False
        mapped = {row.host.lower() for row in engine.rows(_MAPPED)}
        before = len(self.hosts)
        self.hosts = {
            uuid: state
            for uuid, state in self.hosts.items()
            if state.host.lower() in mapped
        }
        return len(self.hosts) < before

    def _of_others(
        self, entries: Iterable[claim_journal.Entry]
    ) -> list[claim_journal.Entry]:
        return [
            entry
            for entry in entries
            if entry.instance_uuid not in self.placing
            and entry.state != claim_journal.ABANDONED
            and (
                entry.state != claim_journal.PENDING
                or entry.writer_is_alive
                or entry.id in self.candidates.accounted
            )
        ]

    def _unaccounted(self) -> list[claim_journal.Entry]:
        """Claims that may have reached placement after it answered."""
        if not self.in_flight or not conf.is_on('count_claims_in_flight'):
            return []
        return [
            entry
            for entry in self._of_others(self.in_flight.recent)
            if entry.id not in self.candidates.accounted
            and entry.facts.node_uuid in self.hosts
        ]

    def _working_copies(
        self, room: candidates_module.Room, claims: list[claim_journal.Entry]
    ) -> dict[str, Any]:
        on_host = collections.defaultdict(list)
        for entry in claims:
            on_host[self.hosts[str(entry.facts.node_uuid)].host].append(entry)
        shown = {
            host: [(entry.id, self.counts_io_ops) for entry in entries]
            for host, entries in on_host.items()
        }
        last = self.leftovers
        ranked = last.still_ranked(self.source, shown) if last else {}
        is_borrowed = last and last.source is not self.source
        source = self._instance_source(claims)
        copies = host_state.Copies()
        hosts = {}
        most = self.candidates.most_per_host(
            len(self.hosts), len(self.placing)
        )
        for uuid, state in self.hosts.items():
            offered = self.candidates.by_provider.get(uuid, [])
            if self.shunned:
                offered = [
                    candidate
                    for candidate in offered
                    if candidate['allocations'].keys().isdisjoint(self.shunned)
                ]
            # Placement would not have offered it, so it must not be weighed.
            if not (room.is_untouched(uuid) or room.first_fit(offered)):
                continue
            if len(offered) > most:
                offered = room.sample(offered, most)
            if uuid in ranked:
                hosts[uuid] = twin = ranked[uuid]
                if is_borrowed:
                    host_state.clear_marks(twin, state, offered, source)
                continue
            hosts[uuid] = twin = self.source.copy(state, offered)
            if not self.is_pure:
                host_state.isolate(twin, copies)
            for entry in on_host.get(state.host, ()):
                if entry.facts.node_uuid == uuid:
                    demand.apply(entry.facts, twin, self.counts_io_ops)
            host_state.set_instances(twin, source)
        # With more servers, later rounds leave their marks on the copies.
        # A group's members may be elsewhere by the next draft.
        if len(self.placing) == 1 and not self.members:
            self.leftovers = Leftovers(self.source, hosts, shown)
        return hosts

    def _instance_source(
        self, claims: Iterable[claim_journal.Entry]
    ) -> host_state.InstanceSource:
        """Each host's instances, with claims added and members put right."""
        members = set(self.members.uuids if self.members else ())
        expected = collections.defaultdict(set)
        for entry in claims:
            if entry.instance_uuid not in members:
                expected[entry.facts.host].add(entry.instance_uuid)
        if self.members:
            for host, uuids in self.members.by_host.items():
                expected[host] |= uuids
        wanted = self._servers_to_list()
        # Not through `self`: a cycle would keep every copy from being freed.
        list_instances = self.source.instances

        def source(host: str, _: object) -> dict[str, Any]:
            listed = {}
            if wanted is None or wanted:
                listed = list_instances(host, wanted)
            found = {u: i for u, i in listed.items() if u not in members}
            for uuid in expected.get(host, ()):
                found[uuid] = listed.get(uuid) or instances.expected(uuid)
            return found

        return source

    def _servers_to_list(self) -> frozenset[str] | None:
        """Those to look for among the hosts' instances; None for all."""
        wanted = purity.servers_of_interest(self.spec)
        if not self.is_pure or wanted is None:
            return None
        return wanted - self.members.uuids if self.members else wanted


def _mapped_among(names: list[str]) -> list[str]:
    rows = engine.read(
        lambda conn: conn.execute(_MAPPED_AMONG, {'names': names}).all()
    )
    # MySQL ignores case, and so does Nova's look-up of a mapping.
    found = {row.host.lower() for row in rows}
    return [name for name in names if name.lower() in found]
