"""The cells' databases, and which of them have failed to answer."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from nova import context as nova_context
from nova import objects
from nova.db.main import api as cell_db
import sqlalchemy as sa

from nova_saferaces.cloud import cells as cell_dbs


class Cells:
    def __init__(self, context: Any) -> None:
        self._context = context
        self.mappings = {
            cell.uuid: cell
            for cell in objects.CellMappingList.get_all(context)
        }
        #: Not asked again, so that a dead cell costs one timeout.
        self.down: set[str] = set()
        self._unsearchable: set[str] = set()

    def rows(
        self, query: Any, among: Collection[str] | None = None
    ) -> list[tuple[str, Any]]:
        """(cell, row) pairs from the cells that answer, cell0 included."""
        return self._ask(query, among, self.down)

    def archived_rows(self, query: Any) -> list[tuple[str, Any]]:
        """A cell whose archives are too large to scan is not down."""
        return self._ask(query, None, self._unsearchable)

    def _ask(
        self, query: Any, among: Collection[str] | None, failed: set[str]
    ) -> list[tuple[str, Any]]:
        found = []
        # One at a time. Before Nova 32 a command's green threads cannot be
        # interrupted, so a hung cell could time out all that were with it.
        for cell in self.mappings if among is None else among:
            if cell in self.down or cell in failed:
                continue
            answers = cell_dbs.ask_cells(
                self._context,
                lambda _, conn: conn.execute(query).all(),
                cell0=True,
                among=[self.mappings[cell]],
            )
            if cell not in answers:
                failed.add(cell)
            found += [(cell, row) for row in answers.get(cell, ())]
        return found

    def context_of(self, cell: str) -> Any:
        mapping = self.mappings[cell]
        with nova_context.target_cell(self._context, mapping) as context:
            return context

    def write(
        self, cell: str, work: Callable[[sa.engine.Connection], None]
    ) -> None:
        context = self.context_of(cell)
        manager = cell_db.get_context_manager(context)
        with manager.writer.connection.using(context) as conn:
            work(conn)

    def gaps(self) -> list[str]:
        def name(cell: str) -> str:
            return self.mappings[cell].name or cell

        return [
            f'the database of cell {name(cell)} did not answer; whatever it '
            f'might own was left out'
            for cell in sorted(self.down)
        ] + [
            f'the archives of cell {name(cell)} could not be searched; '
            f'servers in them show as unknown consumers'
            for cell in sorted(self._unsearchable - self.down)
        ]
