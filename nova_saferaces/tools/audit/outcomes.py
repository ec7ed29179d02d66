"""What became of a finding in a repair, or of an entry in an undo."""

from __future__ import annotations

from collections.abc import Callable
import json
from typing import NamedTuple

from nova_saferaces import error_messages
from nova_saferaces import errors

DONE = 'done'
#: In a dry run.
PLANNED = 'planned'
#: It is right already.
NOT_NEEDED = 'not-needed'
#: It takes a person; the detail is the remedy.
MANUAL = 'manual'
#: Something else got there first.
CHANGED = 'changed'
REFUSED = 'refused'
#: A service failed, perhaps after making the write.
FAILED = 'failed'
NOT_TRIED = 'not-tried'

#: After these, nothing was written.
NOT_WRITTEN = (
    errors.ConcurrentChange,
    errors.WriteRefused,
    errors.LeaseLost,
    errors.LeaseTimeout,
)


class Outcome(NamedTuple):
    kind: str
    subject: str
    outcome: str
    detail: str


class Tally:
    """Runs steps one by one, until a service or the journal fails."""

    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []
        self.failure: str | None = None

    def run(
        self, kind: str, subject: str, step: Callable[[], tuple[str, str]]
    ) -> None:
        self.outcomes.append(Outcome(kind, subject, *self._try(step)))

    @property
    def is_all_well(self) -> bool:
        return all(o.outcome in (DONE, NOT_NEEDED) for o in self.outcomes)

    def _try(self, step: Callable[[], tuple[str, str]]) -> tuple[str, str]:
        if self.failure:
            return NOT_TRIED, 'An earlier step failed'
        try:
            return step()
        except errors.WriteRefused as error:
            return REFUSED, _reason(str(error))
        except NOT_WRITTEN:
            return CHANGED, 'It changed meanwhile, and was left alone'
        except Exception as error:
            # Whatever it is, the steps before it must still be reported.
            self.failure = error_messages.describe(error)
            return FAILED, self.failure


def _reason(text: str) -> str:
    try:
        detail = json.loads(text)['errors'][0]['detail']
    except (ValueError, LookupError, TypeError):
        return text
    return ' '.join(detail.split('\n\n', 1)[-1].split())
