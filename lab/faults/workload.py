"""Choose what to ask of the cloud next, and keep several requests going."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
import contextlib
import functools
import itertools
import logging
import random
import threading
import time
from typing import Any, Callable

from keystoneauth1 import exceptions as ks_exceptions

from lab.faults import stage as staging
from lab.faults.checker import allocations
from lab.faults.history import History
from lab.faults.history import Operation
from lab.faults.host_failures import HostFailures
from lab.faults.operations import Operations
from lab.faults.snapshot import Server
from lab.faults.watcher import Watcher

LOG = logging.getLogger(__name__)

Job = Callable[[], object]

# Requests under way at which no more are started. One that has taken longer
# than PATIENCE seconds no longer counts, so stuck ones do not end the load.
CONCURRENCY = 6
PATIENCE = 10.0
PAUSE = 0.25
MOST_JOBS = 20_000
# Sound servers at rest above which the workload boots no more.
POPULATION = 24
# How likely each action is, if some server is in a state for it.
ACTIONS = {
    'migrate': 4,
    'grow': 3,
    'shrink': 3,
    'confirm': 4,
    'revert': 4,
    'live-migrate': 3,
    'shelve': 3,
    'offload': 6,
    'unshelve': 6,
    'soft-delete': 2,
    'delete': 3,
}
LITTERED_ACTIONS = {**ACTIONS, 'delete': 8}
# The states in which a server is only deleted.
USELESS = ('error', 'soft-delete')


class Workload:
    def __init__(
        self,
        stage: staging.Stage,
        watcher: Watcher,
        history: History,
        hosts: HostFailures,
    ) -> None:
        self._stage = stage
        self._watcher = watcher
        self._history = history
        self._operations = Operations(stage.admin, watcher, history)
        self._random = random.Random(f'workload {history.seed}')
        self._numbers = itertools.count(1)
        self._jobs: dict[threading.Thread, float] = {}
        self._stopping = threading.Event()
        self._taken: set[str] = set()
        self._hosts = hosts
        self.errors: list[Exception] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Start requests for the length of a with block."""
        self._stopping.clear()
        threads = [
            self._spawn(self._dispatch),
            self._spawn(functools.partial(self._hosts.run, self._stopping)),
        ]
        try:
            yield
        finally:
            self._stopping.set()
            for thread in threads:
                thread.join()

    def populate(self) -> None:
        """Boot servers to act on, since few boots succeed under faults."""
        # A few at a time, to stay well within the short RPC timeout.
        for _ in range(POPULATION // 5):
            self._boot(count=5)

    def under_way(self) -> int:
        return sum(
            thread.is_alive() and time.time() - started < PATIENCE
            for thread, started in list(self._jobs.items())
        )

    def _dispatch(self) -> None:
        scenes = {
            self._boot_one: 4,
            self._boot_several: 3,
            self._boot_and_delete: 1,
            self._boot_group: 1,
            self._boot_against_quota: 1,
            self._act: 45,
            self._change_pool: 2,
            self._race_for_zones: 1,
        }
        while len(self._jobs) < MOST_JOBS and not self._stopping.wait(PAUSE):
            self._start(self._evacuate())
            if self.under_way() < CONCURRENCY:
                [scene] = self._random.choices(
                    list(scenes), list(scenes.values())
                )
                self._start(scene())

    def _start(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._jobs[self._spawn(job)] = time.time()

    def _spawn(self, job: Job) -> threading.Thread:
        def guarded() -> None:
            try:
                job()
            except Exception as error:
                LOG.exception('The workload itself failed')
                self.errors.append(error)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    # Servers

    def _at_rest(self) -> list[Server]:
        """The servers to work on. Damaged ones are kept as evidence."""
        snapshot = self._watcher.latest
        damaged = {found.subject for found in allocations.check(snapshot)}
        last = {op.server: op for op in list(self._history.operations)}
        return [
            server
            for server in sorted(snapshot.servers, key=lambda s: s.name)
            if server.uuid in last
            and last[server.uuid].ended is not None
            and server.uuid not in snapshot.busy | self._taken | damaged
        ]

    def _crowded(self) -> bool:
        sound = [s for s in self._at_rest() if self._is_movable(s)]
        return len(sound) >= POPULATION

    def _is_movable(self, server: Server) -> bool:
        return not (
            server.vm_state in USELESS or server.host in self._hosts.down
        )

    def _boot(self, kind: str = 'boot', **fields: Any) -> None:
        op = Operation(kind, time.time(), **fields)
        body: dict[str, Any] = {
            'server': {
                'name': f'server{next(self._numbers):05}',
                'imageRef': self._stage.image,
                'flavorRef': 'small',
                'networks': 'none',
                'min_count': op.count,
            }
        }
        if op.group:
            body['os:scheduler_hints'] = {'group': op.group}
        client = self._stage.limited.get(op.project or '', self._stage.admin)
        self._operations.boot(op, body, client)

    def _boot_one(self) -> list[Job]:
        return self._act() if self._crowded() else [self._boot]

    def _boot_several(self) -> list[Job]:
        boot = functools.partial(self._boot, count=self._random.randint(2, 4))
        return self._act() if self._crowded() else [boot]

    def _boot_and_delete(self) -> list[Job]:
        return [functools.partial(self._boot, 'boot-and-delete')]

    def _boot_group(self) -> list[Job]:
        if self._crowded():
            return self._act()
        policy = self._random.choice(['affinity', 'anti-affinity'])
        body = {'server_group': {'name': policy, 'policy': policy}}
        try:
            made = self._stage.admin.post('/os-server-groups', json=body)
        except ks_exceptions.ClientException:
            return []
        group = made.json()['server_group']['id']
        return [functools.partial(self._boot, group=group, policy=policy)] * 4

    def _boot_against_quota(self) -> list[Job]:
        if self._crowded():
            return self._act()
        used = collections.Counter(
            op.project
            for op in list(self._history.operations)
            if op.server in self._watcher.latest.by_uuid
        )
        project = min(staging.PROJECTS, key=lambda name: used[name])
        boot = functools.partial(
            self._boot, project=project, quota=staging.QUOTA
        )
        return [boot] * (staging.QUOTA + 2)

    def _act(self) -> list[Job]:
        able = collections.defaultdict(list)
        for server in self._at_rest():
            for kind in self._actions_for(server):
                able[kind].append(server)
        if not able:
            return []
        littered = len(able.get('delete', ())) > 2 * POPULATION
        weights = LITTERED_ACTIONS if littered else ACTIONS
        [kind] = self._random.choices(list(able), [weights[k] for k in able])
        useless = [s for s in able[kind] if s.vm_state in USELESS]
        return [self._job(kind, self._random.choice(useless or able[kind]))]

    def _evacuate(self) -> list[Job]:
        stranded = self._hosts.stranded
        if not stranded:
            return []
        uuid = stranded.pop()
        return [
            self._job('evacuate', server)
            for server in self._at_rest()
            if server.uuid == uuid and server.host in self._hosts.down
        ]

    def _job(self, kind: str, server: Server) -> Job:
        self._taken.add(server.uuid)

        def job() -> None:
            self._operations.act(kind, server)
            self._taken.discard(server.uuid)

        return job

    def _actions_for(self, server: Server) -> list[str]:
        down = self._hosts.down
        if server.host in down:
            return []
        if server.vm_state in USELESS:
            return ['delete']
        if server.vm_state == 'shelved':
            return ['offload']
        if server.vm_state == 'shelved_offloaded':
            return ['unshelve', 'delete']
        if server.vm_state == 'resized':
            moves = self._watcher.latest.moves_of(server.uuid)
            stranded = any(move.source in down for move in moves[-1:])
            return [] if stranded else ['confirm', 'revert']
        resize = 'grow' if server.resources['VCPU'] == 1 else 'shrink'
        actions = ['migrate', resize, 'shelve', 'soft-delete', 'delete']
        if server.vm_state == 'active':
            actions.append('live-migrate')
        return actions

    # Aggregates

    def _members(self, name: str) -> list[str]:
        aggregates = self._watcher.latest.aggregates
        return next(each.hosts for each in aggregates if each.name == name)

    def _change(self, kind: str, name: str, action: str, **fields: Any) -> Job:
        return functools.partial(
            self._operations.change_aggregate,
            kind,
            name,
            self._stage.aggregate_ids[name],
            {action: fields},
        )

    def _change_pool(self) -> list[Job]:
        pool = self._random.choice(staging.POOLS)
        jobs = [
            self._change('remove-host', pool, 'remove_host', host=host)
            if host in self._members(pool)
            else self._change('add-host', pool, 'add_host', host=host)
            for host in self._random.sample(self._stage.hosts, 3)
        ]
        for key in 'size', 'speed':
            metadata = {key: f'v{next(self._numbers)}'}
            jobs.append(
                self._change(
                    'set-metadata', pool, 'set_metadata', metadata=metadata
                )
            )
        return jobs

    def _race_for_zones(self) -> list[Job]:
        host = self._random.choice(self._stage.zone_hosts)
        return [
            self._change('leave-zone', zone, 'remove_host', host=host)
            for zone in staging.ZONES
            if host in self._members(zone)
        ] or [
            self._change('join-zone', zone, 'add_host', host=host)
            for zone in staging.ZONES
        ]
