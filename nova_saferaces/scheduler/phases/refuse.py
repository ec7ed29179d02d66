"""When no host fits: refuses only if another look could not find one."""

from __future__ import annotations

from nova_saferaces import errors
from nova_saferaces.cloud import allocations
from nova_saferaces.scheduler import choose
from nova_saferaces.scheduler import interfaces
from nova_saferaces.scheduler.scheduling import Scheduling
from nova_saferaces.scheduler.snapshot import Snapshot


def verdict(
    scheduling: Scheduling,
    snapshot: Snapshot,
    ranker: interfaces.Ranker,
    cause: choose.NoHostFits,
) -> errors.StartOver | errors.RequestRefused:
    request = scheduling.request
    if snapshot.search.may_overlook:
        return errors.StartOver('no host among predicted candidates')
    if not scheduling.reads_all_allocations and not request.is_move:
        # An earlier copy of the request may be what took the last free slot.
        first = next(iter(snapshot.placing))
        if allocations.read(request.context, first).amounts:
            scheduling.reads_all_allocations = True
            return errors.StartOver('a server holds allocations')
    if scheduling.widen(snapshot.candidates.cut_at):
        return errors.StartOver(f'widening to {scheduling.limit} results')
    if scheduling.unconfirmed:
        # Two large requests may each hold what the other lacks.
        scheduling.undo_claims()
        return errors.StartOver('no host for the remaining servers')
    if scheduling.counts_other_claims and (why := _blocked(snapshot, ranker)):
        scheduling.times_blocked += 1
        return errors.StartOver(why)
    if not snapshot.candidates.summaries:
        return errors.RequestRefused(
            'no_candidates', 'placement offered no candidates', ''
        )
    return errors.RequestRefused(
        'no_host_passes',
        f'{cause}; {snapshot.candidates.extent}',
        errors.NOT_ENOUGH_HOSTS,
    )


def _blocked(snapshot: Snapshot, ranker: interfaces.Ranker) -> str | None:
    """How other requests' claims may be wrongly keeping this one out."""
    if snapshot.members and snapshot.members.has_unconfirmed_claims:
        return "a group member's claim may yet be withdrawn"
    if snapshot.counts_io_ops and snapshot.claims_unknown_to_hosts():
        why = 'the I/O of other builds will pass'
    elif not snapshot.is_exact():
        why = 'other claims are still landing'
    else:
        return None
    draft = snapshot.draft(with_other_claims=False)
    try:
        with ranker.working_copies(draft) as hosts:
            choose.choose(ranker, draft, hosts, list(snapshot.placing))
    except choose.NoHostFits:
        return None
    return why
