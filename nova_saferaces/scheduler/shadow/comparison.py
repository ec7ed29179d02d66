"""Works out what the plugin would have made of a request that Nova decided.

It looks only after Nova has answered, so that no request waits for it. Where
the cloud has changed in between, a difference proves nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
import contextlib
import dataclasses
import json
from typing import Dict, NamedTuple, Tuple

from nova import exception
from nova import objects
from nova.scheduler.host_manager import HostState
from oslo_config import cfg

from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.claims import groups
from nova_saferaces.claims import request as requests
from nova_saferaces.claims import rules
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.scheduler import choose
from nova_saferaces.scheduler import rankings
from nova_saferaces.scheduler.dry_run import DryRun
from nova_saferaces.scheduler.host_manager import HostManager
from nova_saferaces.scheduler.outcome import Outcome
from nova_saferaces.scheduler.snapshot import Snapshot

SAME, PREVENTED, DIFFERENT, UNCLEAR = metrics.VERDICTS

# Of a large request, only so many servers' claims are read.
_MOST_READ = 10

#: By node UUID: its usage, and its aggregates.
Seen = Dict[str, Tuple[tuple, list]]


@dataclasses.dataclass
class Sample:
    #: As it arrived.
    request: requests.Request
    outcome: Outcome
    #: The hosts, as Nova filtered them for the first server.
    seen: Seen = dataclasses.field(default_factory=dict)
    #: Whether any host passed the filters for the last that Nova tried.
    had_host: bool = False


class Verdict(NamedTuple):
    name: str
    #: One of a few, since `status` counts by it.
    reason: str
    detail: str = ''


_CHANGED = Verdict(UNCLEAR, 'the hosts changed before the comparison')
_STALE = Verdict(PREVENTED, "Nova's scheduler had stale aggregates")


def summarize(hosts: Iterable[HostState]) -> Seen:
    return {
        h.uuid: (
            (h.vcpus_used, h.free_ram_mb, h.free_disk_mb, h.num_io_ops),
            h.aggregates,
        )
        for h in hosts
    }


def judge(hosts: HostManager, sample: Sample) -> Verdict:
    run = DryRun(hosts, sample.request)
    run.scheduling.unjournalled_members = _members_in_no_cell(sample.request)
    if not sample.outcome.selections:
        return _of_refusal(run, sample)
    request = sample.request
    chosen = {
        uuid: selections[0]
        for uuid, selections in zip(
            request.instance_uuids, sample.outcome.selections
        )
    }
    try:
        snapshot = run.observe()
    except errors.RequestRefused as refusal:
        reason = f'the plugin would refuse, for {refusal.label}'
        return Verdict(DIFFERENT, reason, str(refusal))
    return (
        _doubled(request, chosen)
        or _against_policy(request, snapshot.members, chosen)
        or _of_choice(hosts, sample, snapshot)
    )


def _members_in_no_cell(request: requests.Request) -> set[str]:
    """Nova's claims for these are in placement alone."""
    group, members = groups.group_of(request.spec), []
    if group and groups.is_hard(group):
        with contextlib.suppress(exception.InstanceGroupNotFound):
            read = objects.InstanceGroup.get_by_uuid
            members = read(request.context, group.uuid).members
    found = servers.look_up_mappings(members).values()
    return {each.uuid for each in found if not each.cell_uuid}


def _doubled(
    request: requests.Request, chosen: Mapping[str, objects.Selection]
) -> Verdict | None:
    # A move rightly holds two hosts.
    for uuid in [] if request.is_move else list(chosen)[:_MOST_READ]:
        claim = allocations.amounts_of(
            json.loads(chosen[uuid].allocation_request)
        )
        held = allocations.read(request.context, uuid).amounts
        if held != claim and rules.includes(held, claim):
            reason = 'a repeated request doubled its claim'
            return Verdict(PREVENTED, reason, f'Server {uuid} holds both.')
    return None


def _against_policy(
    request: requests.Request,
    members: groups.Members | None,
    chosen: Mapping[str, objects.Selection],
) -> Verdict | None:
    if request.is_forced or not (members and groups.is_hard(members.group)):
        return None
    host = members.breach([each.service_host for each in chosen.values()])
    reason = "the choice broke a server group's policy"
    return Verdict(PREVENTED, reason, f'It is on {host}.') if host else None


def _of_choice(
    hosts: HostManager, sample: Sample, snapshot: Snapshot
) -> Verdict:
    """By the first server, since the others' hosts depend on its."""
    node = sample.outcome.selections[0][0].compute_node_uuid
    draft = snapshot.draft()
    if node not in draft.offered:
        return Verdict(UNCLEAR, "Nova's host had no room left to compare")
    draft.spec.instance_uuid = sample.request.instance_uuids[0]
    copies = list(map(draft.copy_of, draft.offered))
    now = summarize(copies)
    passed = list(hosts.get_filtered_hosts(copies, draft.spec) or ())
    weighed = hosts.get_weighed_hosts(passed, draft.spec) if passed else []
    weights = {each.obj.uuid: each.weight for each in weighed}
    best = weighed[: cfg.CONF.filter_scheduler.host_subset_size]
    if node in weights and weights[node] >= best[-1].weight:
        return Verdict(SAME, 'the same host, or one as good')
    if verdict := _of_other_hosts(sample.seen, now):
        return verdict
    if node not in weights:
        with rankings.recording():
            hosts.get_filtered_hosts([draft.copy_of(node)], draft.spec)
            name = rankings.current().emptying_filter
        return Verdict(DIFFERENT, f"{name} rejects Nova's host")
    reason = 'another host weighs more'
    if best[0].obj.uuid not in sample.seen:
        reason += ', which placement did not offer Nova'
    return Verdict(DIFFERENT, reason, f'That is {best[0].obj.host}.')


def _of_refusal(run: DryRun, sample: Sample) -> Verdict:
    try:
        snapshot, choices = run.choose()
    except (choose.NoHostFits, errors.RequestRefused, exception.NoValidHost):
        return Verdict(SAME, 'no host for either')
    host = choices[0].options[0].host
    detail = f'{host.host} fits.'
    if run.scheduling.limit:
        reason = 'max_placement_results cut the search short'
        return Verdict(PREVENTED, reason, detail)
    if sample.had_host:
        return Verdict(
            PREVENTED, 'Nova lost every claim that it tried', detail
        )
    if host.uuid not in sample.seen:
        return _CHANGED
    draft = snapshot.draft()
    now = summarize(map(draft.copy_of, draft.offered))
    different = Verdict(DIFFERENT, 'a host fits, and Nova refused', detail)
    return _of_other_hosts(sample.seen, now) or different


def _of_other_hosts(seen: Seen, now: Seen) -> Verdict | None:
    """What to make of a difference, if the two did not judge the same."""

    def facts(aggregates: list[objects.Aggregate]) -> dict[int, object]:
        return {each.id: each.metadata for each in aggregates}

    both = seen.keys() & now.keys()
    if any(facts(seen[u][1]) != facts(now[u][1]) for u in both):
        return _STALE
    return _CHANGED if any(seen[u][0] != now[u][0] for u in both) else None
