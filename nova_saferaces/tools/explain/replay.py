"""Takes a request through the scheduler's own steps, short of claiming."""

from __future__ import annotations

from collections.abc import Collection, Iterable
import copy
import dataclasses
import logging

from nova import exception
from nova import objects
from nova.context import RequestContext
from nova.scheduler import weights
from nova.scheduler.filters import BaseHostFilter
from nova.scheduler.filters import HostFilterHandler
from nova.scheduler.host_manager import HostState

from nova_saferaces import errors
from nova_saferaces.claims import request as requests
from nova_saferaces.scheduler.candidates.offers import Candidates
from nova_saferaces.scheduler.dry_run import DryRun
from nova_saferaces.scheduler.host_manager import HostManager
from nova_saferaces.scheduler.hosts.copies import Draft

REQUEST = 'request'
PLACEMENT = 'placement'
_NOT_NAMED = 'the request names another host, or excludes this one'


@dataclasses.dataclass
class Step:
    name: str
    #: Node UUIDs.
    left: set[str]
    #: Why a node that does not get past this step is out.
    reason: str
    #: What a filter said about the nodes that are watched.
    said: dict[str, str] = dataclasses.field(default_factory=dict)


class Replay:
    def __init__(
        self,
        context: RequestContext,
        spec: objects.RequestSpec,
        hosts: HostManager,
        watched: Collection[str],
    ) -> None:
        """`watched` are the nodes whose filters' remarks are wanted."""
        self.steps: list[Step] = []
        self.candidates: Candidates | None = None
        #: Nova's WeighedHosts that have room, best first.
        self.ranked: list[weights.WeighedHost] = []
        #: Each weigher's share of the weight, by node UUID.
        self.shares: dict[str, dict[str, float]] = {}
        self._watched = watched

        self._hosts = hosts
        run = DryRun(
            hosts, requests.Request(context, spec, [spec.instance_uuid])
        )
        self._run(run)
        while not self.ranked and self.candidates:
            if not run.scheduling.widen(self.candidates.cut_at):
                break
            self._run(run)

    def _run(self, run: DryRun) -> None:
        self.steps = []
        try:
            snapshot = run.observe()
        except (errors.RequestRefused, exception.NoValidHost) as refusal:
            self._step(REQUEST, set(), str(refusal))
            return
        self.candidates = snapshot.candidates
        self._step(PLACEMENT, set(snapshot.candidates.by_provider), '')
        self._step(
            'cells',
            set(snapshot.usable),
            'its cell is disabled, or it has no compute service',
        )
        if self._hosts.switches.exhaustive_search:
            snapshot.drop_unmapped([h.host for h in snapshot.usable.values()])
            self._step(
                'host mappings',
                set(snapshot.usable),
                'it is not mapped to its cell; run "nova-manage cell_v2 '
                'discover_hosts"',
            )
        draft = snapshot.draft()
        if snapshot.in_flight:
            self._step(
                'claims in flight',
                set(draft.offered),
                'claims that are on their way take its room',
            )
        self._weigh(self._filter(draft), draft)

    def _filter(self, draft: Draft) -> list[HostState]:
        handler = _FilterHandler(self._watched)
        self._hosts.filter_handler = handler
        passed = list(
            self._hosts.get_filtered_hosts(
                list(map(draft.copy_of, draft.offered)), draft.spec
            )
            or ()
        )
        if handler.given is None:
            self._step('forced host', _uuids(passed), _NOT_NAMED)
        elif handler.given != set(draft.offered):
            self._step('requested host', handler.given, _NOT_NAMED)
        self.steps += handler.steps
        return passed

    def _weigh(self, hosts: list[HostState], draft: Draft) -> None:
        if not hosts:
            return
        self._hosts.weight_handler = handler = weights.HostWeightHandler()
        self.ranked = [
            weighed
            for weighed in self._hosts.get_weighed_hosts(hosts, draft.spec)
            if draft.room.first_fit(weighed.obj.allocation_candidates)
        ]
        if len(self.ranked) < len(hosts):
            self._step(
                'room',
                _uuids(weighed.obj for weighed in self.ranked),
                'none of the candidates that the filters left it has room',
            )
        self.shares = {host.uuid: {} for host in hosts}
        for weigher in self._hosts.weighers:
            for each in handler.get_weighed_objects(
                [weigher], hosts, draft.spec
            ):
                if each.weight:
                    shares = self.shares[each.obj.uuid]
                    shares[type(weigher).__name__] = round(each.weight, 3)

    def _step(self, name: str, left: set[str], reason: str) -> None:
        self.steps.append(Step(name, left, reason))


class _FilterHandler(HostFilterHandler):
    """Has Nova run its filters one at a time."""

    def __init__(self, watched: Collection[str]) -> None:
        self._watched = watched
        #: The nodes that reached the filters, unless Nova skipped them.
        self.given: set[str] | None = None
        self.steps: list[Step] = []

    def get_filtered_objects(
        self,
        filters: Iterable[BaseHostFilter],
        objs: Iterable[HostState],
        spec_obj: objects.RequestSpec,
        index: int = 0,
    ) -> list[HostState]:
        hosts = list(objs)
        self.given = _uuids(hosts)
        for each in filters:
            if not hosts:
                break
            name = type(each).__name__
            said = {
                host.uuid: _remarks(each, host, spec_obj)
                for host in hosts
                if host.uuid in self._watched
            }
            passed = super().get_filtered_objects(
                [each], hosts, spec_obj, index
            )
            hosts = list(passed or ())
            self.steps.append(
                Step(name, _uuids(hosts), f'{name} rejects it', said)
            )
        return hosts


def _uuids(hosts: Iterable[HostState]) -> set[str]:
    return {host.uuid for host in hosts}


def _remarks(
    host_filter: BaseHostFilter, host: HostState, spec: objects.RequestSpec
) -> str:
    """Filters give their reasons only to the debug log."""
    heard = ['']

    def take(record: logging.LogRecord) -> bool:
        heard.append(record.getMessage())
        return False

    twin, spec = copy.deepcopy(host), spec.obj_clone()
    logger = logging.getLogger(type(host_filter).__module__)
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addFilter(take)
    try:
        list(host_filter.filter_all([twin], spec) or ())
    finally:
        logger.removeFilter(take)
        logger.setLevel(level)
    return ' '.join(heard[-1].split())
