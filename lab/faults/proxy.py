"""What the proxies share: they misbehave only while a fault is inflicted."""

from __future__ import annotations

from collections.abc import Iterator
import contextlib

from lab.faults.history import Fault


class Proxy:
    _fault: Fault | None = None

    @contextlib.contextmanager
    def inflicting(self, fault: Fault) -> Iterator[None]:
        self._fault = fault
        try:
            yield
        finally:
            self._fault = None
