"""Spares most requests the query that Nova 34 makes to every cell.

Its request filter asks whether all compute hosts report OWNER_NOVA before it
requires that trait, unless the request requires it already. The answer turns
to yes once, in an upgrade, so a recent yes is reused like an answer from
placement.
"""

from __future__ import annotations

from collections.abc import Iterator
import contextlib
import math
import time

from nova import objects

from nova_saferaces.claims.request import field

_TRAIT = 'OWNER_NOVA'


class OwnerTrait:
    def __init__(self) -> None:
        self._added_at = -math.inf

    @contextlib.contextmanager
    def presumed(
        self, spec: objects.RequestSpec, max_age: float
    ) -> Iterator[bool]:
        """Run the request filters within. Yields whether it was presumed."""
        # For PCI requests the filter goes on to change their groups.
        if _TRAIT in spec.root_required or field(
            field(spec, 'pci_requests'), 'requests'
        ):
            yield False
        elif time.monotonic() - self._added_at < max_age:
            spec.root_required.add(_TRAIT)
            yield True
        else:
            began = time.monotonic()
            yield False
            if _TRAIT in spec.root_required:
                self._added_at = began
