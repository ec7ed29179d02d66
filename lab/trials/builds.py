"""Is every server built despite a failing host, a kill or a crowd?"""

from __future__ import annotations

import collections
import contextlib
import re

import psutil

from lab import mariadb
from lab import waiting
from lab.cloud import Lab
from lab.errors import LabError
from lab.trials.stage import Stage
from lab.trials.stage import in_pool
from nova_saferaces.probes.races.base import Observation

MOST_CONFLICTS = 20

# A claim, and how placement answered it, in placement's log.
_CLAIM = re.compile(rb'"(?:PUT|POST) /allocations[^"]*" status: (\d+)')


def failing_host(stage: Stage) -> Observation:
    """10 servers in one request on 10 hosts, one of which fails spawns."""
    stage.lab.spawn_faults.fail_on(stage.lab.names('compute')[0])
    return _ten_on_ten_hosts(stage)


def failing_first_spawns(stage: Stage) -> Observation:
    """The same request, where every server's first spawn fails."""
    stage.lab.spawn_faults.fail_first()
    return _ten_on_ten_hosts(stage)


def killed_scheduler(stage: Stage) -> Observation:
    """kill -9 a scheduler while it claims for a 50-server request."""
    lab = stage.lab
    before = stage.usage()
    with mariadb.connect(lab.site, 'placement') as connection:
        cursor = connection.cursor()

        def newest_consumer() -> int:
            cursor.execute('SELECT MAX(id) AS id FROM consumers')
            return cursor.fetchone()['id'] or 0

        newest = newest_consumer()
        name = stage.boot(50)
        victim = waiting.until(
            lambda: (
                _calling_placement(lab) if newest_consumer() > newest else None
            ),
            'a scheduler to be caught claiming',
            timeout=120,
            interval=0.02,
        )
    # Started again only at the end, so it is the other one that takes over.
    stage.callback(lab.start, victim)
    lab.kill(victim)
    return _all_active(stage, name, 50, before)


def exact_fill(stage: Stage) -> Observation:
    """80 requests at once that exactly fill ten hosts."""
    aggregate = stage.aggregate(stage.lab.names('compute')[:10])
    flavor = stage.flavor(aggregate.extra_specs)
    before = stage.usage()
    with stage.lab.log_path('placement').open('rb') as log:
        log.read()
        name = stage.boot(1, flavor, requests=80)
        right, text = _all_active(stage, name, 80, before)
        statuses = collections.Counter(_CLAIM.findall(log.read()))
    if not statuses:
        raise LabError("Placement's log shows no claim.")
    conflicts = statuses[b'409']
    return Observation(
        right and conflicts <= MOST_CONFLICTS,
        f'{text}; {conflicts} placement conflicts',
    )


def _calling_placement(lab: Lab) -> str | None:
    # Placement keeps no idle connection open.
    port = lab.site.ports['placement']
    for name in lab.names('scheduler'):
        for pid in lab.worker_pids(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                for link in psutil.Process(pid).net_connections('tcp4'):
                    is_open = link.status == psutil.CONN_ESTABLISHED
                    if is_open and link.raddr.port == port:
                        return name
    return None


def _ten_on_ten_hosts(stage: Stage) -> Observation:
    faults = stage.lab.spawn_faults
    stage.callback(faults.clear)
    aggregate = stage.aggregate(stage.lab.names('compute')[:10])
    # Or a host that has lately built a server could be passed over.
    stage.change(
        aggregate, 'set_metadata', metadata={'io_ops_weight_multiplier': '0'}
    )
    before = stage.usage()
    name = stage.boot(10, stage.flavor(aggregate.extra_specs))
    right, text = _all_active(stage, name, 10, before)
    if right and not faults.struck():
        raise LabError('No spawn failed, so nothing was tried.')
    return Observation(right, f'{text}; {len(faults.struck())} failed a spawn')


def _all_active(
    stage: Stage,
    name: str,
    count: int,
    usage_before: collections.Counter[tuple[str, str]],
) -> Observation:
    servers = stage.built(name, count)
    statuses = collections.Counter(server['status'] for server in servers)
    providers = {host: uuid for uuid, host in stage.providers().items()}
    expected = []
    total: collections.Counter[tuple[str, str]] = collections.Counter()
    for server in servers:
        node = providers.get(server['OS-EXT-SRV-ATTR:host'], '')
        flavor = server['flavor']
        allocation = {
            (node, 'VCPU'): flavor['vcpus'],
            (node, 'MEMORY_MB'): flavor['ram'],
            (node, 'DISK_GB'): flavor['disk'],
        }
        expected.append(allocation)
        total.update(allocation)
    by_consumer = in_pool(stage.held_by, [server['id'] for server in servers])
    by_provider = stage.usage() - usage_before
    # Each of these servers has one CPU.
    claims = sum(n for (_, kind), n in by_provider.items() if kind == 'VCPU')
    text = ', '.join(f'{n} {status}' for status, n in sorted(statuses.items()))
    text += f'; {claims} allocations'
    if statuses['ACTIVE'] != count:
        return Observation(False, text)
    if by_consumer != expected or by_provider != total:
        return Observation(False, f'{text}, not matching the servers')
    return Observation(True, text)
