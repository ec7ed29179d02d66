"""How a phase of the driver says that it cannot go on."""

from __future__ import annotations

NOT_ENOUGH_HOSTS = 'There are not enough hosts available.'


class StartOver(Exception):
    """What the attempt read is out of date. Read again and retry."""


class NoHosts(Exception):
    """No host in this snapshot fits. The text is for operators only."""


class Refusal(Exception):
    """The request fails with NoValidHost."""

    def __init__(self, cause: str, reason: str) -> None:
        """`cause` goes to the log; the tenant may see `reason`."""
        super().__init__(cause)
        self.reason = reason
