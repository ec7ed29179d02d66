"""Finds another host for each of a host's servers, the largest first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
import dataclasses

from nova import exception
from nova import objects
from nova.context import RequestContext
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud.cells import AllCells
from nova_saferaces.cloud.cells import Node
from nova_saferaces.cloud.servers import INSTANCES
from nova_saferaces.db import claim_journal
from nova_saferaces.error_messages import unquoted
from nova_saferaces.scheduler import choose
from nova_saferaces.scheduler.dry_run import DryRun
from nova_saferaces.scheduler.host_manager import HostManager
from nova_saferaces.scheduler.hosts import copies
from nova_saferaces.tools import simulation
from nova_saferaces.tools.capacity.answer import Answer
from nova_saferaces.tools.capacity.answer import Row

# By a live migration, or a cold one.
_MOVABLE = ('active', 'paused', 'stopped')


def plan(
    context: RequestContext,
    cells: AllCells,
    hosts: HostManager,
    nodes: Sequence[Node],
    progress: Callable[[str], None],
) -> Answer:
    source, c = nodes[0].host, INSTANCES.c
    query = (
        sa.select(c.uuid, c.display_name, c.vm_state)
        .where(
            c.deleted == 0, c.vm_state != 'soft-delete', c.hidden.is_not(True)
        )
        .where(c.host == source, c.node.in_([node.name for node in nodes]))
        .order_by(c.memory_mb.desc(), c.vcpus.desc(), c.id)
    )
    moved: list[claim_journal.Entry] = []
    rows: list[Row] = []
    gaps: list[str] = []
    for cell in cells.mappings.values():
        for uuid, name, state in cells.rows(query, [cell.uuid]):
            name = unquoted(name)
            if state not in _MOVABLE:
                detail = f'{name}: Nova moves no server that is {state}'
                rows.append(Row('stuck', uuid, detail=detail))
                continue
            progress(f'{len(moved)} have a new host so far.')
            spec = simulation.stored_request(context, uuid)
            gaps += simulation.left_out(
                spec, allocations.read(context, uuid).amounts
            )
            # As the conductor asks for a live migration.
            spec.reset_forced_destinations()
            spec.ignore_hosts = [source]
            spec.requested_destination = objects.Destination(cell=cell)
            run = DryRun(hosts, requests.Request(context, spec, [uuid]))
            try:
                moved.append(_move(run, source, moved))
                row = Row(
                    'move', uuid, detail=f'{name} to {moved[-1].facts.host}'
                )
            except choose.NoHostFits as why:
                row = Row('stuck', uuid, detail=f'{name}: {why.cause}')
            except (errors.RequestRefused, exception.NoValidHost) as why:
                row = Row('stuck', uuid, detail=f'{name}: {why}')
            rows.append(row)
    stuck = len(rows) - len(moved)
    verdict = f'{stuck} cannot move' if stuck else 'it can be drained'
    used = len({entry.facts.host for entry in moved})
    return Answer(
        not stuck,
        [Row('total', source, len(rows), used, verdict), *rows],
        gaps,
    )


def _move(
    run: DryRun, source: str, moved: Sequence[claim_journal.Entry]
) -> claim_journal.Entry:
    (uuid,) = run.scheduling.request.instance_uuids
    _, (choice,) = run.choose(lambda seen: _after(seen.draft(), moved))
    host, candidate = choice.options[0]
    facts = claim_journal.Facts(
        key='',
        shape='',
        is_move=True,
        tracked=True,
        source=source,
        host=host.host,
        node_uuid=host.uuid,
        claim=allocations.amounts_of(candidate),
        demand=choice.demand,
    )
    return claim_journal.Entry('', uuid, claim_journal.CLAIMED, facts)


def _after(
    draft: copies.Draft, moved: Sequence[claim_journal.Entry]
) -> copies.Draft:
    """With the earlier moves counted as claims in flight."""
    claims = {host: list(entries) for host, entries in draft.claims.items()}
    for entry in moved:
        claims.setdefault(str(entry.facts.host), []).append(entry)
        draft.room.take(entry.facts.claim)

    def instances(host: str) -> dict[str, objects.Instance]:
        arrived = (e.instance_uuid for e in moved if e.facts.host == host)
        return {
            **draft.instances(host),
            **{u: copies.stand_in(u) for u in arrived},
        }

    return dataclasses.replace(draft, claims=claims, instances=instances)
