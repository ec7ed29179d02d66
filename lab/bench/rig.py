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
from lab.bench import auditing
from lab.bench import fleet
from lab.bench import meter
from lab.bench import plan
from lab.bench import pulse
from lab.bench import streams
from lab.bench import tracking
from lab.bench.results import Result
from lab.cloud import Lab
from lab.errors import LabError
from lab.scheduler_rpc import Request
from lab.spec import Spec

SCHEDULERS = {plan.STOCK: 'scheduler-1', plan.PROTECTED: 'scheduler-2'}

# Nova's own values of what the lab changes.
_DEFAULTS = {
    'enabled_filters': 'ComputeFilter,ComputeCapabilitiesFilter,'
    'ImagePropertiesFilter,ServerGroupAntiAffinityFilter,'
    'ServerGroupAffinityFilter',
    'build_failure_weight_multiplier': 1000000,
    'soft_affinity_weight_multiplier': 1,
    'soft_anti_affinity_weight_multiplier': 1,
}
_USUAL_MB = 512
_EXTRA_SPECS = {'hw_rng:allowed': 'True'}
_WARM_UP = plan.Case('Warm-up', requests=2, at_once=2)
_SINGLE = plan.Case('A single boot')
# So many servers are deleted after each round, or they would fill the hosts.
_MANY = 100


class _Call(NamedTuple):
    start: float
    end: float
    #: By server; empty if the request was refused.
    hosts: dict[str, str]

    @property
    def ms(self) -> float:
        return 1000 * (self.end - self.start)


@contextlib.contextmanager
def running(directory: str | os.PathLike[str], hosts: int) -> Iterator[Rig]:
    spec = Spec(
        protected=False,
        only=['scheduler'],
        settings={'filter_scheduler': _DEFAULTS},
    )
    with contextlib.ExitStack() as stack:
        lab = stack.enter_context(Lab.create(directory, spec))
        rig = Rig(lab, stack)
        stack.enter_context(pulse.beating(lab))
        rig.populate(hosts)
        yield rig


class Rig:
    def __init__(self, lab: Lab, stack: contextlib.ExitStack) -> None:
        def closing(thing: Any) -> Any:
            return stack.enter_context(contextlib.closing(thing))

        self.lab = lab
        self.fleet: fleet.Fleet = closing(fleet.Fleet(lab))
        self._fleet_lock = threading.Lock()
        self._schedulers = closing(scheduler_rpc.Schedulers(lab))
        self._fanouts = closing(tracking.Fanouts(lab, self.fleet))
        self._placement = lab.client('placement')
        self._meter = meter.Meter(lab)
        self._unseen_mb = itertools.count(_USUAL_MB + 1)
        self._floor_turn = itertools.count()
        self._rack_turn = itertools.count()
        meter.open_account(lab)
        protected = lab.services[SCHEDULERS[plan.PROTECTED]]
        nova_config.set_protected(lab.site, protected, True)
        # Now, while there are no servers for stock to load.
        self._restart(list(SCHEDULERS.values()), tracks=True)
        # It would load the machine during whichever case was running.
        auditing.hold_back(lab)

    def populate(self, hosts: int) -> None:
        self.fleet.populate(hosts)
        self._fanouts.send_aggregates()
        self._fanouts.send_servers()
        self._wait_until_idle()

    def prepare(self, name: str, contender: str) -> None:
        """Tracking then stays off, or the audit on, if the case has it so."""
        scheduler = SCHEDULERS.get(contender)
        if scheduler and not plan.CASES[name].tracking:
            self._restart([scheduler], tracks=False)
        if plan.CASES[name].beside_audit:
            auditing.begin(self.lab)
        # Two for each worker, which then has its caches and connections.
        for _ in range(2):
            self._round(_WARM_UP, self._sender(contender))

    def measure(self, name: str, contender: str, rounds: int) -> Result:
        case = plan.CASES[name]
        scheduler = SCHEDULERS.get(contender)
        send = self._sender(contender)
        result = Result(len(self.fleet.hosts), name, contender, [], 0, {}, [])
        least_streamed = plan.STREAMED_PER_TURN if case.streams else 0
        before = self._meter.totals(scheduler)
        while rounds > 0 or len(result.streamed_ms) < least_streamed:
            rounds -= 1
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
        after = self._meter.totals(scheduler)
        if case.beside_audit and not auditing.is_running(self.lab):
            raise LabError('The audit ended before the measurement did.')
        if result.refused and not case.streams:
            raise LabError(f'The {contender} scheduler refused a request.')
        self.fleet.delete_guests()
        result.per_request = {
            key: (after[key] - before[key]) / len(result.times_ms)
            for key in after
        }
        return result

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
        """Claim hosts in rotation, with one call."""
        flavor = request.spec.flavor
        resources = {
            'VCPU': flavor.vcpus,
            'MEMORY_MB': flavor.memory_mb,
            'DISK_GB': flavor.root_gb,
        }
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

    def _restart(self, names: Sequence[str], tracks: bool) -> None:
        self.lab.kill(*names)
        for name in names:
            self.lab.override(name, self._settings(tracks))
        self.lab.start(*names)

    def _settings(self, tracks: bool) -> dict[str, dict[str, Any]]:
        return {
            'filter_scheduler': {'track_instance_changes': tracks},
            'api_database': {
                'connection': meter.database_url(self.lab, 'nova_api')
            },
            'database': {
                'connection': meter.database_url(self.lab, 'nova_cell1')
            },
        }

    def _wait_until_idle(self) -> None:
        """Nothing says when a fanout has been handled."""

        def used() -> float:
            return sum(self._meter.cpu_ms(s) for s in SCHEDULERS.values())

        while True:
            before = used()
            time.sleep(1)
            if used() - before < 100:
                return
