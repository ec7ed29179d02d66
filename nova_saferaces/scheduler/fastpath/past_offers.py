"""Guesses which providers placement will offer. Only speed depends on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
import threading
from typing import Any

# In all the offers that a worker remembers.
_MAX_PROVIDERS = 30000
# What a kind of query counts for, since users can make up any number.
_PER_KIND = 100


class PastOffers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: Oldest first.
        self._offers: dict[str, frozenset[str]] = {}

    def like(self, queries: Sequence[Any]) -> frozenset[str]:
        """The last offer for queries that differ at most in their amounts."""
        return self._offers.get(_kind(queries), frozenset())

    def note(self, queries: Sequence[Any], providers: Iterable[str]) -> None:
        kind = _kind(queries)
        with self._lock:
            self._offers.pop(kind, None)
            self._offers[kind] = frozenset(providers)
            size = sum(len(each) + _PER_KIND for each in self._offers.values())
            while size > _MAX_PROVIDERS:
                oldest = self._offers.pop(next(iter(self._offers)))
                size -= len(oldest) + _PER_KIND


def _kind(queries: Sequence[Any]) -> str:
    return '&'.join(
        parameter
        for query in queries
        for parameter in query.to_querystring().split('&')
        if not parameter.startswith('resources')
    )
