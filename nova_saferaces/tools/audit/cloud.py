"""One audit's access to the cloud, which its repair goes on using."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
import contextlib
import dataclasses
import datetime
import functools
import time
from typing import Any, TypeVar

from nova.context import RequestContext
from oslo_db import exception as db_exc
from oslo_utils import timeutils
import sqlalchemy as sa

from nova_saferaces.cloud import cells
from nova_saferaces.cloud import providers
from nova_saferaces.cloud import sizes
from nova_saferaces.cloud.records import Record
from nova_saferaces.cloud.records import Records
from nova_saferaces.db import leases
from nova_saferaces.db import schema

T = TypeVar('T')
R = TypeVar('R')

#: The factor on placement's timeout for answers that cover the whole cloud.
PATIENCE = 4
# Seconds to wait for a request that is working on the same thing.
_LEASE_WAIT = 5


@dataclasses.dataclass
class Pace:
    """How fast an audit works, and how it says where it is."""

    #: Called after every step. It may raise to stop the work.
    progress: Callable[[str], None]
    #: Seconds of rest for each second of work.
    rest: float = 0
    #: How many calls to make at once.
    width: int = 1
    _awake_since: float = dataclasses.field(default_factory=time.monotonic)
    _outermost: str = ''

    def step(self, text: str = '') -> None:
        self.progress(self._outermost or text)
        if self.rest:
            time.sleep(self.rest * (time.monotonic() - self._awake_since))
            self._awake_since = time.monotonic()

    def walk(self, doing: str, items: Sequence[T]) -> Iterator[T]:
        outer = self._outermost
        try:
            for done, item in enumerate(items):
                here = f'{doing}: {100 * done // len(items)}%'
                self._outermost = outer or here
                yield item
                self.step()
        finally:
            self._outermost = outer

    def map(
        self, doing: str, work: Callable[[T], R], items: Sequence[T]
    ) -> Iterator[tuple[T, R]]:
        if self.width == 1 or len(items) == 1:
            for item in self.walk(doing, items):
                yield item, work(item)
            return
        with futures.ThreadPoolExecutor(self.width) as pool:
            # Closing it cancels the calls that have not begun.
            results: Any = pool.map(work, items)
            with contextlib.closing(results):
                yield from zip(self.walk(doing, items), results)


class Cloud:
    def __init__(
        self, context: RequestContext, grace: float, pace: Pace
    ) -> None:
        self.context = context
        self.pace = pace
        self.cells = cells.AllCells(context)
        self.records = Records(self.cells)
        #: False on a stock cloud, where nothing here creates them.
        self.has_our_tables = schema.version() is not None
        self.grace = grace
        #: The servers to which the grace period does not apply.
        self.overdue: set[str] = set()

    @functools.cached_property
    def topology(self) -> providers.Topology:
        listed = providers.find(self.context, patience=PATIENCE)
        return providers.Topology(self.cells.nodes(with_deleted=True), listed)

    def is_recent(self, moment: datetime.datetime | None) -> bool:
        # Timestamps are rounded, so the newest can lie in the future.
        if not moment or not self.grace:
            return False
        return (timeutils.utcnow() - moment).total_seconds() < self.grace

    def size_of(self, record: Record) -> sizes.Size | None:
        cell = record.server and record.server.cell_uuid
        if not cell or cell in self.cells.down:
            return None
        try:
            return sizes.read(self.cells.context_of(cell), record.uuid)
        except (db_exc.DBError, sa.exc.SQLAlchemyError) as error:
            self.cells.down[cell] = self.cells.describe_failure(cell, error)
            return None

    def gaps(self) -> list[str]:
        name, down = self.cells.name_of, self.cells.down.keys()
        return [
            f'the database of cell {name(cell)} did not answer; whatever it '
            f'might own was left out'
            for cell in sorted(down)
        ] + [
            f'the archives of cell {name(cell)} could not be searched; '
            f'servers in them show as unknown consumers'
            for cell in sorted(self.records.unsearchable.keys() - down)
        ]

    def lease(
        self, name: str
    ) -> contextlib.AbstractContextManager[leases.Lease | None]:
        """Keeps protected services out. Gives None on a stock cloud."""
        if not self.has_our_tables:
            return contextlib.nullcontext()
        return leases.hold(name, wait=_LEASE_WAIT)
