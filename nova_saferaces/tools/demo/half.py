"""One half of the demo: every scenario on stock Nova, or on protected.

It runs as a process of its own, since Nova's state is global, and writes one
JSON object a line for ``compare`` to read.
"""

from __future__ import annotations

# First: it picks threads or eventlet, which must precede every other import.
from nova_saferaces.tools.demo import cloud  # isort: skip

import dataclasses
import json
import sys
from typing import Any

from nova import objects
from nova.scheduler import host_manager

from nova_saferaces.probes import environment
from nova_saferaces.probes import runner
from nova_saferaces.probes.races import aggregates
from nova_saferaces.probes.races import base
from nova_saferaces.probes.races import bursts
from nova_saferaces.probes.races import groups
from nova_saferaces.tools.demo import forcing

TIMEOUT = 120
# CPUs and GB of memory. Ten hosts, as in the report from the mailing list.
HOST_SIZES = [(8, 8)] * 9 + [(64, 128)]
FEW = 3


class AddFewHosts(aggregates.AddHosts):
    def prepare(self) -> None:
        super().prepare()
        self.hosts = self.hosts[:FEW]


class CreateOnFewHosts(bursts.MultiCreate):
    count = FEW

    def prepare(self) -> None:
        self.use(self.alike_hosts(FEW, empty=False))


class CreateOne(CreateOnFewHosts):
    count = 1


class CreateHostSized(CreateOnFewHosts):
    """Stock Nova doubles a claim when the repeat picks another host."""

    def prepare(self) -> None:
        hosts = self.alike_hosts(2 * FEW, empty=False)
        self.use(hosts, {**self.env.small, 'VCPU': hosts[0].capacity['VCPU']})


class FewMembers(groups.AntiAffinity):
    most_hosts = FEW


class SmallQuota(bursts.Quota):
    limit = FEW


@dataclasses.dataclass(frozen=True)
class Scenario:
    report: str
    title: str
    probe: type[base.Probe]
    force: forcing.Forcing | None
    note: str
    # The Nova release since which stock passes.
    fixed_in: str | None = None


SCENARIOS = [
    Scenario(
        'bug 1747622',
        f'Add {FEW} hosts to an aggregate at once',
        AddFewHosts,
        forcing.Meet(FEW, (objects.Aggregate, 'add_host')),
        f'Forced: a barrier holds each call, once it has read the aggregate, '
        f'until all have. Calls that take turns never meet there, so it '
        f'opens after {forcing.Meet.seconds} s.',
    ),
    Scenario(
        'mailing list, 2024',
        f'Add {len(HOST_SIZES)} hosts; the API lists them all',
        aggregates.AddHosts,
        forcing.ReverseFanouts(len(HOST_SIZES)),
        'Forced: the schedulers get the updates in reverse order.',
    ),
    Scenario(
        'bug 1795992',
        f'A request for {FEW} host-sized servers is sent twice',
        CreateHostSized,
        forcing.SendTwice(),
        "Forced: the scheduler's answer is dropped and the request sent "
        'again. Nova stopped resending in 19, but its claims still double.',
    ),
    Scenario(
        'bug 1671648',
        'The spawn of a single server fails',
        CreateOne,
        forcing.FailFirstSpawn(),
        'Forced: the first spawn fails.',
        fixed_in='15.0.2',
    ),
    Scenario(
        'bug 1671648',
        f'One spawn fails among {FEW} servers on {FEW} hosts',
        CreateOnFewHosts,
        forcing.FailFirstSpawn(),
        'Forced: the first spawn fails. A request that uses every host gets '
        'no alternates from stock Nova.',
    ),
    Scenario(
        'bug 1739323',
        'Boot 1 large and 11 small servers at once',
        bursts.MixedBurst,
        None,
        'Nothing forced.',
        fixed_in='17',
    ),
    Scenario(
        'server groups',
        f'Boot {FEW} anti-affinity members at once on {FEW} hosts',
        FewMembers,
        forcing.Meet(FEW, (host_manager.HostManager, 'get_weighed_hosts')),
        'Forced: a barrier holds each request, once it has filtered the '
        'hosts, until all have.',
    ),
    Scenario(
        'quota',
        f'Boot {2 * FEW} servers at once on a quota of {FEW}',
        SmallQuota,
        # Not within a transaction: all threads here share one connection.
        forcing.Meet(2 * FEW, (objects.RequestSpec, 'from_components')),
        'Forced: a barrier holds each request, once it has passed the quota '
        'check, until all have.',
    ),
]


def play(scenario: Scenario, env: environment.Environment) -> dict[str, Any]:
    """Returns the fields of a `compare.Outcome`."""
    outcome = dict(vars(scenario))
    probe, force = outcome.pop('probe'), outcome.pop('force')
    result = runner.run_probe(probe(env), trials=1, around_trial=force)
    verdict, detail = result.verdict, result.detail
    if force and not force.applied and verdict == runner.HELD:
        verdict, detail = runner.UNKNOWN, 'the forced step was never reached'
    return {**outcome, 'verdict': verdict, 'detail': detail}


def main(half: str) -> None:
    # Nova's test fixtures may take over sys.stdout.
    pipe = sys.stdout

    def emit(**event: Any) -> None:
        print(json.dumps(event), file=pipe, flush=True)

    emit(progress=f'starting {len(HOST_SIZES)} fake hosts')
    with cloud.InProcessCloud(half == 'protected', HOST_SIZES) as up:
        env = environment.Environment(up.connect(), timeout=TIMEOUT)
        with env.cleanup.scope():
            for number, scenario in enumerate(SCENARIOS, 1):
                step = f'{number}/{len(SCENARIOS)}'
                emit(progress=f'{step} {scenario.report}: {scenario.title}')
                seen = play(scenario, env)
                emit(progress=f'{step} saw: {seen["detail"]}', outcome=seen)


if __name__ == '__main__':
    main(sys.argv[1])
