"""A broken rule, and the names of the rules."""

from __future__ import annotations

import dataclasses

VIEW = 'scheduler-view'
ZONES = 'one-zone'
MIRROR = 'placement-membership'
DOUBLED = 'single-claim'
HOLDS_OWN = 'holds-its-allocation'
NEVER_BUILT = 'unbuilt-holds-nothing'
LEFT_BEHIND = 'nothing-left-behind'
OVERCOMMIT = 'no-overcommit'
NO_CONSUMER = 'usage-has-consumer'
FINISHES = 'operation-finishes'
GROUP = 'group-policy'
GROUP_PLACED = 'group-boot-placed'
QUOTA = 'quota'
PLACED = 'boot-placed'
FENCE = 'fence-holds'
LIVE_ENDED = 'no-live-operation-ended'

ALLOCATION_RULES = {DOUBLED, HOLDS_OWN, NEVER_BUILT, LEFT_BEHIND, NO_CONSUMER}
# What an operation that is cut short can break.
INTERRUPTED = {FINISHES, HOLDS_OWN, LEFT_BEHIND}


@dataclasses.dataclass(frozen=True)
class Finding:
    rule: str
    detail: str
    # The server or migration concerned, if it is about one.
    subject: str | None = None
    # When it came about, if that is known.
    during: tuple[float, float] | None = None
