"""One request while it is scheduled: what its attempts have learnt so far."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
import dataclasses
import random
import time
from typing import Dict

from nova import objects
from oslo_config import cfg
from oslo_log import log as logging

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces.claims import release
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud import servers
from nova_saferaces.db import claim_journal
from nova_saferaces.db import leases
from nova_saferaces.scheduler.rankings import Ranking

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_WIDENING_FACTOR = 8
_MOST_PLACEMENT_OUTAGES = 3
# A provider that placement offers and then refuses in this many attempts is
# taken to be broken.
_MOST_REFUSALS = 3
_MOST_TIMES_BLOCKED = 7


@dataclasses.dataclass
class RequestedServer:
    """One server of the request, and what it has claimed already."""

    record: servers.Server
    held: allocations.Allocations
    #: Providers that are the server's whatever becomes of this request.
    kept: Sequence[str] = ()
    #: This request's journal entry whose claim the server holds, if any.
    entry: claim_journal.Entry | None = None
    #: This request's entries whose writes have not been seen in placement.
    unseen: Sequence[claim_journal.Entry] = ()

    @property
    def needs_host(self) -> bool:
        """A build that a stock scheduler has claimed for needs none."""
        return not self.entry and bool(self.kept or not self.held.amounts)


#: By UUID, in the request's order.
Servers = Dict[str, RequestedServer]


@dataclasses.dataclass
class Scheduling:
    request: requests.Request
    alternate_count: int
    #: The server group to check, if any.
    group: objects.InstanceGroup | None
    #: The limit to which a search may be widened; 0 if it may not be.
    widest_limit: int
    #: For `explain`, which must write nothing.
    is_dry_run: bool = False

    began: float = dataclasses.field(default_factory=time.monotonic)
    restarts: int = 0
    #: The request's lease, then its group's.
    held_leases: list[leases.Lease] = dataclasses.field(default_factory=list)
    #: The spec for Nova's `end` notification. None until `start` is sent.
    notified_spec: objects.RequestSpec | None = None
    #: Whether to ask placement about servers that the journal does not know.
    reads_all_allocations: bool = False
    #: Replaces max_placement_results once the search is widened.
    limit: int | None = None
    #: Group members that were found holding a claim with no journal entry.
    unjournalled_members: set[str] = dataclasses.field(default_factory=set)
    #: Entries whose claims are in placement, of which no caller has been told.
    unconfirmed: list[claim_journal.Entry] = dataclasses.field(
        default_factory=list
    )
    #: Attempts that found no host only because of other requests' claims.
    times_blocked: int = 0
    #: These three are only for the record of the decision.
    setbacks: list[str] = dataclasses.field(default_factory=list)
    is_predicted: bool = False
    #: By server, from the last round that chose for it.
    rankings: dict[str, Ranking] = dataclasses.field(default_factory=dict)
    _placement_outages: int = 0
    #: Each provider that placement refused, with the attempt's number.
    _refusals: set[tuple[str, int]] = dataclasses.field(default_factory=set)

    @property
    def broken_providers(self) -> set[str]:
        counts = collections.Counter(uuid for uuid, _ in self._refusals)
        return {uuid for uuid, n in counts.items() if n >= _MOST_REFUSALS}

    @property
    def counts_other_claims(self) -> bool:
        """False once other requests' claims have blocked it too often.

        Placement and the compute host then have the last word, as in Nova.
        """
        return self.times_blocked < _MOST_TIMES_BLOCKED

    def check_leases(self) -> None:
        for lease in self.held_leases:
            lease.check()

    def start_over(self, why: Exception) -> None:
        """Pause before the next attempt, or raise if there is to be none."""
        if isinstance(why, errors.PlacementUnavailable):
            self._placement_outages += 1
            if self._placement_outages >= _MOST_PLACEMENT_OUTAGES:
                raise why
        LOG.info('Starting over: %r', why)
        self.restarts += 1
        self.setbacks.append(f'Started over: {error_messages.one_line(why)}')
        if self.restarts > CONF.saferaces.claim_attempts:
            raise errors.RequestRefused(
                'conflicts',
                f'gave up after {self.restarts} attempts; the last: {why!r}',
                'Too many conflicts with other requests.',
            )
        if self.restarts > 1:
            time.sleep(random.uniform(0, min(0.05 * self.restarts, 1)))

    def note_refusal(self, detail: str, providers: Iterable[str]) -> None:
        """Count it against those providers that placement's reply names."""
        self._refusals.update(
            (uuid, self.restarts) for uuid in providers if uuid in detail
        )

    def widen(self, cut_at: int | None) -> bool:
        """Raise the limit that cut the last search short, if that can be."""
        if not cut_at or cut_at >= self.widest_limit:
            return False
        self.limit = min(cut_at * _WIDENING_FACTOR, self.widest_limit)
        return True

    def undo_claims(self) -> None:
        """Take back the unconfirmed claims."""
        context = self.request.context
        entries, self.unconfirmed = self.unconfirmed, []
        for entry in entries:
            # Without the lease, a duplicate may have confirmed this claim.
            self.held_leases[0].check()
            if entry.facts.is_move:
                release.take_back(context, entry.instance_uuid, entry.facts)
            else:
                allocations.delete(context, entry.instance_uuid)
        claim_journal.remove(entries)
