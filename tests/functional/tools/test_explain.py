"""nova-saferaces explain agrees with the scheduler, and writes nothing."""

import fixtures
from nova import objects
from nova.db.api import api as api_db
import sqlalchemy as sa

from nova_saferaces import conf
from nova_saferaces.db import schema
from nova_saferaces.db import tables
from nova_saferaces.tools import simulation
from tests.functional import base
from tests.functional import commands
from tests.functional import faults


class ExplainTest(base.Cloud):
    HOSTS = 4
    EXTRA_FILTERS = ('AggregateInstanceExtraSpecsFilter',)

    def configure(self):
        # The fixture turns the plugin on with no nova.conf.
        self.useFixture(
            fixtures.MockPatchObject(conf, 'is_enabled', lambda _: True)
        )

    def explain(self, server, *arguments):
        writes = []

        def watch(conn, cursor, statement, *args):
            if statement.startswith(('INSERT', 'UPDATE', 'DELETE', 'CREATE')):
                writes.append(statement)

        sa.event.listen(sa.engine.Engine, 'before_cursor_execute', watch)
        try:
            result = commands.run('explain', server['id'], *arguments)
        finally:
            sa.event.remove(sa.engine.Engine, 'before_cursor_execute', watch)
        # The services' heartbeats go on meanwhile.
        self.assertEqual([], [w for w in writes if 'UPDATE services' not in w])
        self.assertEqual([], result.errors)
        self.left = {
            row['Name']: row['Hosts']
            for row in result.rows
            if row['Kind'] == 'step'
        }
        self.best = [row for row in result.rows if row['Kind'] == 'best']
        return result

    def why_out(self, server, host):
        result = self.explain(server, '--host', host)
        self.assertEqual((1, 'out'), (result.code, result.rows[-1]['Kind']))
        return result.rows[-1]['Detail']

    def test_a_failed_server(self):
        self.set_service('host0', status='disabled')
        self.boot(self.make_flavor(vcpus=9), host='host1')
        gold = self.api.post_aggregate({'aggregate': {'name': 'gold'}})['id']
        self.change_aggregate(gold, set_metadata={'metadata': {'tier': 'a'}})
        flavor = self.make_flavor(
            vcpus=2, **{'aggregate_instance_extra_specs:tier': 'a'}
        )
        server = self.boot(flavor, name='=failed')
        self.assertEqual('ERROR', server['status'])

        self.assertEqual(1, self.explain({'id': '=failed'}).code)
        self.assertEqual(4, self.left['compute nodes'])
        self.assertEqual(2, self.left['placement'])
        self.assertEqual(2, self.left['ComputeFilter'])
        self.assertEqual(0, self.left['AggregateInstanceExtraSpecsFilter'])
        self.assertEqual(
            'its compute service is disabled', self.why_out(server, 'host0')
        )
        self.assertEqual(
            'the request needs 2 VCPU, and it has 1 free of 10',
            self.why_out(server, 'host1'),
        )
        self.assertRegex(
            self.why_out(server, 'HOST2'),
            '^AggregateInstanceExtraSpecsFilter rejects it: .*tier',
        )

        # The one host that would do is found beyond placement's limit.
        self.flags(max_placement_results=1, group='scheduler')
        self.change_aggregate(gold, add_host={'host': 'host3'})
        self.assertEqual(0, self.explain(server).code)
        self.assertEqual(['host3'], [row['Name'] for row in self.best])

        unknown = self.boot(self.make_flavor(**{'trait:CUSTOM_X': 'required'}))
        rows = self.explain(unknown).rows
        self.assertIn('No such trait(s): CUSTOM_X', rows[-1]['Detail'])
        self.assertIn(
            'lacks the trait CUSTOM_X', self.why_out(unknown, 'host2')
        )

    def test_a_placed_server_also_on_a_cloud_without_our_tables(self):
        zone = {'aggregate': {'name': 'east', 'availability_zone': 'e'}}
        east = self.api.post_aggregate(zone)['id']
        self.change_aggregate(east, add_host={'host': 'host3'})
        zoned = self.boot(availability_zone='e')
        for host, vcpus in (('host0', 5), ('host1', 3), ('host2', 1)):
            self.boot(self.make_flavor(vcpus=vcpus), host=host)
        server = self.boot()

        self.assertEqual(0, self.explain(server, '--top=3').code)
        self.assertEqual(3, len(self.best))
        for row in self.best:
            self.assertAlmostEqual(
                row['Weight'], sum(row['Detail'].values()), delta=0.01
            )
        top = [
            r['Name']
            for r in self.best
            if r['Weight'] == self.best[0]['Weight']
        ]
        self.assertIn(self.boot()[base.HOST], top)

        hints = self.make_group('anti-affinity')
        first, second = self.boot(hints=hints), self.boot(hints=hints)
        for has_tables in (True, False):
            if not has_tables:
                self.drop_our_tables()
            self.assertRegex(
                self.why_out(second, first[base.HOST]),
                '^ServerGroupAntiAffinityFilter rejects it',
            )
            own = self.explain(second, '--host', second[base.HOST])
            self.assertEqual((0, 'in'), (own.code, own.rows[-1]['Kind']))
            self.assertEqual(
                'in placement it is not in the aggregate east',
                self.why_out(zoned, 'host0'),
            )

    def drop_our_tables(self):
        for scheduler in self.schedulers:
            scheduler.manager._close_topic()
        with api_db.get_engine().begin() as conn:
            tables.METADATA.drop_all(conn)
            conn.execute(sa.text(f'DROP TABLE {schema.VERSION_TABLE}'))

    def test_errors_are_one_line(self):
        server, twin = self.boot(), self.boot()
        (nobody,) = base.new_uuids(1)

        def error(*arguments):
            result = commands.run('explain', *arguments)
            self.assertEqual((2, []), (result.code, result.rows))
            (line,) = result.errors
            return line

        self.assertIn(f'no server has the UUID {nobody}', error(nobody))
        self.assertIn('no server is named "%\'"', error("%'"))
        self.assertIn("2 servers are named 'server'", error('server'))
        self.assertIn(
            "no compute host is named 'x'", error(twin['id'], '--host=x')
        )
        self.flags(
            query_placement_for_routed_network_aggregates=True,
            group='scheduler',
        )
        partial = commands.run('explain', server['id'])
        self.assertEqual(
            (2, 'unknown'), (partial.code, partial.rows[-1]['Kind'])
        )
        self.assertIn('partial: the segments', partial.errors[0])
        self.wire.on(faults.anything, faults.down)
        self.assertIn('placement is unavailable', error(server['id']))

        # What Nova would write while it loads an old record is not kept.
        context = self.new_context()
        spec = objects.RequestSpec.get_by_instance_uuid(context, twin['id'])
        with simulation.never_committing():
            spec.availability_zone = 'changed'
            spec.save()
        spec = objects.RequestSpec.get_by_instance_uuid(context, twin['id'])
        self.assertIsNone(spec.availability_zone)
