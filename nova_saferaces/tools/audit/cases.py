"""Pairs every server with what it holds, and looks twice at the odd ones."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
import functools

from nova_saferaces.claims import rules
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud.allocations import Allocations
from nova_saferaces.cloud.allocations import Amounts
from nova_saferaces.db import engine
from nova_saferaces.tools.audit import verdicts
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.findings import Finding
from nova_saferaces.tools.audit.verdicts import Case


class ServerAudit:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self.findings: list[Finding] = []
        self.count = 0
        self.left_alone = 0

    def run(self, held: Mapping[str, Amounts]) -> None:
        """`held` was read first, so Nova has a record of each server in it."""
        cloud = self._cloud
        subjects = self._subjects(held)
        chunks = list(engine.chunks(sorted(subjects)))
        for chunk in cloud.pace.walk('Checking servers', chunks):
            suspects = []
            for uuid, record in cloud.records.read(chunk).items():
                consumers = {
                    consumer: Allocations(held.get(consumer, {}))
                    for consumer in (uuid, *subjects[uuid])
                }
                case = Case(record, consumers)
                if self._is_suspect(case):
                    suspects.append(case)
            self._look_again(suspects)

    def _subjects(
        self, held: Mapping[str, Amounts]
    ) -> Mapping[str, Sequence[str]]:
        """Servers and unknown consumers, each with its consumer UUIDs."""
        cloud = self._cloud
        live: dict[str, Sequence[str]] = {}
        for page in cloud.records.live_servers():
            live.update(dict.fromkeys(page, ()))
            cloud.pace.step(f'Listing servers: {len(live)}')
        self.count = len(live)
        others = collections.defaultdict(list)
        chunks = list(engine.chunks(c for c in held if c not in live))
        for chunk in cloud.pace.walk('Looking up consumers', chunks):
            moved = cloud.records.servers_of_migrations(chunk)
            for consumer in chunk:
                others[moved.get(consumer, consumer)].append(consumer)
        # A scan of the archives is too heavy for a scheduler's background.
        cloud.records.skip_archives_for(
            consumer
            for consumer in others
            if cloud.pace.rest
            or not any(
                rules.is_on_a_host(cloud.topology, *each)
                for each in held.get(consumer, {}).items()
            )
        )
        return {**live, **others}

    def _is_suspect(self, case: Case) -> bool:
        cloud = self._cloud
        if not _can_be_judged(cloud, case):
            return False
        # With no flavor to go by, whatever needs one is a suspect.
        found = verdicts.Judge(
            case, cloud.topology, lambda record: None
        ).verdict()
        if found and not cloud.is_recent(case.record.changed_at):
            return True
        self.left_alone += bool(found or case.record.is_busy)
        return False

    def _look_again(self, suspects: Sequence[Case]) -> None:
        cloud = self._cloud
        steady = [c for c in read_again(cloud, suspects) if is_old(cloud, c)]
        self.left_alone += len(suspects) - len(steady)
        for case in steady:
            found = verdicts.Judge(
                case, cloud.topology, cloud.size_of
            ).verdict()
            if found and _can_be_judged(cloud, case):
                self.findings.append(found)
            cloud.pace.step()


def read_again(cloud: Cloud, cases: Sequence[Case]) -> list[Case]:
    """The cases whose records are unchanged, with what they hold now.

    Placement is read between two equal readings of Nova. So the two agree in
    time, and the generations void a write if anything has claimed since.
    """
    consumers = [consumer for case in cases for consumer in _consumers(case)]
    read = functools.partial(allocations.read, cloud.context, in_detail=True)
    now = dict(cloud.pace.map('Reading again', read, consumers))
    records = cloud.records.read([case.record.uuid for case in cases])
    fresh = [
        Case(case.record, {c: now[c] for c in _consumers(case)})
        for case in cases
        if records[case.record.uuid] == case.record
    ]
    return [case for case in fresh if _can_be_judged(cloud, case)]


def is_old(cloud: Cloud, case: Case) -> bool:
    times = [each.changed_at for each in case.consumers.values()]
    return not any(map(cloud.is_recent, [case.record.changed_at, *times]))


def _consumers(case: Case) -> list[str]:
    server = case.record.server
    # The newest move may have taken its allocation since the scan.
    newest = [move.uuid for move in server.migrations[-1:]] if server else []
    return list(dict.fromkeys(filter(None, [*case.consumers, *newest])))


def _can_be_judged(cloud: Cloud, case: Case) -> bool:
    """False if it touches a new provider, or what a down cell might own."""
    topology, down = cloud.topology, cloud.cells.down
    server = case.record.server
    if not case.record.is_complete or (server and server.cell_uuid in down):
        return False
    return all(
        provider in topology.providers
        and (not down or topology.is_on_a_node(provider))
        for each in case.consumers.values()
        for provider in each.amounts
    )
