"""Real Nova and placement in this process, on SQLite, with fake hosts."""

from __future__ import annotations

# First: one of the two picks threads or eventlet, which must precede every
# other import. Which one depends on the release.
import nova.tests.functional  # isort: skip
from nova import test  # isort: skip

from collections.abc import Sequence
import dataclasses
import json
import logging
import os
import sys

import fixtures
import nova.conf
from nova.tests import fixtures as nova_fixtures
from nova.tests.functional import fixtures as functional_fixtures
from nova.virt import fake
from placement import deploy

from nova_saferaces.compat import releases
from nova_saferaces.probes import cloud as cloud_api
from nova_saferaces.tools.demo import gateway

NAME = 'saferaces-in-process'
PROXY_VARIABLES = ('http_proxy', 'https_proxy', 'all_proxy')


@dataclasses.dataclass(eq=False)
class InProcessCloud(fixtures.Fixture):
    """The API, a conductor, two schedulers, and hosts host1, host2..."""

    protected: bool
    # Each host's CPUs and GB of memory.
    sizes: Sequence[tuple[int, int]]

    def _setUp(self) -> None:
        for name in PROXY_VARIABLES:
            self.useFixture(fixtures.EnvironmentVariable(name))
            self.useFixture(fixtures.EnvironmentVariable(name.upper()))
        self.useFixture(cells_as_in_production())
        # Nova's fixtures expect to belong to one of its test cases. It is
        # never run, so any method will do to name it after.
        self._case = test.TestCase('setUp')
        self.addCleanup(self._case.doCleanups)
        self._case.setUp()
        self._configure()
        if self.protected:
            from nova_saferaces import fixture

            self._case.useFixture(fixture.SafeRacesFixture())
        self._start_apis()
        self._start_services()
        # Nova's fixtures format every debug message, only to drop it.
        logging.getLogger().setLevel(logging.INFO)

    def connect(self) -> cloud_api.Cloud:
        return cloud_api.connect(NAME, self.clouds_yaml)

    def _configure(self) -> None:
        flags = self._case.flags
        flags(
            my_ip='127.0.0.1',
            compute_driver='fake.FakeDriver',
            cpu_allocation_ratio=1.0,
            ram_allocation_ratio=1.0,
            reserved_host_memory_mb=0,
            # No periodic task runs here to report that a host is still up.
            service_down_time=24 * 3600,
        )
        paste = os.path.join(sys.prefix, 'etc', 'nova', 'api-paste.ini')
        flags(group='wsgi', api_paste_config=paste)
        flags(
            group='filter_scheduler',
            enabled_filters=[
                *nova.conf.CONF.filter_scheduler.enabled_filters,
                'AggregateInstanceExtraSpecsFilter',
            ],
            # At 1, IoOpsWeigher cancels it on a host that has just built.
            soft_affinity_weight_multiplier=10.0,
        )
        if releases.validates_responses():
            flags(group='api', response_validation='ignore')

    def _start_apis(self) -> None:
        use = self._case.useFixture
        use(nova_fixtures.RealPolicyFixture())
        use(nova_fixtures.NeutronFixture(self._case))
        glance = use(nova_fixtures.GlanceFixture(self._case))
        # Nova would ask keystone, through a catalog that it lacks here.
        verify = 'nova.api.openstack.identity.verify_project_id'
        use(fixtures.MockPatch(verify, return_value=True))
        placement = use(functional_fixtures.PlacementFixture())
        compute = use(nova_fixtures.OSAPIFixture(api_version='v2.1'))
        image = json.loads(json.dumps(glance.image1, default=str))
        placement_app = deploy.loadapp(placement.conf_fixture.conf)
        self.gateway = gateway.Gateway(compute.app(), placement_app, image)
        use(self.gateway)
        self.clouds_yaml = use(fixtures.TempDir()).join('clouds.yaml')
        with open(self.clouds_yaml, 'w') as file:
            json.dump({'clouds': {NAME: self.gateway.settings()}}, file)

    def _start_services(self) -> None:
        self._case.start_service('conductor')
        # start_service allows one scheduler only.
        for host in ('scheduler1', 'scheduler2'):
            self._case.useFixture(
                nova_fixtures.ServiceFixture('scheduler', host)
            )
        for number, (cpus, ram_gb) in enumerate(self.sizes, 1):
            size = {'vcpus': cpus, 'memory_mb': ram_gb * 1024}
            with fixtures.MockPatchMultiple(fake.FakeDriver, **size):
                compute = self._case.start_service('compute', f'host{number}')
            vars(compute.manager.driver).update(size)


def cells_as_in_production() -> fixtures.Fixture:
    """Use it before `nova.test.TestCase.setUp`.

    Nova's fixture also switches a global database whenever a cell is
    targeted, under a lock that can deadlock requests to different cells.
    """
    return fixtures.MockPatchObject(
        nova_fixtures.CellDatabases,
        '_wrap_target_cell',
        lambda self, context, cell: self._real_target_cell(context, cell),
    )
