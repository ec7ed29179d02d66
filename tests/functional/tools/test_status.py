"""nova-saferaces status, on a cloud that is part way through a roll-out."""

import contextlib

import fixtures
from nova import exception
from nova import objects
from nova.db.api import api as api_db
from nova.scheduler import weights
from nova.tests import fixtures as nova_fixtures
from oslo_config import cfg

from nova_saferaces.coordination import service_registry
from nova_saferaces.db import leases
from nova_saferaces.tools.status import leases as status_leases
from nova_saferaces.tools.status import service_report
from tests.functional import base
from tests.functional import commands
from tests.functional import faults

STOCK_SCHEDULER = 'nova.scheduler.manager.SchedulerManager'


class SiteWeigher(weights.BaseHostWeigher):
    def _weigh_object(self, host_state, spec):
        return 0


class SitePluginTest(base.Cloud):
    HOSTS = 0

    def configure(self):
        self.flags(
            weight_classes=[f'{__name__}.SiteWeigher'],
            group='filter_scheduler',
        )

    def test_a_class_on_the_plain_path_is_named_with_the_remedy(self):
        rows = commands.run('status').rows
        (row,) = [each for each in rows if each['Name'] == 'scheduler']
        self.assertEqual('protected', row['State'])
        self.assertRegex(row['Detail'], 'SiteWeigher; .* saferaces_depends_on')


class StatusTest(base.Cloud):
    HOSTS = 0

    def configure(self):
        self.options(cache_hosts=False, ensure_retry=False)

    def setUp(self):
        super().setUp()
        self.useFixture(
            fixtures.MockPatchObject(service_registry, 'API_BEAT', 0.5)
        )
        with contextlib.suppress(exception.ServiceBinaryExists):
            self.add_service('nova-osapi_compute', cfg.CONF.host)
        # On SQLite the API does not announce itself, so the test does.
        self.announcement = service_registry.ApiAnnouncement(
            api_db.get_engine()
        )
        self.announcement.renew()
        self.api_is_alive = True
        self.wrap(status_leases.ApiWatch, 'by_host', self.beat)

    def beat(self, real, *args):
        if self.api_is_alive:
            self.announcement.renew()
        return real(*args)

    def add_service(self, binary, host, **fields):
        objects.Service(
            self.new_context(), binary=binary, host=host, **fields
        ).create()

    def status(self, *arguments):
        result = commands.run('status', *arguments)
        self.services = {
            (row['Name'], row['Host']): row
            for row in result.rows
            if row['Kind'] == 'service'
        }
        self.states = {key: row['State'] for key, row in self.services.items()}
        return result

    def test_each_service_speaks_for_itself(self):
        with leases.hold('group:a'):
            result = self.status()
        self.assertEqual((0, []), (result.code, result.errors), result.rows)
        self.assertEqual(
            {
                ('api', cfg.CONF.host): 'protected',
                ('conductor', 'conductor'): 'reduced',
                ('scheduler', 'scheduler0'): 'protected',
            },
            self.states,
        )
        scheduler = self.services['scheduler', 'scheduler0']
        self.assertIn('idempotent_claims', scheduler['Protections'])
        self.assertNotIn('cache_hosts', scheduler['Protections'])
        self.assertEqual('off: cache_hosts', scheduler['Detail'])
        (lease,) = [row for row in result.rows if row['Kind'] == 'lease']
        self.assertEqual(
            ('group:a', cfg.CONF.host), (lease['Name'], lease['Host'])
        )
        (schema,) = [row for row in result.rows if row['Name'] == 'schema']
        self.assertEqual('0002', schema['Version'])

        # A stock scheduler takes the conductor's host name, and the API
        # comes back as stock while its announcement has yet to expire.
        self.useFixture(
            nova_fixtures.ServiceFixture(
                'scheduler', 'conductor', manager=STOCK_SCHEDULER
            )
        )
        self.useFixture(
            fixtures.MockPatchObject(service_registry, 'API_BEAT', 600)
        )
        self.announcement.renew()
        self.useFixture(
            fixtures.MockPatchObject(service_registry, 'API_BEAT', 0.1)
        )
        self.api_is_alive = False

        self.assertEqual(1, self.status().code)
        self.assertEqual('unprotected', self.states['scheduler', 'conductor'])
        self.assertEqual('reduced', self.states['conductor', 'conductor'])
        self.assertEqual('unprotected', self.states['api', cfg.CONF.host])
        self.assertEqual(0, self.status('--preflight').code)

    def test_the_upgrade_check_exits_as_novas_does(self):
        code, out, _ = commands.run_for_text('upgrade', 'check')
        # It warns of the methods that this fixture has patched.
        self.assertEqual((1, 3), (code, out.count('Result: Success')))
        self.wire.on(faults.anything, faults.down)
        code, out, _ = commands.run_for_text('upgrade', 'check')
        self.assertEqual(2, code)
        self.assertRegex(out, r'Check: Placement\W+Result: Failure')

    def test_a_standalone_api_and_no_scheduler(self):
        self.schedulers[0].kill()
        self.add_service('nova-osapi_compute', '0.0.0.0')
        self.wrap(
            service_registry,
            '_introduce',
            lambda real, name: {**real(name), 'listed_as': '0.0.0.0'},
        )
        self.announcement = service_registry.ApiAnnouncement(
            api_db.get_engine()
        )

        result = self.status()

        self.assertEqual(1, result.code)
        self.assertNotIn('unprotected', self.states.values())
        details = {
            row['Name']: row['Detail']
            for row in result.rows
            if row['Kind'] == 'check'
        }
        self.assertEqual('no scheduler runs', details['services'])
        self.assertIn('a stock one would not be seen', details['api'])
        self.assertIn('becomes stock', details['configuration'])

    def test_what_does_not_answer_is_unknown(self):
        self.add_service('nova-scheduler', 'hung')
        self.add_service(
            'nova-scheduler', 'gone', last_seen_up='2020-01-01T00:00:00Z'
        )
        self.wire.on(faults.anything, faults.down)

        def without_cell0(real, context, cell):
            if cell.is_cell0():
                raise OSError('no route')
            return real(context, cell)

        self.wrap(service_report, '_services_in', without_cell0)

        result = self.status('--timeout=3')

        self.assertEqual(2, result.code)
        self.assertEqual('down', self.states['scheduler', 'gone'])
        self.assertEqual('protected', self.states['scheduler', 'scheduler0'])
        self.assertEqual(
            [('placement', None), ('scheduler', 'hung'), ('cell0', None)],
            [
                (row['Name'], row['Host'])
                for row in result.rows
                if row['State'] == 'unknown'
            ],
        )
        self.assertEqual(
            [
                'nova-saferaces: this result is partial: placement is '
                'unavailable: connection refused (and 2 more)'
            ],
            result.errors,
        )
