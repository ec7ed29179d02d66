"""What `nova-saferaces capacity` reports."""

from __future__ import annotations

from typing import NamedTuple


class Row(NamedTuple):
    kind: str
    name: str
    servers: int | None = None
    hosts: int | None = None
    detail: str | None = None


class Answer(NamedTuple):
    is_yes: bool
    rows: list[Row]
    #: What it leaves out, and why.
    gaps: list[str]
