"""Adds to Nova's counts of a project's usage what they do not yet show."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
import contextlib
import functools
import threading
from typing import Any, Counter, List, Tuple

from nova import context as nova_context
from nova import objects
from nova.compute import instance_actions
from nova.compute import vm_states
from oslo_config import cfg

from nova_saferaces.api import changes
from nova_saferaces.api import unbuilt
from nova_saferaces.cloud import allocations

CONF = cfg.CONF

#: For each request under way: its user, and the amounts that Nova misses.
Missed = List[Tuple[str, Counter[str]]]

_current = threading.local()


class Count:
    """The requests that are under way in a project, for one check."""

    def __init__(
        self,
        context: nova_context.RequestContext,
        project_id: str,
        reserved: list[unbuilt.Unbuilt],
        exact: bool,
        unchecked: unbuilt.Unbuilt | None = None,
    ) -> None:
        """Read `reserved` first: each ends once its other records exist.

        Unless `exact`, nothing is looked up, and a server may count twice.
        """
        self._context = context
        self.project_id = project_id
        #: The request's own size, if Nova's check leaves that out.
        self.unchecked = unchecked
        self._reserved = reserved
        self._builds = unbuilt.of_build_requests(project_id)
        self._changes = changes.read(project_id)
        self._exact = exact
        self._missed: dict[Callable[[], Missed], Missed] = {}

    @contextlib.contextmanager
    def added(self) -> Iterator[None]:
        _current.count = self
        try:
            yield
        finally:
            _current.count = None

    def missed(self, where: Callable[[], Missed]) -> Missed:
        """Call before Nova counts, so that a server is never left out."""
        if where not in self._missed:
            self._missed[where] = where()
        return self._missed[where]

    def was_exact(self) -> bool:
        """Whether no server can have been counted both by Nova and by us."""
        if not self._exact:
            return not any(self._missed.values())
        return all(where() == missed for where, missed in self._missed.items())

    def in_cells(self) -> Missed:
        sizes = [*self._builds, *self._changes.values()]
        states = {}
        if self._exact:
            states = changes.states_of(self._context, sizes, self._cells())
            sizes = self._builds + changes.under_way(self._changes, states)
        missed = []
        for size in self._reserved + sizes:
            amounts = _times(size, instances=1, cores=size.cores, ram=size.ram)
            state = states.get(size.instance_uuid)
            if state and state.vm_state != vm_states.SOFT_DELETED:
                amounts -= collections.Counter(
                    instances=1, cores=state.vcpus, ram=state.memory_mb
                )
            missed.append((size.user_id, amounts))
        return missed

    def in_placement(self) -> Missed:
        changing = list(self._changes.values())
        states = {}
        if self._exact:
            states = changes.states_of(self._context, changing)
            changing = changes.under_way(self._changes, states)
        # Servers are counted by their mappings, which the API itself writes.
        missed = [
            (size.user_id, _claim(size) + _times(size, instances=1))
            for size in self._reserved
        ]
        for size in self._builds + changing:
            amounts = _claim(size)
            if self._exact and self._has_claimed(size, states):
                amounts.clear()
            missed.append((size.user_id, amounts))
        return missed

    def _has_claimed(
        self, size: unbuilt.Unbuilt, states: dict[str | None, Any]
    ) -> bool:
        consumers = [size.instance_uuid]
        state = states.get(size.instance_uuid)
        if state and state.action == instance_actions.RESIZE:
            # The server holds its old size until the migration takes that.
            consumers.insert(0, state.migration_uuid)
        return all(
            consumer and allocations.read(self._context, consumer).amounts
            for consumer in consumers
        )

    def _cells(self) -> set[str] | None:
        """Those in which Nova counts; None for all."""
        if not CONF.api.instance_list_per_project_cells:
            return None
        cells = objects.CellMappingList.get_by_project_id(
            self._context, self.project_id
        )
        return {cell.uuid for cell in cells}


def _times(size: unbuilt.Unbuilt, **amounts: int) -> Counter[str]:
    return collections.Counter(
        {name: size.count * amount for name, amount in amounts.items()}
    )


def _claim(size: unbuilt.Unbuilt) -> Counter[str]:
    """Under both the legacy names and those of unified limits."""
    held = collections.Counter(
        size.resources or {'VCPU': size.cores, 'MEMORY_MB': size.ram}
    )
    return _times(
        size,
        cores=held['VCPU'] + held['PCPU'],
        ram=held['MEMORY_MB'],
        **{f'class:{name}': amount for name, amount in held.items()},
    )


def _total(missed: Missed, user_id: str | None = None) -> Counter[str]:
    total: Counter[str] = collections.Counter()
    for owner, amounts in missed:
        if user_id in (None, owner):
            total.update(amounts)
    return total


def _topping_up(add: Callable[..., object]) -> Callable[..., object]:
    """Makes a wrapper for the function in which one way of counting ends."""

    def wrapper(
        stock: Callable[..., object],
        context: nova_context.RequestContext,
        project_id: str,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        ask = functools.partial(stock, context, project_id, *args, **kwargs)
        count = getattr(_current, 'count', None)
        if count is None or count.project_id != project_id:
            return ask()
        return add(count, ask, *args, **kwargs)

    return wrapper


@_topping_up
def add_to_cells(
    count: Count, ask: Callable[[], Any], user_id: str | None = None
) -> Any:
    return _add_by_scope(count.missed(count.in_cells), ask(), user_id)


@_topping_up
def add_to_placement(
    count: Count, ask: Callable[[], Any], user_id: str | None = None
) -> Any:
    return _add_by_scope(count.missed(count.in_placement), ask(), user_id)


def _add_by_scope(
    missed: Missed, usage: dict[str, dict[str, int]], user_id: str | None
) -> dict[str, dict[str, int]]:
    for scope, used in usage.items():
        extra = _total(missed, user_id if scope == 'user' else None)
        for name in used:
            used[name] += extra[name]
    return usage


@_topping_up
def add_to_limits(
    count: Count, ask: Callable[[], dict[str, int]], resource_names: list[str]
) -> dict[str, int]:
    missed = count.missed(count.in_placement)
    extra = _total(missed)
    extra['servers'] = extra['instances']
    if missed and count.unchecked:
        # Left to Nova's recheck, it could have the others refused too.
        extra += _claim(count.unchecked)
    if (
        CONF.workarounds.unified_limits_count_pcpu_as_vcpu
        and 'class:PCPU' not in resource_names
    ):
        extra['class:VCPU'] += extra['class:PCPU']
    return {name: used + extra[name] for name, used in ask().items()}
