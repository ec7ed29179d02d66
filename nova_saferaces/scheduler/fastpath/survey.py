"""One look at the claims in flight, which a burst's requests can share."""

from __future__ import annotations

import math
import time
from typing import Any

from nova_saferaces.claims import inflight
from nova_saferaces.scheduler import sharing


class Survey:
    def __init__(self, unsorted: inflight.InFlight) -> None:
        self.accounted = unsorted.accounted
        self._unsorted = unsorted
        self._sorting: sharing.Reading[tuple[inflight.InFlight, float]] = (
            sharing.Reading()
        )

    def accounted_by_now(self) -> frozenset[tuple[str, str]]:
        return self._unsorted.accounted_by_now()

    def sorted_out(
        self, context: Any, tidy: bool
    ) -> tuple[inflight.InFlight, float]:
        """The caller's own view, and the time after which to read hosts."""

        def sort_out() -> tuple[inflight.InFlight, float]:
            view = self._unsorted.copy_for(context)
            view.sort_out(tidy)
            return view, time.monotonic()

        view, sorted_at = self._sorting.share(sort_out, since=-math.inf)
        return view.copy_for(context), sorted_at
