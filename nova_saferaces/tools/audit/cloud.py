"""One audit's access to the cloud, which its repair goes on using."""

from __future__ import annotations

import contextlib
import datetime
from typing import Any

from oslo_db import exception as db_exc
from oslo_utils import timeutils
import sqlalchemy as sa

from nova_saferaces.db import leases
from nova_saferaces.db import schema
from nova_saferaces.tools.audit import sizes
from nova_saferaces.tools.audit import topology
from nova_saferaces.tools.audit.cells import Cells
from nova_saferaces.tools.audit.ledger import Ledger
from nova_saferaces.tools.audit.pace import Pace
from nova_saferaces.tools.audit.records import Record
from nova_saferaces.tools.audit.records import Records

# Seconds to wait for a request that is working on the same thing.
_LEASE_WAIT = 5


class Cloud:
    def __init__(
        self, context: Any, grace: float, pace: Pace | None = None
    ) -> None:
        self.context = context
        self.pace = pace or Pace()
        self.cells = Cells(context)
        self.records = Records(self.cells)
        self.ledger = Ledger(context)
        self.topology = topology.read(self.cells, self.ledger.providers())
        #: False on a stock cloud, where nothing here creates them.
        self.has_our_tables = schema.version() is not None
        self.grace = grace

    def is_recent(self, moment: datetime.datetime | None) -> bool:
        # Timestamps are rounded, so the newest can lie in the future.
        if not moment or not self.grace:
            return False
        return (timeutils.utcnow() - moment).total_seconds() < self.grace

    def size_of(self, record: Record) -> sizes.Size | None:
        if not record.row or record.row.cell in self.cells.down:
            return None
        try:
            context = self.cells.context_of(record.row.cell)
            return sizes.read(context, record.uuid)
        except (db_exc.DBError, sa.exc.SQLAlchemyError):
            self.cells.down.add(record.row.cell)
            return None

    def lease(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """Keeps protected services out. Gives None on a stock cloud."""
        if not self.has_our_tables:
            return contextlib.nullcontext()
        return leases.hold(name, wait=_LEASE_WAIT)
