"""Guesses which providers placement will offer, to read their hosts early."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
import contextlib
import threading

import cachetools
from nova.scheduler.utils import ResourceRequest

# In all the offers that a worker remembers.
_MAX_PROVIDERS = 30000
# What each kind of query counts for, since users can make up any number.
_PER_KIND = 100


class PastOffers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_size = 0
        self._offers: cachetools.LRUCache[str, frozenset[str]] = (
            cachetools.LRUCache(_MAX_PROVIDERS, lambda o: len(o) + _PER_KIND)
        )

    def like(self, queries: Sequence[ResourceRequest]) -> frozenset[str]:
        """The last offer for queries that differ at most in their amounts."""
        kind = _kind(queries)
        with self._lock:
            return self._offers.get(kind, frozenset())

    def expected_size(self, queries: Sequence[ResourceRequest]) -> int:
        """For a new kind of query, it goes by the last answer of any kind."""
        with self._lock:
            offer = self._offers.get(_kind(queries))
        return self._last_size if offer is None else len(offer)

    def note(
        self, queries: Sequence[ResourceRequest], providers: Iterable[str]
    ) -> None:
        kind, offer = _kind(queries), frozenset(providers)
        with self._lock, contextlib.suppress(ValueError):  # Too large.
            self._last_size = len(offer)
            self._offers[kind] = offer


def _kind(queries: Sequence[ResourceRequest]) -> str:
    return '&'.join(
        parameter
        for query in queries
        for parameter in query.to_querystring().split('&')
        if not parameter.startswith('resources')
    )
