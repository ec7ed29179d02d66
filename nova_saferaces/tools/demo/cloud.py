"""Real Nova and placement in this process, on SQLite, with fake hosts."""

from __future__ import annotations

# First: one of the two picks threads or eventlet, which must precede every
# other import. Which one depends on the release.
import nova.tests.functional  # isort: skip
from nova import test  # isort: skip

from collections.abc import Mapping, Sequence
import json
import logging
import os
import sys
from typing import Any

import fixtures
import nova.conf
from nova.tests import fixtures as nova_fixtures
from nova.tests.functional import fixtures as functional_fixtures
from placement import deploy

from nova_saferaces.compat import releases
from nova_saferaces.probes import cloud as cloud_api
from nova_saferaces.tools.demo import cells
from nova_saferaces.tools.demo import gateway

CONF = nova.conf.CONF

NAME = 'saferaces-in-process'
# CPUs and GB of memory.
SMALL = (8, 8)
LARGE = (64, 128)
PROXY_VARIABLES = ('http_proxy', 'https_proxy', 'all_proxy')


class InProcessCloud(fixtures.Fixture):
    """The API, a conductor, two schedulers, and hosts host1, host2...

    ``options`` overrides Nova's settings, by group and then by name.
    """

    def __init__(
        self,
        protected: bool,
        sizes: Sequence[tuple[int, int]],
        options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        super().__init__()
        self._protected = protected
        self._sizes = sizes
        self._options = options or {}

    def _setUp(self) -> None:
        for name in PROXY_VARIABLES:
            self.useFixture(fixtures.EnvironmentVariable(name))
            self.useFixture(fixtures.EnvironmentVariable(name.upper()))
        self.useFixture(cells.targeted_as_in_production())
        # Nova's fixtures expect to belong to one of its test cases.
        self._case = _Case()
        self.addCleanup(self._case.doCleanups)
        self._case.setUp()
        self._configure()
        if self._protected:
            from nova_saferaces import fixture

            self._case.useFixture(fixture.SafeRacesFixture())
        for group, values in self._options.items():
            self._case.flags(group=group, **values)
        self._start_apis()
        self._start_services()
        # Nova's fixtures format every debug message, only to drop it.
        logging.getLogger().setLevel(logging.INFO)

    def connect(self) -> cloud_api.Cloud:
        return cloud_api.connect(NAME, self.clouds_yaml)

    def log(self) -> str:
        """What Nova and placement have logged so far."""
        return self._case.stdlog.logger.output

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
        flags(
            group='wsgi',
            api_paste_config=os.path.join(
                sys.prefix, 'etc', 'nova', 'api-paste.ini'
            ),
        )
        flags(
            group='filter_scheduler',
            enabled_filters=[
                *CONF.filter_scheduler.enabled_filters,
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
        use(
            fixtures.MonkeyPatch(
                'nova.api.openstack.identity.verify_project_id',
                lambda context, project_id: True,
            )
        )
        placement = use(functional_fixtures.PlacementFixture())
        compute = use(nova_fixtures.OSAPIFixture(api_version='v2.1'))
        image = json.loads(json.dumps(glance.image1, default=str))
        self.gateway = use(
            gateway.Gateway(
                compute.app(),
                deploy.loadapp(placement.conf_fixture.conf),
                image,
            )
        )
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
        for number, (cpus, ram_gb) in enumerate(self._sizes, 1):
            self._start_host(f'host{number}', cpus, ram_gb)

    def _start_host(self, name: str, cpus: int, ram_gb: int) -> None:
        size = {'vcpus': cpus, 'memory_mb': ram_gb * 1024}
        with fixtures.MockPatchMultiple('nova.virt.fake.FakeDriver', **size):
            driver = self._case.start_service('compute', name).manager.driver
        vars(driver).update(size)


class _Case(test.TestCase):
    def runTest(self) -> None:
        """Never run; unittest wants a method to name the case after."""

    def __init__(self) -> None:
        super().__init__('runTest')
