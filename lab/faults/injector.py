"""Carry out a plan of faults on the lab. Faults overlap."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import logging
import random
import signal
import time

import pymysql

from lab import processes
from lab.cloud import Lab
from lab.errors import LabError
from lab.faults import cluster
from lab.faults import restarts
from lab.faults import settings
from lab.faults.history import Fault
from lab.faults.history import History
from lab.faults.message_proxy import MessageProxy
from lab.faults.placement_proxy import PlacementProxy
from lab.faults.plan import Step
from lab.faults.proxy import Proxy
from lab.services import CONTROL_KINDS

LOG = logging.getLogger(__name__)

SERVERS = {'broker': 'rabbitmq', 'database': 'mariadb'}
# How often a kill takes a whole service and not one of its workers.
WHOLE_SERVICE = 0.25
# Seconds to wait for a lease holder, a call or a message to strike.
AMBUSH = 20.0
HOST_AMBUSH = 5.0
RESPAWN = 60.0
# Only those that guard a request, and no announcement of a service.
HOLDERS = """
SELECT name, owner FROM saferaces_leases
WHERE name NOT REGEXP '^(api:|audit|scheduler:|recovery|sweep|gauge:)'"""
# Not a host that is forced down: it is being evacuated.
HOSTS = """
SELECT host, host IN (
  SELECT host FROM instance_actions_events
  WHERE event LIKE 'compute%' AND finish_time IS NULL
    AND start_time > UTC_TIMESTAMP() - INTERVAL 3 SECOND) AS at_work
