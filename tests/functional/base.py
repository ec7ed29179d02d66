"""Real Nova and placement in one process, with or without the plugin."""

import collections
import contextlib
import functools
import inspect
import json
import logging
import pathlib
import re
import time
import uuid

import fixtures
from nova import context as nova_context
from nova import objects
from nova import test
from nova.scheduler import rpcapi as scheduler_rpcapi
from nova.tests import fixtures as nova_fixtures
from nova.tests.functional import fixtures as functional_fixtures
from nova.tests.functional import integrated_helpers
from oslo_config import cfg
import sqlalchemy as sa

from nova_saferaces import conf
from nova_saferaces import fixture
from nova_saferaces.cloud import cells as cell_dbs
from nova_saferaces.compat import releases
from nova_saferaces.db import engine
from nova_saferaces.tools.demo import cloud as demo_cloud
from tests import functional
from tests.functional import faults
from tests.functional import interleave

IMAGE = '155d900f-4e14-4e4c-a73d-069cbf4541e6'
HOST = 'OS-EXT-SRV-ATTR:host'
DEADLINE = 120

_UNBUILT = sa.text('SELECT instance_uuid FROM build_requests')
_BUSY = sa.text(
    'SELECT uuid FROM instances WHERE deleted = 0 '
    "AND (vm_state = 'building' OR task_state IS NOT NULL) "
    # An evacuation's task state ends a moment before its host changes.
    'UNION SELECT instance_uuid FROM migrations '
    "WHERE migration_type = 'evacuation' AND status = 'pre-migrating'"
)


def race(test_method):
    """Also run this test on stock Nova, where it must fail in `unless`."""
    test_method.is_race = True
    return test_method


def as_on_stock(test_method):
    """Also run this test on stock Nova, where it must pass."""
    test_method.passes_on_stock = True
    return test_method


def only_on_stock(test_method):
    """Run this test without the plugin, whose tables then do not exist."""
    test_method.is_stock = True
    return test_method


class RaceShown(AssertionError):
    """The assertion that names a test's race has failed."""


def _failing_on_stock(test_method):
    @functools.wraps(test_method)
    def twin(self):
        self.assertRaises(RaceShown, test_method, self)

    return functional.slow(only_on_stock(twin))


def _passing_on_stock(test_method):
    @functools.wraps(test_method)
    def twin(self):
        test_method(self)

    return functional.slow(only_on_stock(twin))


