"""The rows of the report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

OK = 'ok'
WARNING = 'warning'
PROBLEM = 'problem'
PROTECTED = 'protected'
REDUCED = 'reduced'
UNPROTECTED = 'unprotected'
SHADOW = 'shadow'
DOWN = 'down'
COUNTED = 'counted'
HELD = 'held'
UNKNOWN = 'unknown'
SERVICE_STATES = (PROTECTED, REDUCED, SHADOW, UNPROTECTED, DOWN, UNKNOWN)


class Row(NamedTuple):
    kind: str
    name: str
    host: str | None = None
    cell: str | None = None
    state: str = UNKNOWN
    version: str | None = None
    age: float | None = None
    protections: Sequence[str] | None = None
    detail: str | None = None
    times: int | None = None


def check(
    name: str,
    state: str,
    detail: str | None = None,
    version: str | None = None,
) -> Row:
    return Row('check', name, state=state, version=version, detail=detail)


def attempt(name: str, find: Callable[[], list[Row]]) -> list[Row]:
    """What one part cannot find out does not hide the others' results."""
    from nova_saferaces import error_messages

    try:
        return find()
    except Exception as error:
        return [check(name, UNKNOWN, error_messages.describe(error))]
