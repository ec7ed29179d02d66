"""Notes what the filters and weighers made of the hosts, for the record."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
import contextlib
import dataclasses
import functools
from typing import Any

from nova import objects
from nova.scheduler import filters as nova_filters
from nova.scheduler import host_manager
from nova.scheduler import weights
from nova.scheduler.host_manager import HostState
from oslo_config import cfg

from nova_saferaces import threads

_BEST = 5
_MOST_BEST = 20


@dataclasses.dataclass
class Ranking:
    """Of one server. Stored as JSON."""

    #: How many hosts each step before the filters left.
    offered: dict[str, int] = dataclasses.field(default_factory=dict)
    #: Each filter that ran, and how many hosts it left.
    left: list[tuple[str, int]] = dataclasses.field(default_factory=list)
    #: Whether the NUMA and PCI filters were asked only about the best hosts.
    is_shortlist: bool = False
    #: Host, node and weight.
    best: list[tuple[str, str, float]] = dataclasses.field(
        default_factory=list
    )

    @property
    def emptying_filter(self) -> str | None:
        return next((name for name, count in self.left if not count), None)


_made: threads.Current[list[Ranking]] = threads.Current()


@contextlib.contextmanager
def recording() -> Iterator[list[Ranking]]:
    """Yields a list that gets a Ranking each time this thread filters."""
    made: list[Ranking] = []
    with _made.set(made):
        yield made


def current() -> Ranking:
    """Outside a recording it is a blank one, so callers need no test."""
    made = _made.get()
    return made[-1] if made else Ranking()


class HostManager(host_manager.HostManager):
    def get_filtered_hosts(
        self, *args: Any, **kwargs: Any
    ) -> Iterable[HostState]:
        if (made := _made.get()) is not None:
            made.append(Ranking())
        return super().get_filtered_hosts(*args, **kwargs)

    def get_weighed_hosts(
        self, *args: Any, **kwargs: Any
    ) -> list[weights.WeighedHost]:
        weighed = super().get_weighed_hosts(*args, **kwargs)
        subset = cfg.CONF.filter_scheduler.host_subset_size
        current().best = [
            (each.obj.host, each.obj.nodename, round(float(each.weight), 3))
            for each in weighed[: min(max(_BEST, subset), _MOST_BEST)]
        ]
        return weighed


class StandIn:
    """Passes for a filter in Nova's handler, and has `work` do its job.

    A site's filter may not bear being copied or changed.
    """

    def __init__(
        self, real: nova_filters.BaseHostFilter, work: Callable[..., object]
    ) -> None:
        self._real, self.filter_all = real, work
        self.run_filter_for_index = real.run_filter_for_index

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._real.__class__


class FilterHandler(nova_filters.HostFilterHandler):
    def __init__(self) -> None:
        # Nova's constructor looks for filters in its own class's package.
        self.__dict__.update(vars(nova_filters.HostFilterHandler()))

    def get_filtered_objects(
        self,
        filters: Iterable[nova_filters.BaseHostFilter],
        objs: Iterable[HostState],
        spec_obj: objects.RequestSpec,
        index: int = 0,
    ) -> list[HostState] | None:
        def counted(
            each: nova_filters.BaseHostFilter, *args: Any
        ) -> list[HostState] | None:
            passed = each.filter_all(*args)
            passed = None if passed is None else list(passed)
            left.append((each.__class__.__name__, len(passed or ())))
            return passed

        objs = list(objs)
        current().offered = {'placement': len(objs)}
        left = current().left = []
        stand_ins = [
            StandIn(f, functools.partial(counted, f)) for f in filters
        ]
        return super().get_filtered_objects(stand_ins, objs, spec_obj, index)
