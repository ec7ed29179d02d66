"""explain shows what really happened, and recording it harms no boot."""

import time
from unittest import mock

import fixtures
from nova import objects
from nova.conductor import rpcapi as conductor_rpcapi
from nova.db.api import api as api_db
from nova.scheduler import rpcapi as scheduler_rpcapi
from oslo_db import exception as db_exc
import oslo_messaging as messaging

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.db import decisions
from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db import schema
from nova_saferaces.db import tables
from nova_saferaces.recovery import recoverer
from tests.functional import base
from tests.functional import commands
from tests.functional import faults


class RecordedTest(base.Cloud):
    def configure(self):
        self.useFixture(
            fixtures.MockPatchObject(conf, 'is_enabled', lambda _: True)
        )

    def explain(self, *arguments):
        decisions.flush()
        self.result = commands.run('explain', *arguments)
        return [row['Kind'] for row in self.result.rows]

    def of_kind(self, kind, *columns):
        rows = (row for row in self.result.rows if row['Kind'] == kind)
        return [tuple(row[name] for name in columns) for row in rows]

    def test_a_decision_by_server_and_by_request_also_once_deleted(self):
        self.set_service('host0', status='disabled')
        self.boot(self.make_flavor(vcpus=5), host='host1')
        self.wire.on(faults.is_claim, faults.once(faults.busy))
        server = self.boot(name='web')
        (action,) = self.api.get_instance_actions(server['id'])
        request = action['request_id']

        kinds = self.explain('web')
        self.assertEqual(['server', 'decision', 'conflict'], kinds[:3])
        self.assertLess(kinds.index('simulation'), kinds.index('step'))
        self.assertEqual(
            [('placement', 2), ('claims in flight', 2), ('ComputeFilter', 2)],
            self.of_kind('left', 'Name', 'Hosts')[:3],
        )
        first, second = self.of_kind('weighed', 'Name', 'Detail', 'Weight')
        self.assertEqual(
            ('host2', 'chosen', 'host1', 'alternate'), first[:2] + second[:2]
        )
        self.assertGreater(first[2], second[2])
        ((host, detail),) = self.of_kind('decision', 'Name', 'Detail')
        self.assertEqual(server[base.HOST], host)
        self.assertIn(request, detail)

        recorded = kinds[1 : kinds.index('simulation')]
        self._delete_server(server)
        self.assertEqual(recorded, self.explain('web', '--recorded'))
        context = self.new_context()
        objects.RequestSpec.get_by_instance_uuid(
            context, server['id']
        ).destroy()
        for name in (server['id'], f' {request.upper()}'):
            self.assertEqual(recorded, self.explain(name))
            self.assertEqual((0, []), (self.result.code, self.result.errors))

    def test_a_refusal_while_placement_is_down_and_with_other_filters(self):
        server = self.boot(
            self.make_flavor(**{'capabilities:hypervisor_type': 'x'})
        )

        self.flags(enabled_filters=['ComputeFilter'], group='filter_scheduler')
        self.explain(server['id'])
        ((warning,),) = self.of_kind('warning', 'Detail')
        self.assertIn('lacks ComputeCapabilitiesFilter', warning)

        self.wire.on(faults.anything, faults.down)
        self.explain(server['id'])
        self.assertEqual(2, self.result.code)
        self.assertEqual([('refused',)], self.of_kind('decision', 'Name'))
        self.assertEqual(
            ('ComputeCapabilitiesFilter', 0),
            self.of_kind('left', 'Name', 'Hosts')[-1],
        )
        self.explain(server['id'], '--recorded')
        self.assertEqual(1, self.result.code)

    def test_resends_and_what_the_user_is_told(self):
        silent = messaging.MessagingTimeout('no reply')
        with mock.patch.object(
            scheduler_rpcapi.SchedulerAPI,
            'select_destinations',
            side_effect=silent,
        ):
            server = self.boot()
        self.assertEqual(
            'Scheduling failed. No scheduler answered in time.',
            server['fault']['message'],
        )
        self.assertEqual(
            ['resend', 'resend', 'unanswered'],
            sorted(self.explain(server['id'], '--recorded')),
        )

        with mock.patch.object(
            leases, 'hold', side_effect=errors.LeaseTimeout
        ):
            server = self.boot()
        self.assertEqual(
            'Scheduling failed. Timed out waiting for another request to '
            'finish.',
            server['fault']['message'],
        )

    def test_a_recovery(self):
        with mock.patch.object(
            conductor_rpcapi.ComputeTaskAPI, 'schedule_and_build_instances'
        ):
            server = self.ask_to_boot().json()['server']
        with mock.patch.object(recoverer, '_wait_for', return_value=0):
            self.schedulers[0].manager._recoverer.run(self.new_context())

        self.assertEqual(
            ['recovery'], self.explain(server['id'], '--recorded')
        )
        self.assertIn('Buried the boot', self.result.rows[0]['Detail'])

    def test_records_outlast_an_outage_and_are_written_once(self):
        self.boot(count=2)
        self.all_settled()
        real = engine.write

        def lose_reply(work):
            real(work)
            raise db_exc.DBConnectionError()

        with mock.patch.object(engine, 'write', lose_reply):
            decisions.flush()
        self.boot()
        decisions.flush()
        self.assertEqual(3, len(decisions.newest(9)))

    def test_they_are_bounded_in_age_and_number(self):
        for age in (15 * 86400, 4, 3, 2, 1):
            with mock.patch.object(
                time, 'time', return_value=time.time() - age
            ):
                decisions.tell(decisions.RESEND, 'req', ['server'], str(age))
        decisions.flush()
        for most, left in ((9, '4321'), (2, '21')):
            self.options(max_decisions=most)
            self.sweep()
            kept = decisions.newest(9)
            self.assertEqual(left, ''.join(r.details['text'] for r in kept))

    def test_schema_0001_is_upgraded_or_else_is_enough(self):
        with api_db.get_engine().begin() as conn:
            tables.DECISIONS.drop(conn)
            conn.exec_driver_sql(
                f"UPDATE {schema.VERSION_TABLE} SET version_num = '0001'"
            )
        schema._ready.clear()
        denied = db_exc.DBError('CREATE command denied')
        with mock.patch.object(schema, '_migrate', side_effect=denied):
            self.restart_schedulers()
        server = self.boot()
        decisions.flush()
        self.assertEqual(
            ('ACTIVE', '0001'), (server['status'], schema.version())
        )
        self.assertEqual(0, commands.run('status', '--preflight').code)
        self.assertNotIn('decision', self.explain(server['id']))

        self.assertEqual(0, commands.sync().code)
        self.assertEqual(([], '0002'), (schema.missing(), schema.version()))
        self.assertIn('decision', self.explain(self.boot()['id']))
