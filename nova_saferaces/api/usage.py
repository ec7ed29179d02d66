"""Adds to Nova's counts of a project's usage what they do not yet show."""

from __future__ import annotations

import collections
from collections.abc import Callable
import dataclasses
import functools
from typing import Counter, Dict, List, Tuple

from nova import objects
from nova.compute import instance_actions
from nova.compute import vm_states
from nova.context import RequestContext
from oslo_config import cfg
import sqlalchemy as sa

from nova_saferaces import threads
from nova_saferaces.api import pending
from nova_saferaces.cloud import allocations

CONF = cfg.CONF

#: For each request under way: its user, and the amounts that Nova misses.
Uncounted = List[Tuple[str, Counter[str]]]

#: Amounts by scope (project or user) and resource.
Usage = Dict[str, Dict[str, int]]

#: While there is one, it is added to each of Nova's counts for its project.
current: threads.Current[Correction] = threads.Current()


@dataclasses.dataclass
class Correction:
    """What one check adds to Nova's count, for the requests under way."""

    context: RequestContext
    project_id: str
    #: Read these first, since a reservation ends as soon as the build
    #: request or the change's note exists.
    reserved: list[pending.Size]
    #: Otherwise nothing is looked up, and a server may count twice.
    exact: bool
    #: The request's own size, if Nova's check leaves that out.
    unchecked: pending.Size | None = None

    def __post_init__(self) -> None:
        self._builds = pending.of_build_requests(self.project_id)
        self._changes = pending.read_changes(self.project_id)
        self._uncounted: dict[Callable[[], Uncounted], Uncounted] = {}

    def uncounted(self, read: Callable[[], Uncounted]) -> Uncounted:
        """Call before Nova counts, so that a server is never left out."""
        if read not in self._uncounted:
            self._uncounted[read] = read()
        return self._uncounted[read]

    def was_exact(self) -> bool:
        """Whether no server can have been counted both by Nova and by us."""
        if not self.exact:
            return not any(self._uncounted.values())
        return all(read() == was for read, was in self._uncounted.items())

    def in_cells(self) -> Uncounted:
        sizes = [*self._builds, *self._changes.values()]
        states = {}
        if self.exact:
            states = pending.states_of(self.context, sizes, self._cells())
            sizes = self._builds + pending.changes_under_way(
                self._changes, states
            )
        uncounted = []
        for size in self.reserved + sizes:
            amounts = _times(size, instances=1, cores=size.cores, ram=size.ram)
            state = states.get(size.instance_uuid)
            if state and state.vm_state != vm_states.SOFT_DELETED:
                amounts -= collections.Counter(
                    instances=1, cores=state.vcpus, ram=state.memory_mb
                )
            uncounted.append((size.user_id, amounts))
        return uncounted

    def in_placement(self) -> Uncounted:
        changing = list(self._changes.values())
        states = {}
        if self.exact:
            states = pending.states_of(self.context, changing)
            changing = pending.changes_under_way(self._changes, states)
        # Servers are counted by their mappings, which the API itself writes.
        uncounted = [
            (size.user_id, _claim(size) + _times(size, instances=1))
            for size in self.reserved
        ]
        for size in self._builds + changing:
            amounts = _claim(size)
            if self.exact and self._has_claimed(size, states):
                amounts.clear()
            uncounted.append((size.user_id, amounts))
        return uncounted

    def _has_claimed(
        self, size: pending.Size, states: dict[str | None, sa.Row]
    ) -> bool:
        consumers = [size.instance_uuid]
        state = states.get(size.instance_uuid)
        if state and state.action == instance_actions.RESIZE:
            # The server holds its old size until the migration takes that.
            consumers.insert(0, state.migration_uuid)
        return all(
            consumer and allocations.read(self.context, consumer).amounts
            for consumer in consumers
        )

    def _cells(self) -> set[str] | None:
        """Those in which Nova counts; None for all."""
        if not CONF.api.instance_list_per_project_cells:
            return None
        cells = objects.CellMappingList.get_by_project_id(
            self.context, self.project_id
        )
        return {cell.uuid for cell in cells}


def _times(size: pending.Size, **amounts: int) -> Counter[str]:
    return collections.Counter(
        {name: size.count * amount for name, amount in amounts.items()}
    )


def _claim(size: pending.Size) -> Counter[str]:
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


def _total(uncounted: Uncounted, user_id: str | None = None) -> Counter[str]:
    total: Counter[str] = collections.Counter()
    for owner, amounts in uncounted:
        if user_id in (None, owner):
            total.update(amounts)
    return total


def _add_by_scope(
    source: str,
    stock: Callable[..., Usage],
    context: RequestContext,
    project_id: str,
    user_id: str | None = None,
) -> Usage:
    correction = current.get()
    if not correction or correction.project_id != project_id:
        return stock(context, project_id, user_id)
    uncounted = correction.uncounted(getattr(correction, source))
    usage = stock(context, project_id, user_id)
    for scope, used in usage.items():
        extra = _total(uncounted, user_id if scope == 'user' else None)
        for name in used:
            used[name] += extra[name]
    return usage


add_to_cells = functools.partial(_add_by_scope, 'in_cells')
add_to_placement = functools.partial(_add_by_scope, 'in_placement')


def add_to_limits(
    stock: Callable[..., dict[str, int]],
    context: RequestContext,
    project_id: str,
    resource_names: list[str],
) -> dict[str, int]:
    correction = current.get()
    if not correction or correction.project_id != project_id:
        return stock(context, project_id, resource_names)
    uncounted = correction.uncounted(correction.in_placement)
    extra = _total(uncounted)
    extra['servers'] = extra['instances']
    if uncounted and correction.unchecked:
        # Otherwise Nova's later recheck could refuse the others too.
        extra += _claim(correction.unchecked)
    if (
        CONF.workarounds.unified_limits_count_pcpu_as_vcpu
        and 'class:PCPU' not in resource_names
    ):
        extra['class:VCPU'] += extra['class:PCPU']
    usage = stock(context, project_id, resource_names)
    return {name: used + extra[name] for name, used in usage.items()}
