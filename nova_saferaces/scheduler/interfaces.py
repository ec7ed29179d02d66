"""Where the driver gets candidates, hosts and their ranking.

Each has a plain implementation that calls Nova, in `candidates` or `hosts`,
and one in `fastpath` that must give the same answers. The host manager picks
between them when it is built.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from nova import objects
from nova.context import RequestContext
from nova.scheduler.host_manager import HostState

from nova_saferaces.scheduler.aggregates import View
from nova_saferaces.scheduler.candidates.source import Search
from nova_saferaces.scheduler.hosts.copies import Draft
from nova_saferaces.scheduler.hosts.copies import Hosts
from nova_saferaces.scheduler.scheduling import Scheduling


class CandidateSource(Protocol):
    def search(
        self,
        scheduling: Scheduling,
        spec: objects.RequestSpec,
        server_count: int,
        aggregates: View | None,
    ) -> Search:
        """Read the claim journal, and only then ask placement.

        In that order, each claim is in at least one of the two answers.
        Nova's request filters change `spec`.
        """


class HostSource(Protocol):
    def read(
        self,
        context: RequestContext,
        spec: objects.RequestSpec,
        search: Search,
        since: float,
        aggregates: View | None,
    ) -> Hosts:
        """The candidates' hosts, as they were at some time after `since`."""

    def host_states(
        self,
        context: RequestContext,
        compute_uuids: Collection[str] | None,
        spec: objects.RequestSpec,
    ) -> Iterable[HostState]:
        """The answer to Nova's `HostManager.get_host_states_by_uuids`."""


class Ranker(Protocol):
    def working_copies(
        self, draft: Draft
    ) -> AbstractContextManager[list[HostState]]:
        """The draft's hosts, which may be changed and used only within."""

    def rank(
        self, spec: objects.RequestSpec, hosts: list[HostState], index: int
    ) -> list[HostState]:
        """Those that pass the filters for server `index`, best first."""

    def consume(
        self,
        spec: objects.RequestSpec,
        chosen: HostState,
        hosts: list[HostState],
    ) -> None:
        """Put the server that `spec` names on `chosen`, one of `hosts`."""
