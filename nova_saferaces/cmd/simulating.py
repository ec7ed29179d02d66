"""What explain and capacity share."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
from typing import TYPE_CHECKING

from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.cmd import base

if TYPE_CHECKING:
    from nova.context import RequestContext


class Simulating(base.Lister):
    wrap_at = 70

    def prepare_to_simulate(self) -> RequestContext:
        """Returns an administrator's context, and sets `cells`."""
        from nova import context as nova_context

        from nova_saferaces.cloud.cells import AllCells
        from nova_saferaces.tools import connectivity

        with _refusal_as_failure():
            conf.check(cfg.CONF)
        connectivity.api_database()
        context = nova_context.get_admin_context()
        self.cells = AllCells(context, connectivity.PATIENCE)
        return context

    @contextlib.contextmanager
    def simulating(self) -> Iterator[None]:
        from nova_saferaces.tools import connectivity
        from nova_saferaces.tools import simulation

        connectivity.placement()
        self.progress('Asking placement and the filters.')
        with _refusal_as_failure(), simulation.never_committing():
            yield


@contextlib.contextmanager
def _refusal_as_failure() -> Iterator[None]:
    try:
        yield
    except errors.StartupRefused as refusal:
        raise errors.Failure(refusal.cause) from None
