"""The answer to a request that should simply be sent again."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib

from nova import exception
from oslo_log import log as logging

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces.db import outages

LOG = logging.getLogger(__name__)


class TryAgain(exception.ValidationError):
    """HTTP 503.

    Nova's routes turn any status they do not list into a 500, but let a
    ValidationError through, with the status that its class names.
    """

    code = 503
    msg_fmt = '%(detail)s Try again.'


@contextlib.contextmanager
def outage_is_503() -> Iterator[None]:
    try:
        yield
    except outages.ERRORS as error:
        LOG.warning('%s', error_messages.describe(error))
        raise TryAgain(detail=outages.MESSAGE) from None
    except errors.PlacementUnavailable as error:
        LOG.warning('%s', error_messages.describe(error))
        raise TryAgain(detail='Placement is unavailable.') from None
