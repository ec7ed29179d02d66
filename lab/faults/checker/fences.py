"""Rules about the recovery: a fence holds, and ends nothing that lives."""

from __future__ import annotations

from collections.abc import Iterator

from lab.faults import history as hist
from lab.faults.checker import finding
from lab.faults.checker.finding import Finding

# The database keeps a fence's time in whole seconds.
RESOLUTION = 1.0


def no_guest_follows_a_fence(history: hist.History) -> Iterator[Finding]:
    fenced = {(f.server, f.request): f.at for f in history.fences}
    for start in history.guest_starts:
        at = fenced.get((start.server, start.request))
        if at is not None and start.at >= at + RESOLUTION:
            yield Finding(
                finding.FENCE,
                f'had a {start.kind} on {start.host} {start.at - at:.0f} s '
                f'after {start.request} was fenced',
                start.server,
            )


def no_live_operation_was_ended(history: hist.History) -> Iterator[Finding]:
    late = {cast.request for cast in history.casts if cast.fate == hist.LATE}
    for refusal in history.refusals:
        if refusal.request not in late:
            yield Finding(
                finding.LIVE_ENDED,
                f'was refused {refusal.event}, though no fault made '
                f'{refusal.request} late',
                refusal.server,
            )
