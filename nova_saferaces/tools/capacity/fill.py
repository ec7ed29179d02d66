"""Counts the servers that fit, by filling one host after another.

Hosts are taken best first, since an affinity group gets only the first. Each
server is taken to be built before the next is asked for.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
import uuid

from nova import objects
from nova.context import RequestContext
from nova.scheduler.host_manager import HostState
from oslo_config import cfg

from nova_saferaces import errors
from nova_saferaces.claims import groups
from nova_saferaces.claims import request as requests
from nova_saferaces.scheduler import choose
from nova_saferaces.scheduler import rankings
from nova_saferaces.scheduler.dry_run import DryRun
from nova_saferaces.scheduler.host_manager import HostManager
from nova_saferaces.scheduler.hosts.copies import Draft
from nova_saferaces.scheduler.snapshot import Snapshot
from nova_saferaces.tools.capacity.answer import Answer
from nova_saferaces.tools.capacity.answer import Row
from nova_saferaces.tools.explain import conditions

#: Counting stops here.
MOST = 100_000


def count(
    context: RequestContext,
    hosts: HostManager,
    spec: objects.RequestSpec,
    node_count: int,
    progress: Callable[[str], None],
) -> Answer:
    run = DryRun(hosts, requests.Request(context, spec, [spec.instance_uuid]))
    run.scheduling.limit = cfg.CONF.saferaces.max_search_results
    try:
        snapshot = run.observe()
    except errors.RequestRefused as refusal:
        return Answer(
            False, [Row('total', spec.flavor.name, 0, 0, str(refusal))], []
        )
    snapshot.drop_unmapped([each.host for each in snapshot.usable.values()])
    draft = snapshot.draft()
    # All of them, and not the sample that is enough for one server.
    draft.offered = {
        u: snapshot.candidates.by_provider[u] for u in draft.offered
    }
    with rankings.recording():
        ranked = run.ranker.rank(
            draft.spec, list(map(draft.copy_of, draft.offered)), 0
        )
        left = rankings.current().left
    nodes_of = collections.defaultdict(list)
    for node in ranked if groups.is_hard(groups.group_of(spec)) else ():
        nodes_of[node.host].append(node)
    by_limit, total = collections.defaultdict(list), 0
    for node in ranked:
        fit, limit = _fill(run, draft, node, nodes_of[node.host], MOST - total)
        by_limit[limit].append(fit)
        total += fit
        progress(f'{total} fit so far.')
    used = sum(bool(fit) for some in by_limit.values() for fit in some)
    rows = [
        Row('total', spec.flavor.name, total, used, 'quota is not counted')
    ]
    for limit, some in sorted(
        by_limit.items(), key=lambda pair: -len(pair[1])
    ):
        rows.append(
            Row(
                'limit',
                limit,
                sum(some),
                len(some),
                'runs out first on these hosts',
            )
        )
    rows += _excluded(context, snapshot, node_count, left)
    return Answer(bool(total), rows, list(_gaps(snapshot, total)))


def _fill(
    run: DryRun,
    draft: Draft,
    node: HostState,
    siblings: Sequence[HostState],
    most: int,
) -> tuple[int, str]:
    """How many fit, and what the next one lacks."""
    io_ops, group = node.num_io_ops, draft.spec.instance_group
    wanted = draft.spec.numa_topology
    for fit in range(most):
        server = str(uuid.uuid4())
        draft.spec.numa_topology = wanted and wanted.obj_clone()
        try:
            choose.choose(run.ranker, draft, [node], [server])
        except choose.NoHostFits as why:
            lacking = draft.room.lacking(node.allocation_candidates)
            return fit, ' and '.join(lacking) or str(
                why.ranking.emptying_filter
            )
        # Nova has put there what it fitted to this host, such as a page size.
        draft.spec.numa_topology = wanted
        node.num_io_ops = io_ops
        if siblings:  # A policy counts by host.
            group.members.append(server)
            for each in siblings:
                each.instances[server] = node.instances[server]
    return most, 'the count'


def _excluded(
    context: RequestContext,
    snapshot: Snapshot,
    before: int,
    left: Sequence[tuple[str, int]],
) -> Iterator[Row]:
    """The hosts that take no server at all."""
    for name, after in (('placement', snapshot.hosts_with_room), *left):
        detail = None
        if name == 'placement':
            asked = conditions.Conditions(context, snapshot.candidates)
            detail = asked.describe()
            if not snapshot.candidates.summaries and (
                scarce := asked.scarce()
            ):
                detail = (
                    f'no host has room for {" or ".join(scarce)}; {detail}'
                )
        if after < before:
            yield Row('excluded', name, 0, before - after, detail)
        before = after


def _gaps(snapshot: Snapshot, total: int) -> Iterator[str]:
    if total == MOST:
        yield f'counting stops at {MOST} servers'
    if snapshot.candidates.cut_at:
        yield 'more may fit, since max_search_results was reached'
    if 'accel:device_profile' in snapshot.spec.flavor.extra_specs:
        yield "the flavor's accelerators are left out"
