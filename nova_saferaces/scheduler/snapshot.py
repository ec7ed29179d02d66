"""All that one attempt has read, from which it can choose many times."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable
import dataclasses
from typing import Any

from nova import objects
from nova.db.api import models
from oslo_config import cfg
import sqlalchemy as sa

from nova_saferaces import conf
from nova_saferaces.claims import demand
from nova_saferaces.claims import groups
from nova_saferaces.claims import inflight
from nova_saferaces.claims.request import field
from nova_saferaces.db import engine
from nova_saferaces.db import journal
from nova_saferaces.scheduler import candidates as candidates_module
from nova_saferaces.scheduler import host_state

CONF = cfg.CONF

_HOST_MAPPINGS = models.HostMapping.__table__
# A build that no host has taken by now is stuck, and should not go on
# steering others.
_WEIGHS_FOR = 600
_HINTS_ABOUT_INSTANCES = {'different_host', 'query', 'same_host'}


@dataclasses.dataclass
class Draft:
    """The working copies that one round of choosing may change."""

    spec: Any
    hosts: list[Any]
    room: candidates_module.Room


@dataclasses.dataclass
class Snapshot:
    #: After Nova's request filters.
    spec: Any
    candidates: candidates_module.Candidates
    is_reused: bool
    #: By node UUID. Filters only ever see copies.
    hosts: dict[str, Any]
    is_pure: bool
    in_flight: inflight.InFlight | None
    members: groups.Members | None
    #: Servers being placed, whose own earlier entries do not count.
    placing: Collection[str]
    #: Providers that this request must not use.
    shunned: Collection[str]

    def draft(self, with_others: bool = True) -> Draft:
        spec = self.spec.obj_clone()
        room = candidates_module.Room(self.candidates)
        claims = self.claims_of_others() if with_others else []
        if with_others:
            for entry in self._unaccounted():
                room.take(entry.facts.claim)
        hosts = self._copies(room)
        for entry in claims:
            if entry.facts.node_uuid in hosts:
                demand.apply(entry.facts.demand, hosts[entry.facts.node_uuid])
        if claims or self.members:
            source = self._instance_source(claims)
            for state in hosts.values():
                host_state.set_instances(state, source)
        if self.members:
            spec.instance_group.members = sorted(self.members.uuids)
            spec.instance_group.hosts = self.members.hosts
            spec.instance_group.obj_reset_changes(['members', 'hosts'])
        return Draft(spec, list(hosts.values()), room)

    def claims_of_others(self) -> list[journal.Entry]:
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
        query = sa.select(_HOST_MAPPINGS.c.host)
        if all(
            len(engine.rows(query.where(_HOST_MAPPINGS.c.host.in_(names))))
            == len(names)
            for names in engine.chunks(set(chosen))
        ):
            return False
        mapped = {row.host.lower() for row in engine.rows(query)}
        before = len(self.hosts)
        self.hosts = {
            uuid: state
            for uuid, state in self.hosts.items()
            if state.host.lower() in mapped
        }
        return len(self.hosts) < before

    def _of_others(
        self, entries: Iterable[journal.Entry]
    ) -> list[journal.Entry]:
        return [
            entry
            for entry in entries
            if entry.instance_uuid not in self.placing
            and entry.state != journal.ABANDONED
            and (entry.state != journal.PENDING or entry.writer_is_alive)
        ]

    def _unaccounted(self) -> list[journal.Entry]:
        """Claims that may have reached placement after it answered."""
        if not self.in_flight or not conf.is_on('count_claims_in_flight'):
            return []
        return [
            entry
            for entry in self._of_others(self.in_flight.recent)
            if entry.id not in self.candidates.accounted
            and entry.facts.node_uuid in self.hosts
        ]

    def _copies(self, room: candidates_module.Room) -> dict[str, Any]:
        copies: dict[int, Any] = {}
        hosts = {}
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
            hosts[uuid] = host_state.private_copy(state, offered)
            if not self.is_pure:
                host_state.isolate(hosts[uuid], copies)
        return hosts

    def _instance_source(
        self, claims: Iterable[journal.Entry]
    ) -> Callable[[str], dict[str, Any]]:
        """Each host's instances, with claims added and members put right."""
        members = self.members.uuids if self.members else set()
        expected = collections.defaultdict(set)
        for entry in claims:
            if entry.instance_uuid not in members:
                expected[entry.facts.host].add(entry.instance_uuid)
        if self.members:
            for host, uuids in self.members.by_host.items():
                expected[host] |= uuids
        states = {}
        if self._needs_all_instances():
            states = {state.host: state for state in self.hosts.values()}

        def source(host: str) -> dict[str, Any]:
            listed = {}
            if host in states:
                listed = host_state.private_copy(states[host]).instances
            found = {u: i for u, i in listed.items() if u not in members}
            for uuid in expected.get(host, ()):
                found[uuid] = listed.get(uuid) or objects.Instance(uuid=uuid)
            return found

        return source

    def _needs_all_instances(self) -> bool:
        hints = field(self.spec, 'scheduler_hints') or {}
        options = CONF.filter_scheduler
        return bool(
            not self.is_pure
            or _HINTS_ABOUT_INSTANCES & hints.keys()
            or getattr(options, 'image_props_weight_multiplier', 0)
        )
