"""Holds a candidate query back while a burst is still arriving.

A request that began before the query was sent need not ask placement again
about the hosts that it chooses.
"""

from __future__ import annotations

import math
import time

# A burst is over when no request has come during so many naps. By the clock,
# a pause of the whole worker would pass for a lull.
_QUIET_NAPS = 3
_NAP = 0.025
_LONGEST_WAIT = 0.5


class Arrivals:
    """One per scheduler worker."""

    def __init__(self) -> None:
        self._newest = -math.inf

    def note(self, began: float) -> None:
        self._newest = max(self._newest, began)

    def has_any_since(self, began: float) -> bool:
        return self._newest > began

    def await_lull(self) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT
        naps_left = _QUIET_NAPS
        while naps_left and time.monotonic() < deadline:
            newest = self._newest
            time.sleep(_NAP)
            naps_left = (
                naps_left - 1 if self._newest == newest else _QUIET_NAPS
            )
