"""A stock and a protected scheduler on one lab, and how each is timed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
import contextlib
import functools
import itertools
import os
import threading
import time
from typing import Any, NamedTuple

from nova import exception
from nova import objects

from lab import nova_config
from lab import scheduler_rpc
from lab import waiting
from lab.bench import auditing
from lab.bench import fleet
from lab.bench import meter
from lab.bench import plan
from lab.bench import pulse
from lab.bench import streams
from lab.bench import tracking
from lab.bench import traffic
from lab.bench.results import Result
from lab.cloud import Lab
from lab.errors import LabError
from lab.scheduler_rpc import Request
from lab.spec import Spec

SCHEDULERS = {plan.STOCK: 'scheduler-1', plan.PROTECTED: 'scheduler-2'}

# Nova's own values of what the lab changes.
_FILTERS = (
    'ComputeFilter,ComputeCapabilitiesFilter,ImagePropertiesFilter,'
    'ServerGroupAntiAffinityFilter,ServerGroupAffinityFilter'
)
_DEFAULTS: dict[str, object] = {
    'build_failure_weight_multiplier': 1000000,
    'soft_affinity_weight_multiplier': 1,
    'soft_anti_affinity_weight_multiplier': 1,
}
_SITE = 'lab.bench.site_plugins'
_EXTRA_FILTERS = {
    plan.USUAL: '',
    plan.SITE: ',SiteFilter',
    plan.DEVICES: ',NUMATopologyFilter,PciPassthroughFilter',
}
_USUAL_MB = 512
_EXTRA_SPECS = {'hw_rng:allowed': 'True'}
_WARM_UP = plan.Case('Warm-up', requests=2, at_once=2)
_SINGLE = plan.Case('A single boot')
# So many servers are deleted after each round, or they would fill the hosts.
_MANY = 100
# Enough for both workers to meet the hosts of every zone.
_WARM_UP_TRAFFIC = 24
_IDLE_WORKERS = 8
_IDLE_SECONDS = 90


class _Call(NamedTuple):
    start: float
    end: float
    #: By server; empty if the request was refused.
    hosts: dict[str, str]

    @property
    def ms(self) -> float:
        return 1000 * (self.end - self.start)


@contextlib.contextmanager
def running(
    directory: str | os.PathLike[str], hosts: int, kind: str
) -> Iterator[Rig]:
    settings = dict(_DEFAULTS)
    settings['enabled_filters'] = f'{_FILTERS}{_EXTRA_FILTERS[kind]}'
    if kind == plan.SITE:
        settings['available_filters'] = f'{_SITE}.all_filters'
        settings['weight_classes'] = (
            f'nova.scheduler.weights.all_weighers,{_SITE}.SiteWeigher'
        )
    spec = Spec(
        protected=False,
        only=['scheduler'],
        settings={'filter_scheduler': settings},
    )
    with contextlib.ExitStack() as stack:
        lab = stack.enter_context(Lab.create(directory, spec))
        rig = Rig(lab, stack, kind == plan.DEVICES)
        stack.enter_context(pulse.beating(lab))
        rig.populate(hosts)
        yield rig


class Rig:
    def __init__(
        self, lab: Lab, stack: contextlib.ExitStack, has_devices: bool
    ) -> None:
        def closing(thing: Any) -> Any:
            return stack.enter_context(contextlib.closing(thing))

        self.lab = lab
        self.fleet: fleet.Fleet = closing(fleet.Fleet(lab, has_devices))
        self._fleet_lock = threading.Lock()
        self._schedulers = closing(scheduler_rpc.Schedulers(lab))
        self._fanouts = closing(tracking.Fanouts(lab, self.fleet))
        self._placement = lab.client('placement')
        self._meter = meter.Meter(lab)
        self._unseen_mb = itertools.count(_USUAL_MB + 1)
        self._floor_turn = itertools.count()
        self._rack_turn = itertools.count()
        self._traffic_of: dict[str, traffic.Traffic] = {}
        meter.open_account(lab)
        protected = lab.services[SCHEDULERS[plan.PROTECTED]]
        nova_config.set_protected(lab.site, protected, True)
        # Now, while there are no servers for stock to load.
        self._restart(list(SCHEDULERS.values()), tracks=True)
        # It would load the machine during whichever case was running.
        auditing.hold_back(lab)

    def populate(self, hosts: int) -> None:
        self.fleet.populate(hosts)
        self._group = self.fleet.add_group()
        self._fanouts.send_aggregates()
        self._fanouts.send_servers()
        self._wait_until_idle()

    def prepare(self, name: str, contender: str) -> None:
        """Tracking then stays off, or the audit on, if the case has it so."""
        case, scheduler = plan.CASES[name], SCHEDULERS.get(contender)
        send = self._sender(contender)
        if scheduler and not case.tracking:
            self._restart([scheduler], tracks=False)
        if case.beside_audit:
            auditing.begin(self.lab)
        # Two for each worker, which then has its caches and connections.
        for _ in range(2 * case.warms_up):
            self._round(_WARM_UP, send)
        if contender == plan.PROTECTED and not case.beside_audit:
            self._wait_until_idle()  # It reads the providers.
        if case.traffic == 'everyday' and scheduler:
            self._traffic = traffic.Traffic(case.traffic, seed=1)
            is_large = len(self.fleet.hosts) > 1000
            for _ in range(_WARM_UP_TRAFFIC if is_large else 2):
                self._round(case, send)
        self.fleet.delete_guests()
        self._traffic_of[contender] = traffic.Traffic(
            case.traffic or '', seed=0
        )

    def measure(self, name: str, contender: str, rounds: int) -> Result:
        if name == 'idle':
            return self._measure_idle()
        case = plan.CASES[name]
        scheduler = SCHEDULERS.get(contender)
        self._traffic = self._traffic_of[contender]
        send = self._sender(contender)
        result = Result(len(self.fleet.hosts), name, contender, [], 0, {}, [])
        least_streamed = plan.STREAMED_PER_TURN if case.streams else 0
        before = self._meter.totals(scheduler)
        while rounds > 0 or len(result.streamed_ms) < least_streamed:
            rounds -= 1
            time.sleep(case.pause)
            single = functools.partial(self._round, _SINGLE, send)
            with streams.flowing(case.streams, single) as streamed:
                own = self._round(case, send)
            start = min(call.start for call in own)
            end = max(call.end for call in own)
            beside = [c for c in streamed if c.end > start and c.start < end]
            result.times_ms += [call.ms for call in own]
            result.busy_ms += 1000 * (end - start)
            result.streamed_ms += [call.ms for call in beside]
            result.refused += sum(not call.hosts for call in own + streamed)
            if scheduler:
                result.worker_mb.append(self._meter.worker_mb(scheduler))
            if case.requests * case.servers >= _MANY:
                self.fleet.delete_guests()
            elif case.traffic and rounds % 2:
                self.fleet.delete_guests(1)
        after = self._meter.totals(scheduler)
        if case.beside_audit and not auditing.is_running(self.lab):
            raise LabError('The audit ended before the measurement did.')
        expected = len(result.times_ms) * case.is_refused
        if result.refused != expected and not case.streams:
            raise LabError(
                f'The {contender} scheduler refused {result.refused} requests '
                f'and not {expected}.'
            )
        self.fleet.delete_guests()
        result.per_request = {
            key: (after[key] - before[key]) / len(result.times_ms)
            for key in after
        }
        return result

    def _measure_idle(self) -> Result:
        """What the workers add to the load of placement and the database."""

        def share_of_a_core(seconds: float) -> float:
            before = sum(map(self._meter.cpu_ms, ('placement', 'mariadb')))
            time.sleep(seconds)
            after = sum(map(self._meter.cpu_ms, ('placement', 'mariadb')))
            return (after - before) / (1000 * seconds)

        scheduler = SCHEDULERS[plan.PROTECTED]
        self.lab.kill(*SCHEDULERS.values())
        without = share_of_a_core(_IDLE_SECONDS / 3)
        self._restart([scheduler], tracks=True, workers=_IDLE_WORKERS)
        for _ in range(_IDLE_WORKERS):
            self._round(_WARM_UP, self._sender(plan.PROTECTED))
            self._wait_until_idle()
        used = {'idle_share': share_of_a_core(_IDLE_SECONDS) - without}
        self.fleet.delete_guests()
        hosts, ms = len(self.fleet.hosts), 1000 * _IDLE_SECONDS
        return Result(hosts, 'idle', plan.PROTECTED, [ms], ms, used, [])

    def _round(
        self,
        case: plan.Case,
        send: Callable[[Request], list[str]],
    ) -> list[_Call]:
        size = next(self._unseen_mb) if case.new_shapes else _USUAL_MB
        requests = [
            scheduler_rpc.new_request(case.servers, size, _EXTRA_SPECS)
            for _ in range(case.requests)
        ]
        if case.traffic:
            requests = [self._traffic.request(self._group)]
            pulse.skip_a_minute(self.lab)
        if case.roams:
            racks = fleet.three_racks(next(self._rack_turn))
            for request in requests:
                request.spec.requested_destination = objects.Destination()
                request.spec.requested_destination.require_aggregates(racks)
        servers = [uuid for request in requests for uuid in request.servers]
        with self._fleet_lock:
            self.fleet.expect(servers)

        def timed(request: Request) -> _Call:
            start = time.perf_counter()
            hosts = dict(zip(request.servers, send(request)))
            return _Call(start, time.perf_counter(), hosts)

        with futures.ThreadPoolExecutor(case.at_once) as pool:
            calls = list(pool.map(timed, requests))
        placed = dict(pair for call in calls for pair in call.hosts.items())
        if len(placed) != case.servers * sum(bool(c.hosts) for c in calls):
            raise LabError('An answer leaves out some of the servers.')
        with self._fleet_lock:
            if sorted(self.fleet.claims(servers)) != sorted(placed.items()):
                raise LabError("The answers do not match placement's claims.")
            if placed:
                self.fleet.build(placed, requests[0].spec.flavor)
        return calls

    def _sender(self, contender: str) -> Callable[[Request], list[str]]:
        if contender == plan.FLOOR:
            return self._write_only
        return functools.partial(self._select, SCHEDULERS[contender])

    def _select(self, scheduler: str, request: Request) -> list[str]:
        try:
            answer = self._schedulers.select(request, scheduler)
        except exception.NoValidHost:
            return []
        return [selections[0].service_host for selections in answer]

    def _write_only(self, request: Request) -> list[str]:
        """Claim hosts in rotation, with one call and amounts that fit."""
        resources = {'VCPU': 1, 'MEMORY_MB': _USUAL_MB, 'DISK_GB': 1}
        everyone = self.fleet.hosts
        hosts = [
            everyone[next(self._floor_turn) % len(everyone)]
            for _ in request.servers
        ]
        body = {
            server: {
                'allocations': {host.uuid: {'resources': resources}},
                'project_id': request.context.project_id,
                'user_id': request.context.user_id,
                'consumer_generation': None,
            }
            for server, host in zip(request.servers, hosts)
        }
        self._placement.post('/allocations', json=body, microversion='1.28')
        return [host.name for host in hosts]

    def _restart(
        self, names: Sequence[str], tracks: bool, workers: int = 2
    ) -> None:
        self.lab.kill(*names)
        for name in names:
            self.lab.override(name, self._settings(tracks, workers))
        self.lab.start(*names)

    def _settings(
        self, tracks: bool, workers: int
    ) -> dict[str, dict[str, Any]]:
        return {
            'scheduler': {'workers': workers},
            'filter_scheduler': {'track_instance_changes': tracks},
            'api_database': {
                'connection': meter.database_url(self.lab, 'nova_api')
            },
            'database': {
                'connection': meter.database_url(self.lab, 'nova_cell1')
            },
        }

    def _wait_until_idle(self) -> None:
        """Nothing says when a fanout, or the provider index, is done."""

        def used() -> float:
            names = 'placement', *SCHEDULERS.values()
            return sum(map(self._meter.cpu_ms, names))

        def is_idle() -> bool:
            before = used()
            time.sleep(2)
            return used() - before < 200

        waiting.until(is_idle, 'the schedulers to be idle', 900, interval=0)
