"""The two kinds of quota check: of servers' sizes, and of rows in a table."""

from __future__ import annotations

from collections.abc import Callable
import contextlib
import dataclasses
import functools
from typing import Any

from nova import exception
from nova import objects
from nova import utils
from nova.context import RequestContext

from nova_saferaces.api import admission
from nova_saferaces.api import http_errors
from nova_saferaces.api import pending
from nova_saferaces.api import usage
from nova_saferaces.db import leases


@dataclasses.dataclass(frozen=True)
class RequestedServer:
    """What each of a request's servers is to become."""

    context: RequestContext
    flavor: objects.Flavor
    is_bfv: bool
    #: A boot has an image, and any other request a server.
    image: dict[str, Any] | None = None
    instance: objects.Instance | None = None

    @property
    def project_id(self) -> str:
        return str((self.instance or self.context).project_id)

    def size(self, count: int) -> pending.Size:
        image = self.image or {}
        if self.instance:
            stored = self.instance.system_metadata
            image = utils.get_image_from_system_metadata(stored)
        user_id = (self.instance or self.context).user_id
        return pending.of_flavor(
            self.flavor, image, self.is_bfv, user_id, count
        )


class Servers(admission.Check):
    """Instances, cores, RAM and resource classes."""

    def __init__(
        self,
        server: RequestedServer,
        count: int,
        ask: Callable[[], object],
        ask_too_much: Callable[[], object],
    ) -> None:
        """`count` is 0 if Nova's check leaves out the request itself."""
        super().__init__(server.project_id)
        self._server = server
        self._count = count
        self._ask = ask
        self._ask_too_much = ask_too_much

    @functools.cached_property
    def size(self) -> pending.Size:
        return self._server.size(self._count or 1)

    def note(self) -> str:
        return self.size.as_note()

    def reservations(self) -> list[str | None]:
        # Release 0.2 counts before it reserves, under a lease with no note.
        if None in leases.survivors(self.lease_name):
            raise admission.Miscounted()
        return super().reservations()

    def run_beyond_any_limit(self) -> None:
        self._ask_too_much()

    def run(self, others: list[str | None], exact: bool) -> None:
        correction = usage.Correction(
            self._server.context,
            self._server.project_id,
            pending.of_notes(others),
            exact,
            unchecked=None if self._count else self.size,
        )
        try:
            with correction.applied():
                self._ask()
        except exception.OverQuota:
            if others or not correction.was_exact():
                raise admission.Miscounted() from None
            raise


def most_that_fit(
    server: RequestedServer,
    ask: Callable[[int, int], int],
    least: int,
    most: int,
) -> int:
    """How many servers of a range to try next. It reserves nothing."""
    with http_errors.outage_is_503():
        correction = usage.Correction(
            server.context, server.project_id, [], exact=True
        )
        fit = least
        with correction.applied(), contextlib.suppress(exception.OverQuota):
            fit = ask(least, most)
        return fit if correction.was_exact() else most


class Rows(admission.Check):
    """Key pairs, server groups and their members, which the API itself adds.

    Nova checks for one at a time; `ask` has it check for a given number.
    """

    def __init__(
        self, name: str, owner: str, count: int, ask: Callable[[int], object]
    ) -> None:
        # An admin may give any user ID, and a lease's name has a length.
        super().__init__(f'{name}:{owner[:64]}')
        self._count = count
        self._ask = ask

    def note(self) -> str:
        return str(self._count)

    def run_beyond_any_limit(self) -> None:
        self._ask(admission.BEYOND_ANY_LIMIT)

    def run(self, others: list[str | None], exact: bool) -> None:
        reserved = sum(int(n) for n in others if n and n.isdecimal())
        # Nova's checks of the request's later rows will not see the others.
        self._ask(reserved + self._count if reserved else 1)
