"""Do the schedulers see the aggregates that the database holds?"""

from __future__ import annotations

import collections
import itertools
import signal

from keystoneauth1 import exceptions as ks_exceptions

from lab import processes
from lab import waiting
from lab.trials import fanout
from lab.trials import views
from lab.trials.stage import Aggregate
from lab.trials.stage import Stage
from nova_saferaces.probes.cloud import at_once
from nova_saferaces.probes.races.base import Observation


def lost_fanout(stage: Stage) -> Observation:
    """An aggregate change whose fanout never arrives."""
    old, new = stage.lab.names('compute')[:2]
    aggregate = stage.aggregate([old])
    # Leaves every worker with a view that the change then makes stale.
    before = views.all_see(stage, aggregate.extra_specs, [old])
    if not before.right:
        return before
    with fanout.lost(stage.lab, 'update_aggregates'):
        stage.change(aggregate, 'add_host', host=new)
        stage.change(aggregate, 'remove_host', host=old)
    return views.all_see(stage, aggregate.extra_specs, [new])


def respawned_workers(stage: Stage) -> Observation:
    """Create an aggregate, then kill the schedulers' workers."""
    lab = stage.lab
    host = lab.names('compute')[0]
    aggregate = stage.aggregate([host])
    schedulers = lab.names('scheduler')
    killed = {pid for name in schedulers for pid in lab.worker_pids(name)}
    processes.send(killed, signal.SIGKILL)

    def replaced(name: str) -> bool:
        workers = set(lab.worker_pids(name))
        return (
            len(workers - killed) == len(workers) == lab.services[name].workers
        )

    waiting.until(lambda: all(map(replaced, schedulers)), 'new workers')
    lab.wait_until_ready(*schedulers)
    return views.all_see(stage, aggregate.extra_specs, [host])


def many_add_hosts(stage: Stage) -> Observation:
    """200 add-host calls at once, over as few aggregates as that takes."""
    hosts = stage.lab.names('compute')
    pairs = (
        (aggregate, host)
        for aggregate in iter(stage.aggregate, None)
        for host in hosts
    )
    calls = list(itertools.islice(pairs, 200))

    def add(call: tuple[Aggregate, str]) -> int:
        try:
            stage.change(call[0], 'add_host', host=call[1])
        except ks_exceptions.HttpError as error:
            return error.http_status
        return 200

    statuses = collections.Counter(at_once(add, calls))
    wanted = collections.defaultdict(list)
    for aggregate, host in calls:
        wanted[aggregate.uuid].append(host)
    aggregates = {aggregate.uuid: aggregate for aggregate, _ in calls}
    amiss = sum(
        stage.members(aggregate) != wanted[uuid]
        or sorted(stage.providers(member_of=uuid).values()) != wanted[uuid]
        for uuid, aggregate in aggregates.items()
    )
    return Observation(
        statuses[200] == len(calls) and not amiss,
        f'statuses {dict(statuses)}; {amiss} of {len(aggregates)} aggregates '
        f'amiss in Nova or placement',
    )
