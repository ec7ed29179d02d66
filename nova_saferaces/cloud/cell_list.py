"""Keeps Nova's lists of cells current, which it reads once in a process.

Our scheduler uses a new cell at once. Without this, the servers there would
be neither listed nor counted until the other services restart.
"""

from __future__ import annotations

from types import ModuleType
from typing import Callable

from nova import context as nova_context
from nova import objects
from nova.compute import api as compute_api
from nova.db.api import models
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import error_messages
from nova_saferaces import mode
from nova_saferaces.db import engine
from nova_saferaces.db import outages

LOG = logging.getLogger(__name__)

_CELLS = models.CellMapping.__table__
_HAS_HOSTS = sa.exists().where(
    models.HostMapping.__table__.c.cell_id == _CELLS.c.id
)
_MAPPED = sa.select(_CELLS.c.uuid, _HAS_HOSTS)


def load_api_cells(stock: Callable[[], None]) -> None:
    _load_cells(compute_api, stock)


def load_context_cells(stock: Callable[[], None]) -> None:
    _load_cells(nova_context, stock)


def _load_cells(module: ModuleType, stock: Callable[[], None]) -> None:
    if mode.is_shadow():
        return stock()
    known = {cell.uuid for cell in module.CELLS}
    try:
        with outages.not_waiting():
            if known and engine.is_configured() and _is_outdated(known):
                # Never emptied, since another thread may be about to read it.
                vars(module)['CELLS'] = objects.CellMappingList.get_all(
                    nova_context.get_admin_context()
                )
    except outages.ERRORS as error:
        LOG.warning(
            'Cannot look for new cells: %s', error_messages.describe(error)
        )
    stock()


def _is_outdated(known: set[str]) -> bool:
    # Until a new cell has a host, its database may not be ready to be asked.
    return known != {
        uuid
        for uuid, has_hosts in engine.rows(_MAPPED)
        if has_hosts or uuid in known
    }
