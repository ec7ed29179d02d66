"""The sweep's steps that free the claims of requests that are over."""

from __future__ import annotations

import collections
from collections.abc import MutableMapping, Sequence
import contextlib
import datetime
import itertools

import cachetools
from nova.context import RequestContext
from oslo_utils import timeutils
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces.claims import release
from nova_saferaces.claims import request as requests
from nova_saferaces.claims import rules
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import servers
from nova_saferaces.db import claim_journal
from nova_saferaces.db import leases

_BUSY = (errors.LeaseTimeout, errors.ConcurrentChange, errors.WriteRefused)
_A_DAY = 86400

# The deleted servers that this process need not sweep again.
_freed: MutableMapping[str, bool] = cachetools.TTLCache(100000, _A_DAY)


def free(context: RequestContext) -> None:
    """Free what was claimed after its request was given up or cut short."""
    due = [e for e in claim_journal.due_for_sweep() if not e.writer_is_alive]
    _free_builds(context, [entry for entry in due if not entry.facts.is_move])
    for entry in due:
        if entry.facts.is_move and entry.facts.tracked:
            name = requests.lease_name(entry.instance_uuid)
            with contextlib.suppress(*_BUSY), leases.hold(name, wait=0):
                _free_move(context, entry)
    claim_journal.mark_swept(due)
    _free_deleted(context)


def _free_builds(
    context: RequestContext, entries: Sequence[claim_journal.Entry]
) -> None:
    found = servers.look_up(context, {e.instance_uuid for e in entries})
    for uuid in {
        entry.instance_uuid
        for entry in entries
        if rules.is_dead_build(found[entry.instance_uuid], entry)
    }:
        release.free_failed_build(context, uuid)


def _free_move(context: RequestContext, entry: claim_journal.Entry) -> None:
    uuid, facts = entry.instance_uuid, entry.facts
    # A copy of the request may have confirmed the entry since it was read.
    now = claim_journal.of_servers([uuid])
    if (entry.id, entry.state) not in [(e.id, e.state) for e in now]:
        return
    if facts.hand_back:
        release.hand_back_source(context, uuid, facts)
    else:
        release.free_destination(context, uuid, facts, must_be_idle=True)


def _free_deleted(context: RequestContext) -> None:
    """Free the servers that were deleted while a host was moving them."""
    table = servers.MIGRATIONS
    since = timeutils.utcnow() - datetime.timedelta(seconds=_A_DAY)
    query = sa.select(table.c.instance_uuid, table.c.uuid).where(
        table.c.deleted != 0, table.c.deleted_at > since, release.MAY_HOLD
    )
    answers = cells.ask_cells(
        context, lambda _, conn: conn.execute(query).all()
    )
    migrations = collections.defaultdict(list)
    for instance_uuid, migration_uuid in itertools.chain(*answers.values()):
        if instance_uuid not in _freed:
            migrations[instance_uuid].append(migration_uuid)
    # After a cross-cell resize, the server may live on in another cell.
    for uuid, server in servers.look_up(context, migrations).items():
        if server.reachable and (server.deleted or not server.tracked):
            release.free_consumers(context, uuid, migrations[uuid])
            _freed[uuid] = True