class Cloud(test.TestCase, integrated_helpers.PlacementInstanceHelperMixin):
    """Each host has 10 VCPUs; `self.flavor` takes one."""

    microversion = 'latest'
    HOSTS = 3
    SCHEDULERS = 1
    DRIVER = 'fake.MediumFakeDriver'
    EXTRA_FILTERS = ()

    def __init_subclass__(cls, **kwargs):
        super().__init_subclass__(**kwargs)
        for name, method in list(vars(cls).items()):
            if getattr(method, 'is_race', False):
                twin = _failing_on_stock(method)
                setattr(cls, f'{name}_fails_on_stock', twin)
            if getattr(method, 'passes_on_stock', False):
                setattr(cls, f'{name}_on_stock', _passing_on_stock(method))

    def setUp(self):
        self.useFixture(demo_cloud.cells_as_in_production())
        super().setUp()
        method = getattr(self, self._testMethodName)
        self.protected = not getattr(method, 'is_stock', False)
        conf.register(cfg.CONF)
        if self.protected:
            self.useFixture(fixture.SafeRacesFixture())
        self.flags(
            compute_driver=self.DRIVER,
            initial_cpu_allocation_ratio=1.0,
            my_ip='127.0.0.1',
            service_down_time=3600,
        )
        # Tests flush the decisions themselves, so none is written unawares.
        self.stub_out('nova_saferaces.db.decisions._start_writer', list)
        self.flags(instances=-1, cores=-1, ram=-1, group='quota')
        if releases.validates_responses():
            # Nova's schema rejects its own listing of a server in mid-build.
            self.flags(response_validation='ignore', group='api')
        enabled = cfg.CONF.filter_scheduler.enabled_filters
        self.flags(
            enabled_filters=[*enabled, *self.EXTRA_FILTERS],
            group='filter_scheduler',
        )
        # Their debug lines are costly to make.
        for logger in map(logging.getLogger, ('nova.filters', 'nova.weights')):
            self.addCleanup(logger.setLevel, logger.level)
            logger.setLevel(logging.INFO)
        self.flags(api_paste_config=self._only_v2_1(), group='wsgi')
        self.configure()
        self.useFixture(nova_fixtures.RealPolicyFixture())
        self.neutron = self.useFixture(nova_fixtures.NeutronFixture(self))
        self.glance = self.useFixture(nova_fixtures.GlanceFixture(self))
        self.useFixture(nova_fixtures.CinderFixture(self))
        self.placement = self.useFixture(
            functional_fixtures.PlacementFixture()
        ).api
        self.wire = self.useFixture(faults.PlacementWire())
        self.useFixture(nova_fixtures.AllServicesCurrent())
        self.notifier = self.useFixture(
            nova_fixtures.NotificationFixture(self)
        )
        self.api_fixture = self.useFixture(
            nova_fixtures.OSAPIFixture(api_version='v2.1')
        )
        self.api = self.admin_api = self.api_fixture.admin_api
        self.api.microversion = self.microversion
        self.conductor = self.start_service('conductor')
        self.tasks = self.conductor.manager.compute_task_mgr
        self.schedulers = [
            self.start_scheduler(f'scheduler{n}')
            for n in range(self.SCHEDULERS)
        ]
        self.hosts = [f'host{n}' for n in range(self.HOSTS)]
        for host in self.hosts:
            self._start_compute(host)
        self.flavor = self.make_flavor()
        self.addCleanup(self.wire.heal)

    def _only_v2_1(self):
        """The legacy mount builds a second router, a tenth of set-up."""
        text = pathlib.Path(cfg.CONF.wsgi.api_paste_config).read_text()
        directory = self.useFixture(fixtures.TempDir()).path
        path = pathlib.Path(directory, 'api-paste.ini')
        path.write_text(re.sub(r'(?m)^/v2/\+:.*\n', '', text))
        return str(path)

    def configure(self):
        """Set options that services read when they start."""

    def restart_conductor(self):
        """Have the conductor read its switches again."""
        self.conductor.stop()
        self.conductor = self.start_service('conductor')
        self.tasks = self.conductor.manager.compute_task_mgr

    def start_scheduler(self, host):
        return self.useFixture(
            nova_fixtures.ServiceFixture('scheduler', host)
        ).service

    def restart_schedulers(self, **options):
        """A scheduler reads its switches only as it starts."""
        self.options(**options)
        for scheduler in self.schedulers:
            scheduler.stop()
        self.schedulers = [
            self.start_scheduler(each.host) for each in self.schedulers
        ]

    def options(self, **values):
        self.flags(group='saferaces', **values)

    def wrap(self, owner, name, wrapper):
        """Replace owner.name with wrapper(real, *args, **kwargs)."""
        real = getattr(owner, name)

        @functools.wraps(real)
        def replacement(*args, **kwargs):
            return wrapper(real, *args, **kwargs)

        if isinstance(
            inspect.getattr_static(owner, name), (classmethod, staticmethod)
        ):
            replacement = staticmethod(replacement)
        self.useFixture(fixtures.MockPatchObject(owner, name, replacement))

    @contextlib.contextmanager
    def unless(self, harm):
        """Marks the assertions that fail if the race does this harm."""
        try:
            yield
        except AssertionError as error:
            raise RaceShown(f'{harm}: {error}') from error

    def meeting(self, parties):
        return self.useFixture(interleave.Meeting(parties))

    def until(self, condition):
        """Wait for work that was cast. Not an assertion: see `race`."""
        deadline = time.monotonic() + DEADLINE
        while not (result := condition()):
            if time.monotonic() > deadline:
                raise TimeoutError(condition)
            time.sleep(0.1)
        return result

    # Through the API

    def make_flavor(self, vcpus=1, memory_mb=64, **extra_specs):
        return self._create_flavor(
            id=uuid.uuid4().hex,
            vcpu=vcpus,
            memory_mb=memory_mb,
            disk=1,
            ephemeral=0,
            extra_spec=extra_specs or None,
        )

    def call(self, method, path, body=None):
        """The HTTP response, whatever its status."""
        return self.api.api_request(
            path,
            method=method,
            body=json.dumps(body) if body is not None else None,
            headers={'Content-Type': 'application/json'},
        )

    def ask_to_boot(self, flavor=None, count=1, hints=None, **fields):
        body = {
            'server': {
                'name': 'server',
                'imageRef': IMAGE,
                'flavorRef': flavor or self.flavor,
                'networks': 'none',
                'min_count': count,
                **fields,
            }
        }
        if hints:
            body['os:scheduler_hints'] = hints
        return self.call('POST', '/servers', body)

    def boot(self, *args, **kwargs):
        """One server, once it is ACTIVE or in ERROR."""
        response = self.ask_to_boot(*args, **kwargs)
        response.raise_for_status()
        return self.settled(response.json()['server'])

    def settled(self, server):
        self.until(lambda: server['id'] not in _busy_servers())
        return self.api.get_server(server['id'])

    def all_settled(self):
        self.until(lambda: not _busy_servers())
        return self.api.get_servers()

    def statuses(self):
        return dict(
            collections.Counter(s['status'] for s in self.all_settled())
        )

    def servers_by_host(self):
        return collections.Counter(
            s[HOST] for s in self.all_settled() if s['status'] == 'ACTIVE'
        )

    def act(self, server, action, arguments=None):
        path = f'/servers/{server["id"]}/action'
        self.call('POST', path, {action: arguments}).raise_for_status()

    def migrations(self, server):
        """Their statuses, oldest first."""
        path = f'/os-migrations?instance_uuid={server["id"]}'
        found = self.call('GET', path).json()['migrations']
        return [m['status'] for m in sorted(found, key=lambda m: m['id'])]

    def set_service(self, host, **values):
        (service,) = self.api.get_services(binary='nova-compute', host=host)
        self.api.put_service(service['id'], values)

    def make_group(self, policy, **rules):
        body = {'name': 'group', 'policy': policy}
        if rules:
            body['rules'] = rules
        return {'group': self.api.post_server_groups(body)['id']}

    def change_aggregate(self, aggregate_id, **action):
        return self.call(
            'POST', f'/os-aggregates/{aggregate_id}/action', action
        )

    def fail_spawns(self, should_fail):
        """`should_fail(host, server_uuid)` is asked before each spawn."""

        def spawn(host, real, context, instance, *args, **kwargs):
            if should_fail(host, instance.uuid):
                raise RuntimeError('the hypervisor is unwell')
            return real(context, instance, *args, **kwargs)

        for host, compute in self.computes.items():
            self.wrap(compute.driver, 'spawn', functools.partial(spawn, host))

    # Straight to the scheduler

    def new_context(self):
        return nova_context.RequestContext(
            'user', 'project', is_admin=True, overwrite=False
        )

    def spec(self, flavor=None, **fields):
        context = self.new_context()
        spec = objects.RequestSpec.from_components(
            context,
            str(uuid.uuid4()),
            {'id': IMAGE},
            objects.Flavor.get_by_flavor_id(context, flavor or self.flavor),
            None,
            objects.InstancePCIRequests(requests=[]),
            {},
            None,
            None,
        )
        spec.is_bfv = False
        for name, value in fields.items():
            setattr(spec, name, value)
        return spec

    def select(self, spec, uuids, context=None, scheduler=None):
        """select_destinations over RPC, on Nova's topic."""
        api = scheduler_rpcapi.SchedulerAPI()
        if scheduler:
            api.client = api.client.prepare(server=scheduler.host)
        return api.select_destinations(
            context or self.new_context(), spec, uuids, True, True
        )

    def hosts_offered(self, flavor, scheduler=None):
        """Every host that a scheduler would use for the flavor."""
        self.flags(max_attempts=1000, group='scheduler')
        (server,) = new_uuids(1)
        try:
            (answer,) = self.select(
                self.spec(flavor), [server], scheduler=scheduler
            )
        except Exception as error:
            if 'NoValidHost' not in type(error).__name__:
                raise
            return []
        self._delete_server_allocations(server)
        return sorted(selection.service_host for selection in answer)

    # In placement

    def ledger(self):
        """{consumer: {provider name: VCPUs}}, read provider by provider."""
        held = collections.defaultdict(dict)
        for provider in self._get_all_providers():
            found = self._get_allocations_by_provider_uuid(provider['uuid'])
            for consumer, allocation in found.items():
                vcpus = allocation['resources'].get('VCPU', 0)
                held[consumer][provider['name']] = vcpus
        return dict(held)

    def assert_ledger_matches_servers(self):
        expected = {
            server['id']: {server[HOST]: server['flavor']['vcpus']}
            for server in self.all_settled()
            if server[HOST]
        }
        self.assertEqual(expected, self.ledger())

    def sweep(self):
        from nova_saferaces.recovery import sweep

        if self.protected:
            sweep.Sweeper(conf.Switches.read()).run(
                nova_context.get_admin_context()
            )


def _busy_servers():
    """From the databases, since polling the API would starve the services."""
    busy = {row[0] for row in engine.rows(_UNBUILT)}
    answers = cell_dbs.ask_cells(
        nova_context.get_admin_context(),
        lambda _, conn: conn.execute(_BUSY).scalars().all(),
        cell0=True,
    )
    return busy.union(*answers.values())


def new_uuids(count):
    return [str(uuid.uuid4()) for _ in range(count)]


def first_hosts(answer):
    return [selections[0].service_host for selections in answer]
