"""Which servers of the build under way have been dealt with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
import contextlib
import dataclasses
import threading

_current = threading.local()


@dataclasses.dataclass
class Batch:
    """The progress of one schedule_and_build_instances call."""

    #: The chosen host of each server, once scheduling has succeeded.
    hosts: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Servers that are sent to a host, or were dealt with in another way.
    done: set[str] = dataclasses.field(default_factory=set)

    def is_stranded(self, instance_uuid: str) -> bool:
        return instance_uuid in self.hosts and instance_uuid not in self.done


@contextlib.contextmanager
def start() -> Iterator[Batch]:
    _current.batch = Batch()
    try:
        yield _current.batch
    finally:
        _current.batch = None


def current() -> Batch | None:
    return getattr(_current, 'batch', None)


def mark_done(instance_uuids: Iterable[str]) -> None:
    batch = current()
    if batch:
        batch.done.update(instance_uuids)
