"""What a request has learnt across attempts, and when it stops trying."""

from __future__ import annotations

import collections
from collections.abc import Iterable
import dataclasses
import random
import time
from typing import Any

from oslo_config import cfg
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.claims import request as requests
from nova_saferaces.db import claim_journal
from nova_saferaces.db import leases

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_WIDENING = 8
_OUTAGES = 3
# A provider that placement offers and then refuses in this many attempts is
# broken.
_STRIKES = 3
_DOUBTS = 7


@dataclasses.dataclass
class Attempt:
    request: requests.Request
    alternates: int
    began: float = dataclasses.field(default_factory=time.monotonic)
    #: The request's lease, then its group's.
    held: list[leases.Lease] = dataclasses.field(default_factory=list)
    #: The spec as last changed by choosing, for the closing notification.
    spec: Any = None
    has_notified: bool = False
    #: Observing for `explain`, which must write nothing.
    is_dry_run: bool = False
    number: int = 0
    #: Read every server's allocations, not only those the journal knows.
    thorough: bool = False
    #: Replaces max_placement_results once the search is widened.
    limit: int | None = None
    #: Group members that were found holding a claim we had not counted.
    suspects: set[str] = dataclasses.field(default_factory=set)
    #: Entries whose claims are in placement, of which no caller has been told.
    unconfirmed: list[claim_journal.Entry] = dataclasses.field(
        default_factory=list
    )
    #: The providers that placement refused, each with the attempt's number.
    _strikes: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    _outages: int = 0
    _doubts: int = 0

    @property
    def shunned(self) -> set[str]:
        counts = collections.Counter(provider for provider, _ in self._strikes)
        return {p for p, count in counts.items() if count >= _STRIKES}

    @property
    def counts_others(self) -> bool:
        """False once the claims of others have left it in doubt too often.

        Placement and the compute host then have the last word, as in Nova.
        """
        return self._doubts < _DOUBTS

    @property
    def counts_io_ops(self) -> bool:
        """The I/O of builds in flight may steer a request, not refuse it."""
        return not self._doubts

    def check_leases(self) -> None:
        for lease in self.held:
            lease.check()

    def start_over(self, why: Exception) -> None:
        LOG.info('Starting over: %r', why)
        self.number += 1
        if self.number > CONF.saferaces.claim_attempts:
            raise errors.RequestRefused(
                f'gave up after {self.number} attempts; the last: {why!r}',
                'Too many conflicts with other requests.',
            )
        if self.number > 1:
            time.sleep(random.uniform(0, min(0.05 * self.number, 1)))

    def survives_outage(self) -> bool:
        self._outages += 1
        return self._outages < _OUTAGES

    def note_doubt(self) -> None:
        self._doubts += 1

    def note_refusal(self, detail: str, providers: Iterable[str]) -> None:
        self._strikes.update(
            (p, self.number) for p in providers if p in detail
        )

    def widen(self, cut_at: int | None) -> bool:
        bound = CONF.saferaces.max_search_results
        if (
            not conf.is_on('exhaustive_search')
            or not 0 < (cut_at or 0) < bound
        ):
            return False
        self.limit = min((cut_at or 0) * _WIDENING, bound)
        return True
