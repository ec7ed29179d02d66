"""The probes, against real Nova and placement in this process."""

# First: it picks threads or eventlet, which must precede every other import.
from nova_saferaces.tools.demo import cloud  # isort: skip

import fixtures
from nova import exception
from nova import objects
from nova.compute import api as compute_api
from nova.conductor import manager as conductor
from nova.scheduler import host_manager
from nova.scheduler.client import report
from nova.virt import fake
import testtools

from nova_saferaces.api import http_errors
from nova_saferaces.probes import catalog
from nova_saferaces.probes import cleanup
from nova_saferaces.probes import environment
from nova_saferaces.probes import runner
from nova_saferaces.probes import tenant
from nova_saferaces.probes.races import bursts
from nova_saferaces.tools.demo import forcing
from tests import functional

ADD_HOST = (objects.Aggregate, 'add_host')
DELETE_HOST = (objects.Aggregate, 'delete_host')
SET_METADATA = (objects.Aggregate, 'update_metadata')
MIRROR_HOST = (report.SchedulerReportClient, 'aggregate_add_host')
WEIGH = (host_manager.HostManager, 'get_weighed_hosts')
SCHEDULE = (conductor.ComputeTaskManager, '_schedule_instances')

ONE_CANDIDATE = {'scheduler': {'max_placement_results': 1}}


class SmallQuota(bursts.Quota):
    """Each server costs these tests half a CPU second."""

    limit = 2


class Cloud(cloud.InProcessCloud):
    """``options`` overrides Nova's settings, by group and then by name."""

    def __init__(self, protected, sizes, options):
        super().__init__(protected, sizes)
        self.options = options or {}

    def _start_apis(self):
        for group, values in self.options.items():
            self._case.flags(group=group, **values)
        super()._start_apis()

    def log(self):
        """What Nova and placement have logged so far."""
        return self._case.stdlog.logger.output


class CloudTestCase(testtools.TestCase):
    protected = False

    def start(self, options=None, sizes=((2, 8), (2, 8))):
        self.nova = self.useFixture(Cloud(self.protected, sizes, options))
        self.cloud = self.nova.connect()
        self.before = self.everything()

    def everything(self):
        compute, placement = self.cloud.compute, self.cloud.placement
        providers = placement.get('/resource_providers')['resource_providers']
        services = compute.get('/os-services', binary='nova-compute')
        return {
            'projects': dict(self.nova.gateway.projects),
            'servers': compute.get('/servers', all_tenants=1),
            'groups': compute.get('/os-server-groups', all_projects=1),
            'flavors': compute.get('/flavors', is_public='none'),
            'aggregates': compute.get('/os-aggregates'),
            'services': [
                (service['status'], service['disabled_reason'])
                for service in services['services']
            ],
            'traits': placement.get('/traits', name='startswith:CUSTOM_'),
            'providers': {
                (provider['name'], kind): sorted(
                    placement.get(
                        f'/resource_providers/{provider["uuid"]}/{kind}'
                    )[kind]
                )
                for provider in providers
                for kind in ('traits', 'aggregates', 'allocations')
            },
        }

    def assert_cloud_is_as_before(self):
        self.assertEqual(self.before, self.everything())

    def check(self, verdict, plan, **options):
        """Run each probe once, under its forcing; return what each saw."""
        env = environment.Environment(self.cloud, timeout=120, **options)
        results = []
        with env.cleanup.scope():
            for name, force in plan.items():
                probe = SmallQuota if name == 'quota' else catalog.PROBES[name]
                results.append(runner.run_probe(probe(env), 1, force))
        self.assertEqual([], [r for r in results if r.verdict != verdict])
        self.assertEqual({}, env.cleanup.leftovers)
        self.assert_cloud_is_as_before()
        return {result.probe: result.detail for result in results}


