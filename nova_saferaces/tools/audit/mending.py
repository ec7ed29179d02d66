"""The audit and repair of a few idle servers' allocations, for recovery."""

from __future__ import annotations

from collections.abc import Collection, Sequence
import functools

from nova.context import RequestContext
from oslo_log import log as logging
from oslo_utils import timeutils
import sqlalchemy as sa

from nova_saferaces import metrics
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import providers
from nova_saferaces.cloud.cells import NODES
from nova_saferaces.cloud.records import Record
from nova_saferaces.db import decisions
from nova_saferaces.recovery import operations
from nova_saferaces.tools.audit import full_audit
from nova_saferaces.tools.audit import repair
from nova_saferaces.tools.audit import repair_journal
from nova_saferaces.tools.audit.cloud import Cloud
from nova_saferaces.tools.audit.cloud import Pace
from nova_saferaces.tools.audit.verdicts import Case

LOG = logging.getLogger(__name__)

_MOST_AT_ONCE = 200


def mend(
    context: RequestContext,
    uuids: Collection[str],
    grace: float,
) -> list[str]:
    """Returns the servers that need no further look until they change."""
    if not uuids:
        return []
    cloud = Cloud(context, grace, Pace(lambda _: None))
    idle = [
        record
        for record in cloud.records.read(uuids, with_archives=False).values()
        if not (record.is_busy or cloud.is_recent(record.changed_at))
    ][:_MOST_AT_ONCE]
    logs = operations.logs_of(cloud.cells, [r for r in idle if r.live])
    taken = [
        record.uuid
        for record in idle
        if record.live
        and operations.is_unsettled(record.live, logs.get(record.uuid, ()))
    ]
    idle = [record for record in idle if record.cell not in cloud.cells.down]
    cases = [_case(cloud, r) for r in idle if r.uuid not in taken]
    cloud.topology = _topology_around(cloud, cases)
    # The action logs show that these guests have not left their hosts.
    stayed = {case.record.uuid for case in cases if case.record.live}
    mender = repair.Repair(cloud, repair_journal.Discard(), give_up=stayed)
    judged = list(taken)
    for case in full_audit.read_again(cloud, cases):
        found = full_audit.judge(cloud, case, case.record.uuid in stayed)
        if not found or not found.repairable:
            judged.append(case.record.uuid)
            continue
        (result,) = mender.run([found])
        if result.is_well or result.outcome == repair.REFUSED:
            judged.append(result.subject)
        if result.outcome != repair.CHANGED:
            LOG.warning('Recovery: Repair of %s %s: %s: %s', *result)
        if result.outcome == repair.DONE:
            metrics.count(metrics.RECOVERY)
            text = f'{found.problem}. {result.detail}.'
            decisions.tell(decisions.RECOVERY, '', [result.subject], text)
    return judged


def _case(cloud: Cloud, record: Record) -> Case:
    since = timeutils.utcnow() - operations.LATELY
    moves = record.server.migrations if record.server else ()
    lately = [m.uuid for m in moves if m.changed_at and m.changed_at > since]
    read = functools.partial(allocations.read, cloud.context)
    return Case(record, {c: read(c) for c in (record.uuid, *lately) if c})


def _topology_around(
    cloud: Cloud, cases: Sequence[Case]
) -> providers.Topology:
    """Only what these servers hold or run on: the whole takes seconds."""
    servers = [case.record.live for case in cases if case.record.live]
    names = sorted({each.nodename for each in servers if each.nodename})
    wanted = {
        provider
        for case in cases
        for held in case.consumers.values()
        for provider in held.amounts
    }
    nodes = cloud.cells.nodes(True, NODES.c.hypervisor_hostname.in_(names))
    listed: dict[str, providers.Provider] = {}
    for uuid in {*wanted, *nodes}:
        if uuid not in listed:
            listed.update(providers.find(cloud.context, f'?in_tree={uuid}'))
    roots = sorted({*nodes, *(each.root for each in listed.values())})
    is_root: sa.ColumnElement[bool] = NODES.c.uuid.in_(roots)
    return providers.Topology(cloud.cells.nodes(True, is_root), listed)
