"""Records which hosts each step of a replay leaves."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
import contextlib
import copy
import dataclasses
import logging

from nova.objects.request_spec import RequestSpec
from nova.scheduler.filters import BaseHostFilter
from nova.scheduler.filters import HostFilterHandler
from nova.scheduler.host_manager import HostState


@dataclasses.dataclass
class Step:
    name: str
    #: Node UUIDs.
    left: set[str]
    #: Why a node that does not get past this step is out.
    reason: str
    #: What a filter said about the nodes that are watched.
    said: dict[str, str] = dataclasses.field(default_factory=dict)


class FilterHandler(HostFilterHandler):
    """Has Nova run its filters one at a time."""

    def __init__(self, watched: Collection[str]) -> None:
        self._stock = HostFilterHandler()
        self._watched = watched
        #: The nodes that reached the filters, unless Nova skipped them.
        self.given: set[str] | None = None
        self.steps: list[Step] = []

    def get_filtered_objects(
        self,
        filters: Iterable[BaseHostFilter],
        objs: Iterable[HostState],
        spec_obj: RequestSpec,
        index: int = 0,
    ) -> list[HostState]:
        hosts = list(objs)
        self.given = uuids(hosts)
        for each in filters:
            if not hosts:
                break
            name = type(each).__name__
            said = {
                host.uuid: _remarks(each, host, spec_obj)
                for host in hosts
                if host.uuid in self._watched
            }
            passed = self._stock.get_filtered_objects(
                [each], hosts, spec_obj, index
            )
            hosts = list(passed or ())
            self.steps.append(
                Step(name, uuids(hosts), f'{name} rejects it', said)
            )
        return hosts


def uuids(hosts: Iterable[HostState]) -> set[str]:
    return {host.uuid for host in hosts}


def _remarks(
    host_filter: BaseHostFilter, host: HostState, spec: RequestSpec
) -> str:
    """Filters give their reasons only to the debug log."""
    twin = copy.deepcopy(host)
    with _listening_to(type(host_filter).__module__) as heard:
        list(host_filter.filter_all([twin], spec.obj_clone()) or ())
    return ' '.join(heard[-1].split()) if heard else ''


@contextlib.contextmanager
def _listening_to(name: str) -> Iterator[list[str]]:
    heard: list[str] = []

    def take(record: logging.LogRecord) -> bool:
        heard.append(record.getMessage())
        return False

    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addFilter(take)
    try:
        yield heard
    finally:
        logger.removeFilter(take)
        logger.setLevel(level)
