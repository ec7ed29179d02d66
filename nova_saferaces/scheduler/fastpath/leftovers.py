"""Hands ranked copies of hosts from one draft to the next.

Between requests, `host_state.clear_marks` wipes what filters wrote on them.
Their weights are kept, so only requests that weigh hosts alike take part.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
import contextlib
import dataclasses
from typing import Any

from nova_saferaces.scheduler.fastpath import purity
from nova_saferaces.scheduler.hosts import host_state
from nova_saferaces.scheduler.hosts import source as hosts_module


@dataclasses.dataclass
class Leftovers:
    """A finished draft's copies, most of which the next draft can use."""

    source: hosts_module.Hosts
    #: By node UUID.
    copies: dict[str, Any]
    #: By host name, the claims that the copies show.
    shown: dict[Any, Any]
    #: Tests change options while a scheduler runs.
    options: Any = dataclasses.field(default_factory=purity.weigher_options)

    def suit(self, source: hosts_module.Hosts) -> bool:
        """Whether their multipliers hold for another request's hosts."""
        return (
            self.source.aggregates_of is source.aggregates_of
            and self.options == purity.weigher_options()
        )

    def still_ranked(
        self, source: hosts_module.Hosts, shown: dict[Any, Any]
    ) -> dict[str, Any]:
        """The copies that would be made, and weighed, just the same again."""
        changed = {
            host
            for host in shown.keys() | self.shown.keys()
            if shown.get(host) != self.shown.get(host)
        }
        then, now = self.source.states, source.states
        return {
            uuid: twin
            for uuid, twin in self.copies.items()
            if host_state.is_ranked(twin)
            and twin.host not in changed
            and then[uuid] is now.get(uuid)
        }


class Shelf:
    """Holds one request's leftovers, until one other request takes them."""

    def __init__(self) -> None:
        self._kept: collections.deque[Any] = collections.deque(maxlen=1)

    @contextlib.contextmanager
    def lent_to(self, snapshot: Any) -> Iterator[None]:
        if not (
            isinstance(snapshot.source, hosts_module.SharedHosts)
            and len(snapshot.placing) == 1
            and purity.has_no_preferences(snapshot.spec)
        ):
            yield
            return
        with contextlib.suppress(IndexError):
            kept = self._kept.pop()
            if kept.suit(snapshot.source):
                snapshot.leftovers = kept
        yield
        self._kept.append(snapshot.leftovers)
        snapshot.leftovers = None
