"""Recognises the code of Nova's that the table rests on."""

from __future__ import annotations


def is_known_plugin(cls: type) -> bool:
    """Whether this is a filter or weigher of Nova's own, as released."""
    return cls.__module__.startswith('nova.scheduler.')