FROM services WHERE topic = 'compute' AND NOT forced_down ORDER BY host"""


class Injector:
    def __init__(
        self,
        lab: Lab,
        history: History,
        placement: PlacementProxy,
        messages: MessageProxy,
    ) -> None:
        self._lab = lab
        self._history = history
        self._placement = placement
        self._messages = messages
        self._turns = restarts.TURNS
        self._cluster = cluster.Cluster(lab)

    def run(self, steps: list[Step]) -> None:
        pool = concurrent.futures.ThreadPoolExecutor(len(steps) or 1)
        try:
            futures: list[concurrent.futures.Future[None]] = []
            for step in steps:
                if step.after_calm:
                    self._await_calm(futures)
                time.sleep(step.delay)
                futures.append(pool.submit(self._inject, step))
            self._await_calm(futures)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _await_calm(
        self, futures: list[concurrent.futures.Future[None]]
    ) -> None:
        for future in futures:
            future.result()
        for name in self._lab.names('placement', *CONTROL_KINDS):
            with self._turns[name]:
                self._revive(name)

    def _revive(self, name: str) -> None:
        """As a supervisor would: one that starts in an outage may give up."""
        workers = self._lab.services[name].workers
        if len(self._lab.worker_pids(name)) < workers:
            fault = self._begin('kill', self._lab.services[name].kind, name)
            restarts.restart(self._lab, name)
            fault.ended = time.time()

    def _inject(self, step: Step) -> None:
        if step.role in SERVERS:
            self._restart(step)
        elif step.role == 'cluster':
            self._strike_cluster(step)
        elif step.role == 'compute':
            self._strike_host(step)
        elif step.role == 'operation':
            self._strike_cast(step)
        elif step.role == 'placement' and step.kind not in ('kill', 'stop'):
            self._tamper(step, self._placement)
        elif step.role == 'messages':
            self._tamper(step, self._messages)
        elif step.role == 'holder':
            self._strike_holder(step)
        else:
            self._strike_any(step, step.role)

    def _begin(self, kind: str, role: str, detail: str = '') -> Fault:
        fault = Fault(kind, time.time(), role=role, detail=detail)
        self._history.faults.append(fault)
        number = len(self._history.faults)
        LOG.info('Fault %d: %s %s %s', number, kind, role, detail)
        return fault

    def _restart(self, step: Step) -> None:
        name = SERVERS[step.role]
        with self._turns[name]:
            fault = self._begin(step.kind, step.role)
            self._lab.kill(name)
            fault.hits = 1
            self._lab.start(name)
            if step.role == 'broker':
                self._await_consumers()
            fault.ended = time.time()

    def _strike_cluster(self, step: Step) -> None:
        with self._turns['cluster']:
            begin = functools.partial(self._begin, step.kind, step.role)
            fault = self._cluster.strike(step, begin)
            fault.hits, fault.ended = 1, time.time()
            # Or those that waited for their turn would leave it no rest.
            time.sleep(step.delay)

    def _await_consumers(self) -> None:
        """Until its consumer has made a queue anew, casts to it vanish."""
        deadline = time.time() + RESPAWN
        for name in self._lab.names('compute', 'conductor', 'scheduler'):
            while not self._lab.is_ready(name) and time.time() < deadline:
                time.sleep(0.5)

    def _tamper(self, step: Step, proxy: Proxy) -> None:
        with self._turns[f'{step.role} proxy']:
            fault = self._begin(step.kind, step.role)
            with proxy.inflicting(fault):
                time.sleep(step.seconds)
                self._await_hit(fault)
            fault.ended = time.time()

    def _strike_cast(self, step: Step) -> None:
        fault = self._begin(step.kind, step.role)
        with self._messages.casts.inflicting(fault):
            self._await_hit(fault)
        fault.ended = time.time()

    def _await_hit(self, fault: Fault) -> None:
        while not fault.hits and time.time() < fault.started + AMBUSH:
            time.sleep(0.1)

    def _strike_host(self, step: Step) -> None:
        name, at_work = self._choose_host(random.Random(step.seed))
        with self._turns[name]:
            detail = f'{name} at work' if at_work else name
            fault = self._begin(step.kind, step.role, detail)
            fault.hits = 1
            if step.kind == 'kill':
                restarts.restart(self._lab, name)
            else:
                self._lab.signal(name, signal.SIGSTOP)
                time.sleep(step.seconds)
                self._lab.signal(name, signal.SIGCONT)
            fault.ended = time.time()

    def _choose_host(self, rng: random.Random) -> tuple[str, bool]:
        """One that is in a handler, if any comes to be soon."""
        names = self._lab.names('compute')
        deadline = time.time() + HOST_AMBUSH
        while time.time() < deadline:
            with contextlib.suppress(pymysql.MySQLError):
                rows = [
                    row
                    for row in self._lab.sql('nova_cell1', HOSTS)
                    if not self._turns[row['host']].locked()
                ]
                if at_work := [row['host'] for row in rows if row['at_work']]:
                    return rng.choice(at_work), True
                names = [row['host'] for row in rows] or names
            time.sleep(0.1)
        return rng.choice(names), False

    def _strike_any(self, step: Step, role: str) -> None:
        rng = random.Random(step.seed)
        name = rng.choice(self._lab.names(role))
        with self._turns[name]:
            pids = self._lab.worker_pids(name)
            is_whole = step.kind == 'kill' and rng.random() < WHOLE_SERVICE
            if is_whole or not pids:
                fault = self._begin('kill', role, f'all of {name}')
                fault.hits = len(self._lab.pids(name))
                restarts.restart(self._lab, name)
                fault.ended = time.time()
            else:
                self._strike(step.kind, name, rng.choice(pids), step.seconds)

    def _strike_holder(self, step: Step) -> None:
        """Freeze a worker while it holds a lease; on stock, any worker."""
        lab = self._lab
        rng = random.Random(step.seed)
        names = lab.names(*CONTROL_KINDS)
        # Some patience for one role, or the busiest would take every blow.
        role = rng.choice(['api', 'scheduler', 'scheduler', 'conductor'])
        started = time.time()
        while lab.spec.protected and time.time() < started + AMBUSH:
            picky = time.time() < started + AMBUSH / 2
            for lease, owner in self._holders().items():
                name, pid, _ = owner.rsplit(':', 2)
                if name not in (lab.names(role) if picky else names):
                    continue
                if self._ambush(step, name, int(pid), lease, owner):
                    return
            time.sleep(0.05)
        self._strike_any(step, role)

    def _ambush(
        self, step: Step, name: str, pid: int, lease: str, owner: str
    ) -> bool:
        if not self._turns[name].acquire(blocking=False):
            return False
        try:
            # The row may be a dead holder's, whose pid is no longer ours.
            if pid not in self._lab.worker_pids(name):
                return False
            processes.send([pid], signal.SIGSTOP)
            if self._holders().get(lease) != owner:
                processes.send([pid], signal.SIGCONT)
                return False
            # Long enough for someone else to take the lease over.
            seconds = settings.LEASE_TERM + 2
            purpose = lease.partition(':')[0]
            self._strike(step.kind, name, pid, seconds, f', holding {purpose}')
            return True
        finally:
            self._turns[name].release()

    def _holders(self) -> dict[str, str]:
        # The database may be down, or the table not yet made.
        with contextlib.suppress(pymysql.MySQLError):
            rows = self._lab.sql('nova_api', HOLDERS)
            return {row['name']: row['owner'] for row in rows}
        return {}

    def _strike(
        self, kind: str, name: str, pid: int, seconds: float, note: str = ''
    ) -> None:
        service = self._lab.services[name]
        fault = self._begin(kind, service.kind, f'{name} pid {pid}{note}')
        fault.hits = 1
        if kind == 'stop':
            processes.send([pid], signal.SIGSTOP)
            time.sleep(seconds)
            if pid in self._lab.pids(name):
                processes.send([pid], signal.SIGCONT)
        else:
            processes.send([pid], signal.SIGKILL)
            while time.time() < fault.started + RESPAWN:
                others = set(self._lab.worker_pids(name)) - {pid}
                if len(others) >= service.workers or not self._lab.pids(name):
                    break
                time.sleep(0.3)
            try:
                self._lab.wait_until_ready(name)
            except LabError:
                restarts.restart(self._lab, name)
        fault.ended = time.time()
