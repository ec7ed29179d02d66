"""Reads the cells' databases, several at once, and their compute nodes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
import contextlib
import time
from typing import NamedTuple, TypeVar

from nova import context as nova_context
from nova import objects
from nova.context import RequestContext
from nova.db.main import api as cell_db
from nova.db.main import models
from nova.objects import cell_mapping
from oslo_config import cfg
from oslo_log import log as logging
import sqlalchemy as sa

from nova_saferaces import error_messages
from nova_saferaces import threads

LOG = logging.getLogger(__name__)

T = TypeVar('T')

CELL0 = cell_mapping.CellMapping.CELL0_UUID
NODES = models.ComputeNode.__table__
_IS_LIVE = NODES.c.deleted == 0

#: Shorter than Nova's minute, which a request spends on a hung cell anyway.
TIMEOUT = 15

# The cell and the start of each background read that is under way.
_background_reads: dict[object, tuple[str, float]] = {}
_is_background: threads.Current[bool] = threads.Current()


class Node(NamedTuple):
    uuid: str
    host: str
    name: str
    is_deleted: bool = False
    is_bare_metal: bool = False

    def __str__(self) -> str:
        if self.name == self.host:
            return self.host
        return f'{self.host} ({self.name})'


def nodes(
    context: RequestContext, condition: sa.ColumnElement[bool]
) -> list[Node]:
    """The matching live nodes of the cell that `context` points at."""
    return in_cell(context, lambda conn: _nodes(conn, _IS_LIVE, condition))


def find_nodes(
    context: RequestContext,
    condition: sa.ColumnElement[bool],
    cell_uuids: Collection[str] | None = None,
) -> dict[str, list[Node]]:
    """As `nodes`, for each cell that answers."""
    return ask_cells(
        context, lambda _, conn: _nodes(conn, _IS_LIVE, condition), cell_uuids
    )


def _nodes(conn: sa.Connection, *where: sa.ColumnElement[bool]) -> list[Node]:
    c = NODES.c
    query = sa.select(
        c.uuid, c.host, c.hypervisor_hostname, c.deleted, c.hypervisor_type
    )
    return [
        Node(uuid, host or '', name, bool(deleted), kind == 'ironic')
        for uuid, host, name, deleted, kind in conn.execute(
            query.where(*where)
        )
    ]


def in_cell(context: RequestContext, read: Callable[[sa.Connection], T]) -> T:
    """Run `read` on the cell database that `context` points at."""
    manager = cell_db.get_context_manager(context)
    with manager.reader.connection.using(context) as conn:
        return read(conn)


def write(
    context: RequestContext, work: Callable[[sa.Connection], object]
) -> None:
    """As `in_cell`, in a transaction that may write."""
    manager = cell_db.get_context_manager(context)
    with manager.writer.connection.using(context) as conn:
        work(conn)


def is_own_database(cell: objects.CellMapping) -> bool:
    """Whether the services that read this nova.conf register in the cell."""

    def address(url: str) -> tuple[object, ...]:
        parsed = sa.engine.make_url(url)
        return parsed.host, parsed.port, parsed.database

    try:
        ours = address(cfg.CONF.database.connection)
        return ours == address(cell.database_connection)
    except (sa.exc.ArgumentError, ValueError):
        return False


def rows(context: RequestContext, query: sa.Select) -> list[sa.Row]:
    return in_cell(context, lambda conn: conn.execute(query).all())


def ask_cells(
    context: RequestContext,
    read: Callable[[str, sa.Connection], T],
    cell_uuids: Collection[str] | None = None,
    cell0: bool = False,
    among: Iterable[objects.CellMapping] | None = None,
) -> dict[str, T]:
    """Run `read` on cells' databases at once. One that fails is left out.

    A caller that has the cell mappings at hand saves a query with `among`.
    """
    if among is None:
        among = objects.CellMappingList.get_all(context)
    mappings = [
        cell
        for cell in among
        if (cell0 or not cell.is_cell0())
        and (cell_uuids is None or cell.uuid in cell_uuids)
    ]

    def work(cell: RequestContext) -> T:
        return in_cell(cell, lambda conn: read(cell.cell_uuid, conn))

    return scatter(context, mappings, work)


def scatter(
    context: RequestContext,
    mappings: Iterable[objects.CellMapping],
    work: Callable[[RequestContext], T],
    timeout: float | None = None,
) -> dict[str, T]:
    """Run `work` in Nova's threads, with a context for each of the cells.

    A cell that fails, or takes longer than `timeout`, is left out.
    """
    hung, work = _watching(work)
    answers = nova_context.scatter_gather_cells(
        context,
        [cell for cell in mappings if cell.uuid not in hung],
        timeout or TIMEOUT,
        work,
    )
    return {
        cell_uuid: answer
        for cell_uuid, answer in answers.items()
        if not nova_context.is_cell_failure_sentinel(answer)
    }


class AllCells:
    """Every cell, cell0 included, for a command or an audit.

    It uses threads of its own. Before Nova 32, Nova's are green threads that
    a command cannot interrupt, so one hung cell would time out the others.
    """

    def __init__(
        self, context: RequestContext, timeout: float | None = None
    ) -> None:
        self._context = context
        self._timeout = timeout or TIMEOUT
        self.mappings = {
            cell.uuid: cell
            for cell in objects.CellMappingList.get_all(context)
        }
        #: Why each cell failed. It is not asked again, so it costs one wait.
        self.down: dict[str, str] = {}

    def ask(
        self,
        work: Callable[[RequestContext], T],
        among: Iterable[str] | None = None,
        failures: dict[str, str] | None = None,
    ) -> dict[str, T]:
        """As `scatter`. A failure is noted in `failures`, or else `down`."""
        failures = self.down if failures is None else failures
        hung, work = _watching(work)
        failures.update(dict.fromkeys(hung & self.mappings.keys(), 'hung'))
        calls = {
            cell: threads.Call(self._timeout, self._run, cell, work)
            for cell in (self.mappings if among is None else among)
            if cell not in self.down and cell not in failures
        }
        answers = {}
        for cell, call in calls.items():
            try:
                answers[cell] = call.result()
            except Exception as error:
                failures[cell] = self.describe_failure(cell, error)
                LOG.info('Leaving out a cell: %s', failures[cell])
        return answers

    def rows(
        self,
        query: sa.Select,
        among: Iterable[str] | None = None,
        failures: dict[str, str] | None = None,
    ) -> list[sa.Row]:
        answers = self.ask(lambda cell: rows(cell, query), among, failures)
        return [row for found in answers.values() for row in found]

    def nodes(
        self, with_deleted: bool = False, *where: sa.ColumnElement[bool]
    ) -> dict[str, Node]:
        """By UUID. A live node hides a deleted one of the same UUID."""
        where = where if with_deleted else (_IS_LIVE, *where)
        answers = self.ask(
            lambda cell: in_cell(cell, lambda c: _nodes(c, *where))
        )
        found: dict[str, Node] = {}
        for node in (node for some in answers.values() for node in some):
            if not node.is_deleted or node.uuid not in found:
                found[node.uuid] = node
        return found

    def write(self, cell: str, work: Callable[[sa.Connection], None]) -> None:
        write(self.context_of(cell), work)

    def context_of(self, cell: str) -> RequestContext:
        return self._run(cell, lambda context: context)

    def name_of(self, cell: str) -> str:
        return self.mappings[cell].name or cell

    def describe_failure(self, cell: str, error: Exception) -> str:
        name = f'the database of {self.name_of(cell)}'
        return error_messages.of_database(name, error)

    def _run(self, cell: str, work: Callable[[RequestContext], T]) -> T:
        mapping = self.mappings[cell]
        with nova_context.target_cell(self._context, mapping) as context:
            return work(context)


def in_background() -> contextlib.AbstractContextManager[None]:
    """Within, a cell on which an earlier such read is stuck is not asked.

    Stuck reads would use up the threads and connections that requests need.
    """
    return _is_background.set(True)


def _watching(
    work: Callable[[RequestContext], T],
) -> tuple[set[str], Callable[[RequestContext], T]]:
    """In the background: the cells to skip, and `work` made to show a hang."""
    if not _is_background.get():
        return set(), work

    def watched(context: RequestContext) -> T:
        token = object()
        _background_reads[token] = (context.cell_uuid, time.monotonic())
        try:
            return work(context)
        finally:
            del _background_reads[token]

    overdue = time.monotonic() - TIMEOUT
    reads = _background_reads.copy().values()
    return {cell for cell, began in reads if began < overdue}, watched
