"""The five reports, each as a probe under some forcing."""

from __future__ import annotations

from collections.abc import Callable
import dataclasses

from nova import objects

from nova_saferaces.probes import hosts as hosts_api
from nova_saferaces.probes.races import aggregates
from nova_saferaces.probes.races import base
from nova_saferaces.probes.races import bursts
from nova_saferaces.tools.demo import cloud
from nova_saferaces.tools.demo import forcing

# Ten, as in the report from the mailing list.
HOST_SIZES = [cloud.SMALL] * 9 + [cloud.LARGE]
FEW = 3


class AddFewHosts(aggregates.AddHosts):
    def prepare(self) -> None:
        super().prepare()
        self.hosts = self.hosts[:FEW]


class CreateOnFewHosts(bursts.MultiCreate):
    def pick_hosts(self) -> list[hosts_api.Host]:
        return hosts_api.alike(self.env.working_hosts)[:FEW]


class CreateOne(CreateOnFewHosts):
    def prepare(self) -> None:
        super().prepare()
        self.count = 1


class CreateHostSized(bursts.MultiCreate):
    """Stock Nova doubles a claim when the repeat picks another host."""

    def prepare(self) -> None:
        super().prepare()
        self.count = len(self.hosts) // 2

    def pick_hosts(self) -> list[hosts_api.Host]:
        return hosts_api.alike(self.env.working_hosts)[: 2 * FEW]

    def pick_size(self) -> hosts_api.Resources:
        return {**self.env.small, 'VCPU': self.hosts[0].capacity['VCPU']}


@dataclasses.dataclass(frozen=True)
class Scenario:
    report: str
    title: str
    probe: type[base.Probe]
    force: Callable[[], forcing.Forcing] | None
    note: str
    # The Nova release since which stock passes.
    fixed_in: str | None = None


SCENARIOS = [
    Scenario(
        'bug 1747622',
        f'Add {FEW} hosts to an aggregate at once',
        AddFewHosts,
        lambda: forcing.Meet(FEW, (objects.Aggregate, 'add_host')),
        f'Forced: a barrier holds each call, once it has read the aggregate, '
        f'until all have. Calls that take turns never meet there, so it '
        f'opens after {forcing.MEETING_SECONDS} s.',
    ),
    Scenario(
        'mailing list, 2024',
        f'Add {len(HOST_SIZES)} hosts; the API lists them all',
        aggregates.AddHosts,
        lambda: forcing.ReverseFanouts(len(HOST_SIZES)),
        'Forced: the schedulers get the updates in reverse order.',
    ),
    Scenario(
        'bug 1795992',
        f'A request for {FEW} host-sized servers is sent twice',
        CreateHostSized,
        forcing.SendTwice,
        "Forced: the scheduler's answer is dropped and the request sent "
        'again. Nova stopped resending in 19, but its claims still double.',
    ),
    Scenario(
        'bug 1671648',
        'The spawn of a single server fails',
        CreateOne,
        forcing.FailFirstSpawn,
        'Forced: the first spawn fails.',
        fixed_in='15.0.2',
    ),
    Scenario(
        'bug 1671648',
        f'One spawn fails among {FEW} servers on {FEW} hosts',
        CreateOnFewHosts,
        forcing.FailFirstSpawn,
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
]