@functional.long_form_only
class StockTest(CloudTestCase):
    def meet(self, calls, *methods):
        self.patch(forcing.Meet, 'seconds', 50)
        return forcing.Meet(calls, *methods)

    def test_aggregate_races_are_seen(self):
        self.start(sizes=[(4, 8)] * 2)
        seen = self.check(
            runner.RACE,
            {
                'remove-hosts': self.meet(2, DELETE_HOST),
                'set-metadata': self.meet(10, SET_METADATA),
                'two-zones': self.meet(2, ADD_HOST),
                # Adds have written to Nova only, removes to placement only.
                'membership': self.meet(18, MIRROR_HOST, DELETE_HOST),
            },
        )
        self.assertIn('servers still went to them', seen['remove-hosts'])
        self.assertIn('4 NoValidHost', seen['set-metadata'])
        self.assertIn('in 2 of 2 zones', seen['two-zones'])
        self.assertRegex(seen['membership'], 'differ on [1-6] of 6')

    def test_group_and_quota_races_are_seen(self):
        self.start()
        seen = self.check(
            runner.RACE,
            {
                'anti-affinity': self.meet(2, WEIGH),
                'soft-anti-affinity': self.meet(2, WEIGH),
                'quota': self.meet(4, SCHEDULE),
            },
        )
        self.assertRegex(
            seen['anti-affinity'], 'on one: 2|rescheduled: 1|out of alternates'
        )
        self.assertIn('per host 2, one by one 1+1', seen['soft-anti-affinity'])
        self.assertIn('resources held for 4', seen['quota'])

    def test_host_past_the_limit_is_missed(self):
        self.start(ONE_CANDIDATE)
        seen = self.check(
            runner.RACE, {'beyond-limit': None}, placement_limit=1
        )
        self.assertIn('1 NoValidHost', seen['beyond-limit'])


@functional.long_form_only
class ProtectedTest(CloudTestCase):
    """The demo's test covers add-hosts, multi-create and mixed-burst."""

    protected = True

    def meet(self, calls, *methods):
        self.patch(forcing.Meet, 'seconds', 1)
        return forcing.Meet(calls, *methods)

    def test_aggregate_probes_hold(self):
        self.start(sizes=[(4, 8)] * 2)
        self.check(
            runner.HELD,
            {
                'remove-hosts': self.meet(2, DELETE_HOST),
                'set-metadata': self.meet(10, SET_METADATA),
                'two-zones': self.meet(2, ADD_HOST),
                'membership': self.meet(18, MIRROR_HOST, DELETE_HOST),
            },
        )

    def test_group_quota_and_burst_probes_hold(self):
        self.start()
        self.check(
            runner.HELD,
            {
                'anti-affinity': self.meet(2, WEIGH),
                'anti-affinity-surplus': None,
                'max-per-host': None,
                'affinity': self.meet(2, WEIGH),
                'soft-anti-affinity': self.meet(2, WEIGH),
                'soft-affinity': self.meet(2, WEIGH),
                'spread': self.meet(2, WEIGH),
                'quota': self.meet(4, SCHEDULE),
                'exact-fill': None,
            },
        )

    def test_host_past_the_limit_is_found(self):
        self.start(ONE_CANDIDATE)
        self.check(runner.HELD, {'beyond-limit': None}, placement_limit=1)


