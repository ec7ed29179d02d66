"""One whole audit, which looks twice at odd servers. It writes nothing."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
import functools

from nova_saferaces.claims import rules
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud.allocations import Allocations
from nova_saferaces.cloud.allocations import Amounts
from nova_saferaces.db import engine
from nova_saferaces.tools.audit import aggregates
from nova_saferaces.tools.audit import groups
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.findings import KINDS
from nova_saferaces.tools.audit.findings import Finding
from nova_saferaces.tools.audit.findings import Report
from nova_saferaces.tools.audit.stuck import Stuck
from nova_saferaces.tools.audit.usage import Usage
from nova_saferaces.tools.audit.verdicts import Case
from nova_saferaces.tools.audit.verdicts import Judge


def run(cloud: Cloud) -> Report:
    stuck = Stuck(cloud)
    usage = Usage(cloud)
    held, overused = usage.scan()
    cloud.overdue = stuck.overdue()
    report = _of_servers(cloud, held)
    found = report.findings
    found[:] = map(stuck.with_next_step, found)
    found += usage.without_consumer(overused)
    found += aggregates.differences(cloud)
    found += aggregates.hosts_in_two_zones()
    found += groups.broken(cloud)
    found.sort(key=lambda f: (KINDS.index(f.kind), f.subject, f.evidence))
    return report


def _of_servers(cloud: Cloud, held: Mapping[str, Amounts]) -> Report:
    """`held` was read first, so Nova has a record of each server in it."""
    live: set[str] = set()
    for page in cloud.records.live_servers():
        live.update(page)
        cloud.pace.step(f'Listing servers: {len(live)}')
    others = _by_owner(cloud, {c: held[c] for c in held if c not in live})
    findings, left_alone, hidden = [], 0, 0
    chunks = list(engine.chunks(sorted({*live, *others})))
    for chunk in cloud.pace.walk('Checking servers', chunks):
        suspects = []
        for uuid, record in cloud.records.read(chunk).items():
            its = (uuid, *others.get(uuid, ()))
            case = Case(record, {c: Allocations(held.get(c, {})) for c in its})
            if not _can_be_judged(cloud, case):
                continue
            # With no flavor to go by, whatever needs one is a suspect.
            found = Judge(case, cloud.topology, lambda _: None).verdict()
            if found and is_old(cloud, case):
                suspects.append(case)
            elif found:
                hidden += 1
            elif record.is_busy:
                left_alone += 1
        steady = [c for c in read_again(cloud, suspects) if is_old(cloud, c)]
        hidden += len(suspects) - len(steady)
        for case in steady:
            if (found := judge(cloud, case)) and _can_be_judged(cloud, case):
                findings.append(found)
            cloud.pace.step()
    return Report(findings, len(live), left_alone + hidden, hidden)


def _by_owner(cloud: Cloud, held: dict[str, Amounts]) -> dict[str, list[str]]:
    """A migration is its server's. Any other consumer is its own owner."""
    owned = collections.defaultdict(list)
    chunks = list(engine.chunks(held))
    for chunk in cloud.pace.walk('Looking up consumers', chunks):
        moved = cloud.records.servers_of_migrations(chunk)
        for consumer in chunk:
            owned[moved.get(consumer, consumer)].append(consumer)
    # A scan of the archives is too heavy for a scheduler's background.
    cloud.records.searched.update(
        owner
        for owner in owned
        if cloud.pace.rest
        or not any(
            rules.is_on_a_host(cloud.topology, *each)
            for each in held.get(owner, {}).items()
        )
    )
    return owned


def judge(cloud: Cloud, case: Case, is_named: bool = False) -> Finding | None:
    return Judge(case, cloud.topology, cloud.size_of, is_named).verdict()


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
    if case.record.uuid in cloud.overdue and case.record.is_busy:
        return True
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
