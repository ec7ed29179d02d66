"""Chooses and claims hosts for a request, once, however often it comes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
import contextlib

from nova import objects
from nova.context import RequestContext
from oslo_config import cfg
from oslo_log import log as logging

from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.claims import groups
from nova_saferaces.claims import request as requests
from nova_saferaces.db import leases
from nova_saferaces.scheduler import outcome
from nova_saferaces.scheduler.manager import SchedulerManager
from nova_saferaces.scheduler.phases import answer
from nova_saferaces.scheduler.phases import commit
from nova_saferaces.scheduler.phases import decide
from nova_saferaces.scheduler.phases import existing_claims
from nova_saferaces.scheduler.phases import observe
from nova_saferaces.scheduler.scheduling import Scheduling

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_WORTH_ANOTHER_ATTEMPT = (
    errors.StartOver,
    errors.ConcurrentChange,
    errors.WriteRefused,
    errors.PlacementUnavailable,
)


class Driver:
    """One per scheduler worker. A site may subclass it."""

    def __init__(self, manager: SchedulerManager) -> None:
        self.manager = manager
        self.host_manager = manager.host_manager

    def _assemble(self) -> None:
        """Runs after a subclass's constructor, which may add filters."""
        manager, hosts = self.manager, self.host_manager
        hosts.notice_added_plugins()
        self._finder = existing_claims.Finder(hosts.switches)
        self._observer = observe.Observer(hosts)
        self._decider = decide.Decider(hosts, hosts.ranker_class(manager))

    def select_destinations(
        self,
        context: RequestContext,
        spec: objects.RequestSpec,
        instance_uuids: Sequence[str],
        return_alternates: bool,
    ) -> answer.Selections:
        """Each server's Selections, the claimed one first, or NoValidHost."""
        request = requests.Request(context, spec, instance_uuids)
        alternates = (
            CONF.scheduler.max_attempts - 1 if return_alternates else 0
        )
        scheduling = self._observer.begin(request, alternates)
        with metrics.phase('total'), outcome.of_driver(scheduling) as result:
            result.selections = selections = self._with_request_lease(
                scheduling
            )
        self._notify_start(scheduling, spec)
        self.manager._notify(context, scheduling.notified_spec, 'end')
        return selections

    def _attempt(self, scheduling: Scheduling) -> answer.Selections:
        """Runs under the request's lease. Any phase may raise StartOver."""
        # An earlier copy of the request, or attempt, may have claimed already.
        with metrics.phase('recall'):
            servers = self._finder.find(scheduling)
        unplaced = {u: each for u, each in servers.items() if each.needs_host}
        if unplaced:
            # Read other requests' claims, the candidates and their hosts.
            with metrics.phase('observe'):
                snapshot = self._observer.observe(scheduling, unplaced)
            if snapshot.candidates.summaries:
                self._notify_start(scheduling, snapshot.spec)
            # Filter and weigh, and write the choice to the claim journal.
            with metrics.phase('decide'):
                entries = self._decider.decide(scheduling, unplaced, snapshot)
            # Write it to placement, and check that it may stay.
            with metrics.phase('commit'):
                commit.claim(scheduling, unplaced, entries)
                commit.check_group(scheduling, snapshot.members)
                commit.confirm(scheduling)
        else:
            # Without the lease, these may be a copy's unconfirmed claims.
            scheduling.held_leases[0].check()
            commit.confirm(scheduling)
            if scheduling.notified_spec is None:  # Another copy chose them.
                metrics.count(metrics.DUPLICATE_ABSORBED)
        return answer.selections(scheduling, servers, self.host_manager)

    def _with_request_lease(self, scheduling: Scheduling) -> answer.Selections:
        """The request's lease keeps its duplicates out meanwhile."""
        while True:
            try:
                with leases.hold(scheduling.request.lease_name) as lease:
                    with _all_or_nothing(scheduling):
                        return self._attempt_until_done(lease, scheduling)
            except errors.LeaseLost as why:
                scheduling.start_over(why)

    def _attempt_until_done(
        self, lease: leases.Lease, scheduling: Scheduling
    ) -> answer.Selections:
        while True:
            try:
                with groups.lease(scheduling.group) as group_lease:
                    scheduling.held_leases = [lease, *group_lease]
                    return self._attempt(scheduling)
            except _WORTH_ANOTHER_ATTEMPT as why:
                scheduling.start_over(why)

    def _notify_start(
        self, scheduling: Scheduling, spec: objects.RequestSpec
    ) -> None:
        if scheduling.notified_spec is None:
            scheduling.notified_spec = spec
            self.manager._notify(scheduling.request.context, spec, 'start')


@contextlib.contextmanager
def _all_or_nothing(scheduling: Scheduling) -> Iterator[None]:
    try:
        yield
    except errors.LeaseLost:
        scheduling.unconfirmed = []  # The lease's next holder judges them.
        raise
    except Exception:
        try:
            scheduling.undo_claims()
        except Exception as error:
            LOG.warning('Claims are left to the sweep: %r', error)
        raise