class PreconditionTest(CloudTestCase):
    def assert_cannot_tell(self, reasons):
        seen = self.check(runner.UNKNOWN, dict.fromkeys(reasons))
        for name, reason in reasons.items():
            self.assertIn(reason, seen[name])

    def test_missing_setting_is_reported_not_passed(self):
        self.start(
            {
                'filter_scheduler': {
                    'enabled_filters': ['ComputeFilter'],
                    'soft_affinity_weight_multiplier': 0,
                },
                'quota': {'driver': 'nova.quota.NoopQuotaDriver'},
            }
        )
        self.assert_cannot_tell(
            {
                'add-hosts': 'AggregateInstanceExtraSpecsFilter is not',
                'anti-affinity': 'ServerGroupAntiAffinityFilter',
                'affinity': 'ServerGroupAffinityFilter',
                'soft-affinity': 'raise its multiplier',
                'quota': 'the quota is not enforced',
                'mixed-burst': 'lack room',
                'beyond-limit': "past placement's first 1000",
            }
        )

    def test_hosts_that_tenants_use_are_not_filled_or_moved(self):
        self.start()
        compute = self.cloud.compute
        zone = {'name': 'theirs', 'availability_zone': 'theirs'}
        created = compute.post('/os-aggregates', {'aggregate': zone})
        zone = created.json()['aggregate']
        compute.post(
            f'/os-aggregates/{zone["id"]}/action',
            {'add_host': {'host': 'host1'}},
        )
        theirs = environment.Environment(self.cloud, hosts=['host2'])
        with theirs.cleanup.scope():
            boot = tenant.Boot(theirs.flavor(theirs.hosts))
            self.assertTrue(theirs.tenant.boot(boot)[0].active)
            self.before = self.everything()
            self.assert_cannot_tell(
                {
                    'two-zones': 'empty hosts in no zone; found 0',
                    'exact-fill': 'empty working hosts of one size; found 1',
                }
            )

    def test_an_image_that_builds_nowhere_fails_on_two_hosts_only(self):
        self.start(sizes=[(2, 8)] * 3)
        spawn = self.useFixture(
            fixtures.MockPatchObject(
                fake.FakeDriver,
                'spawn',
                side_effect=exception.ImageUnacceptable(
                    image_id='i', reason='r'
                ),
            )
        ).mock
        self.assert_cannot_tell(
            dict.fromkeys(['multi-create', 'quota'], 'working hosts; found 0')
        )
        self.assertEqual(2, spawn.call_count)


class TenantTest(CloudTestCase):
    def test_a_boot_that_is_told_to_try_again_does(self):
        real, turned_away = compute_api.API.create, []

        def create(*args, **kwargs):
            if turned_away:
                return real(*args, **kwargs)
            turned_away.append(None)
            raise http_errors.TryAgain(detail='Still counting the quota.')

        self.start()
        self.patch(compute_api.API, 'create', create)
        env = environment.Environment(self.cloud, timeout=20)
        with env.cleanup.scope():
            flavor = env.flavor(env.hosts, env.small)
            [server] = env.tenant.boot(tenant.Boot(flavor))

        self.assertEqual(([None], 'ACTIVE'), (turned_away, server.status))

    def test_a_fault_that_the_listing_leaves_out_is_found(self):
        def as_if_in_another_cell(instances):
            for instance in instances:
                instance.fault = None

        self.start()
        self.patch(objects.InstanceList, 'fill_faults', as_if_in_another_cell)
        env = environment.Environment(self.cloud, timeout=20)
        with env.cleanup.scope():
            flavor = env.flavor(env.hosts, {**env.small, 'VCPU': 99})
            [server] = env.tenant.boot(tenant.Boot(flavor))

        self.assertTrue(server.no_valid_host, server)


class CleanUpTest(CloudTestCase):
    def setUp(self):
        super().setUp()
        self.patch(cleanup, 'UNDO_ATTEMPTS', 1)

    def test_a_host_stuck_in_a_temporary_zone_stays_disabled(self):
        self.start()
        env = environment.Environment(self.cloud)
        host = env.hosts[0]
        broken = fixtures.MockPatchObject(*DELETE_HOST, side_effect=OSError)
        with broken, env.cleanup.scope():
            env.disable(host)
            env.aggregate(as_zone=True).add(host)

        self.assertIn(
            f'disabled service on {host.name}', env.cleanup.leftovers
        )
        self.assertIn('disabled', dict(self.everything()['services']))

    def test_a_soft_deleted_server_keeps_its_allocation_and_project(self):
        self.start({None: {'reclaim_instance_interval': 3600}})
        self.patch(tenant, 'RELEASE_SECONDS', 0)
        refusal = exception.PolicyNotAuthorized(action='force')
        self.useFixture(
            fixtures.MockPatchObject(
                compute_api.API, 'force_delete', side_effect=refusal
            )
        )
        env = environment.Environment(self.cloud)
        with env.cleanup.scope():
            [server] = env.tenant.boot(tenant.Boot(env.flavor(env.hosts)))

        held = self.cloud.placement.get(f'/allocations/{server.id}')
        self.assertEqual(1, len(held['allocations']))
        self.assertEqual(
            ['project', 'servers'],
            sorted(what.split()[0] for what in env.cleanup.leftovers),
        )
