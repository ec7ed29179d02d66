"""Times boots on a whole lab: one at a time, or many into one group."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent import futures
import contextlib
import os
import time

from lab import services
from lab import waiting
from lab.bench import auditing
from lab.bench import meter
from lab.bench import plan
from lab.bench.results import Result
from lab.cloud import Lab
from lab.spec import Spec
from lab.trials import stage

_SETTINGS = {
    'DEFAULT': {'cpu_allocation_ratio': 8, 'ram_allocation_ratio': 4},
    # Finite, since a limit that does not apply need not be guarded.
    'quota': {
        'instances': 1000,
        'cores': 1000,
        'ram': 1000 * 1024,
        'server_group_members': 1000,
    },
}
# Enough to reach every worker of every service.
_WARM_UP_BOOTS = 24
_LONGEST_ROUND = 1200
_ENDED = """
SELECT uuid, vm_state FROM nova_cell1.instances
WHERE deleted = 0 AND vm_state != 'building' UNION
SELECT uuid, vm_state FROM nova_cell0.instances WHERE deleted = 0"""


@contextlib.contextmanager
def running(directory: str | os.PathLike[str]) -> Iterator[Crowd]:
    spec = Spec(settings=_SETTINGS)
    with Lab.create(directory, spec) as lab, stage.Stage(lab) as props:
        auditing.hold_back(lab)
        yield Crowd(lab, props.flavor({}))


class Crowd:
    def __init__(self, lab: Lab, flavor: str) -> None:
        self._lab = lab
        self._flavor = flavor
        self._compute = lab.client('compute')
        self._meter = meter.Meter(lab)
        self._contender: str | None = None

    def prepare(self, name: str, contender: str) -> None:
        """Make the services the contender's, and warm them up."""
        if contender == self._contender:
            return
        self._lab.set_protected(
            *self._lab.names(*services.CONTROL_KINDS),
            protected=contender == plan.PROTECTED,
        )
        self._contender = contender
        self._boot(_WARM_UP_BOOTS, self._new_group())
        self._delete_servers()

    def measure(self, name: str, contender: str, rounds: int) -> Result:
        self.prepare(name, contender)
        boots = plan.CASES[name].requests
        hosts = len(self._lab.names('compute'))
        used = dict.fromkeys(self._totals(), 0.0)
        result = Result(hosts, name, contender, [], 0, used, [])
        for _ in range(rounds):
            group = self._new_group() if boots > 1 else None
            before = self._totals()
            times, active = self._boot(boots, group)
            for key, total in self._totals().items():
                used[key] += (total - before[key]) / (boots * rounds)
            result.times_ms += times
            result.busy_ms += max(times)
            result.refused += boots - active
            self._delete_servers()
        return result

    def _boot(self, count: int, group: str | None) -> tuple[list[float], int]:
        """Each boot's milliseconds, and how many became ACTIVE."""
        body = {
            'server': {
                'name': 'crowd',
                'imageRef': self._lab.image_id,
                'flavorRef': self._flavor,
                'networks': 'none',
            },
            'os:scheduler_hints': {'group': group} if group else {},
        }
        start = time.perf_counter()
        turned_away: list[float] = []
        ended: dict[str, float] = {}
        active: set[str] = set()

        def elapsed_ms() -> float:
            return 1000 * (time.perf_counter() - start)

        def post() -> None:
            if not self._compute.post('/servers', json=body, raise_exc=False):
                turned_away.append(elapsed_ms())

        def all_ended() -> bool:
            for sent in posts:
                if sent.done():
                    sent.result()
            # Polling the API would be a load of its own.
            for row in self._lab.sql('nova_api', _ENDED):
                ended.setdefault(row['uuid'], elapsed_ms())
                if row['vm_state'] == 'active':
                    active.add(row['uuid'])
            return len(ended) + len(turned_away) >= count

        with futures.ThreadPoolExecutor(count) as pool:
            posts = [pool.submit(post) for _ in range(count)]
            waiting.until(
                all_ended,
                f'{count} boots',
                _LONGEST_ROUND,
                0.3 if group else 0.02,
            )
        return [*ended.values(), *turned_away], len(active)

    def _new_group(self) -> str:
        group = {'name': 'crowd', 'policy': 'soft-anti-affinity'}
        reply = self._compute.post(
            '/os-server-groups', json={'server_group': group}
        )
        return reply.json()['server_group']['id']

    def _delete_servers(self) -> None:
        servers = self._lab.sql('nova_api', _ENDED)
        stage.in_pool(
            self._compute.delete, [f'/servers/{s["uuid"]}' for s in servers]
        )
        waiting.until(
            lambda: not self._lab.sql('nova_api', _ENDED),
            'servers to be deleted',
        )

    def _totals(self) -> dict[str, float]:
        totals = self._meter.totals(None)
        del totals['sql_statements']
        for kind in services.NOVA_KINDS:
            names = self._lab.names(kind)
            totals[f'{kind}_cpu_ms'] = sum(map(self._meter.cpu_ms, names))
        return totals
