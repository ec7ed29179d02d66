"""Whether the API database's user may write to our tables."""

from __future__ import annotations

import sqlalchemy as sa

from nova_saferaces.db import tables


def try_writes(conn: sa.engine.Connection) -> None:
    """Run each kind of statement on each table, matching no row."""
    for table in tables.METADATA.sorted_tables:
        unchanged = {column: column for column in table.c}
        nothing = sa.select(table).where(sa.false())
        conn.execute(table.insert().from_select(list(table.c), nothing))
        conn.execute(table.update().where(sa.false()).values(unchanged))
        conn.execute(table.delete().where(sa.false()))
