"""The exceptions that pass between the parts of the plugin."""

from __future__ import annotations

#: Nova's own words for a request that fits nowhere.
NOT_ENOUGH_HOSTS = 'There are not enough hosts available.'
NO_PLACEMENT = 'The placement service is unavailable.'
NO_SCHEDULER = 'No scheduler answered in time.'


class Failure(Exception):
    """Its text is the whole message for the operator."""


class NoSuchServer(Failure):
    """Nova has no request for it: it never was, or it has been archived."""


class StartupRefused(SystemExit):
    """Stops a service. The commands catch it, to report its cause."""

    def __init__(self, cause: str) -> None:
        # An indented line becomes part of a bad value, and may be a secret.
        cause = cause.partition('\n')[0].partition('\\n')[0]
        super().__init__(f'nova-saferaces: refusing to start: {cause}')
        self.cause = cause


class SchemaNotReady(Exception):
    """Our tables are missing and this process cannot create them."""


class LeaseTimeout(Exception):
    """Someone else held the lease for as long as we could wait."""


class LeaseLost(Exception):
    """The lease expired and is no longer ours."""


class CellDown(Exception):
    """A cell whose answer is needed gave none."""


class PlacementUnavailable(Exception):
    """Placement gave no usable answer. A write may still have happened."""


class WriteRefused(Exception):
    """Nothing was written: for example, a provider is full, busy or gone."""


class ConcurrentChange(Exception):
    """Nothing was written: what was read before has changed since."""


class StartOver(Exception):
    """What a scheduling attempt read is out of date. Read again and retry."""


class RequestRefused(Exception):
    """The scheduling request fails with NoValidHost."""

    def __init__(self, label: str, cause: str, reason: str) -> None:
        """`label` is one of `metrics.OUTCOMES`, and `cause` goes to the log.

        The tenant may see `reason`.
        """
        super().__init__(cause)
        self.label, self.reason = label, reason
