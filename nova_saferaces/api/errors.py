"""The answer to a request that should simply be sent again."""

from __future__ import annotations

from nova import exception


class TryAgain(exception.ValidationError):
    """HTTP 503.

    Nova's routes turn any status they do not list into a 500, but let a
    ValidationError through, with the status that its class names.
    """

    code = 503
    msg_fmt = '%(detail)s Try again.'
