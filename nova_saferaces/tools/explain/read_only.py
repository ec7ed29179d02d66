"""Keeps a replay from changing any database."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
from typing import Any

import sqlalchemy as sa


@contextlib.contextmanager
def never_committing() -> Iterator[None]:
    """Nova mends some old records as it loads them. Take that back."""

    def roll_back(conn: Any) -> None:
        conn.connection.rollback()

    sa.event.listen(sa.engine.Engine, 'commit', roll_back)
    try:
        yield
    finally:
        sa.event.remove(sa.engine.Engine, 'commit', roll_back)
