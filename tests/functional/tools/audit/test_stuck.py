from nova.tests import fixtures as nova_fixtures

from nova_saferaces.conductor import builds
from tests.functional import interleave
from tests.functional.base import only_on_stock
from tests.functional.tools.audit import base
from tests.functional.tools.audit.base import FLAVOR


class Stuck(base.Audited):
    def states(self):
        return {
            server['id']: (server['status'], server['OS-EXT-STS:task_state'])
            for server in self.api.get_servers()
        }

    def stall_a_build(self, owner, name, **fields):
        gate = interleave.Gate()
        self.wrap(owner, name, gate.after)
        server = self.ask_to_boot(**fields).json()['server']['id']
        gate.wait_until_reached()
        return server, gate

    def test_only_named_operations_are_ended_and_undo_brings_them_back(self):
        resizing, living = self.boot_on('host0'), self.boot_on('host0')
        rpc = self.tasks.compute_rpcapi
        lost = [
            self.cut_off(rpc, name)
            for name in (
                'prep_resize',
                'live_migration',
                'build_and_run_instance',
            )
        ]
        self.act(resizing, 'migrate')
        self.act(
            living, 'os-migrateLive', {'host': None, 'block_migration': 'auto'}
        )
        in_cell = self.ask_to_boot().json()['server']['id']
        self.until(lambda: all(lost))
        volume = nova_fixtures.CinderFixture.IMAGE_BACKED_VOL
        disk = {'source_type': 'volume', 'destination_type': 'volume'}
        unmapped, stalled = self.stall_a_build(
            self.tasks,
            '_schedule_instances',
            tags=['kept'],
            imageRef='',
            block_device_mapping_v2=[
                {**disk, 'uuid': volume, 'boot_index': 0}
            ],
        )
        expected = {
            ('stuck-in-scheduling', unmapped): False,
            ('stuck-in-scheduling', in_cell): False,
            ('stuck-operation', resizing['id']): False,
            ('stuck-operation', living['id']): False,
        }
        self.assertEqual(expected, self.audit())
        before = self.states(), self.holdings()
        names = [f'--give-up={uuid}' for _, uuid in expected]
        self.assertEqual({'manual'}, set(self.repair().values()))
        self.assertEqual({}, self.repair(*names, grace=3600))
        self.assertEqual(before, (self.states(), self.holdings()))

        def give_up():
            self.assertEqual(['done'] * 4, list(self.repair(*names).values()))
            self.assertEqual(
                {
                    unmapped: ('ERROR', None),
                    in_cell: ('ERROR', None),
                    resizing['id']: ('ACTIVE', None),
                    living['id']: ('ACTIVE', None),
                },
                self.states(),
            )
            self.assert_ledger_matches_servers()
            self.assertEqual({}, self.audit())

        give_up()
        self.assertEqual(({'done'}, 0), (set(self.undo().values()), self.code))
        self.assertEqual(before, (self.states(), self.holdings()))
        self.assertEqual({'not-needed'}, set(self.undo().values()))
        self.assertEqual(expected, self.audit())
        give_up()

        buried = self.api.get_server(unmapped)
        self.assertIn('gave up', buried['fault']['message'])
        self.assertEqual(['kept'], buried['tags'])
        attached = buried['os-extended-volumes:volumes_attached']
        self.assertEqual([volume], [each['id'] for each in attached])
        # A conductor that was only slow builds nothing.
        late = interleave.Gate()
        self.wrap(builds.FirstBuild, '_free_deleted', late.after)
        stalled.open()
        late.wait_until_reached()
        late.open()
        self.assertNotIn(unmapped, self.holdings())
        self.assertEqual({}, self.audit())
        # And the others can move again.
        self.act(resizing, 'migrate')
        self.assertEqual('VERIFY_RESIZE', self.settled(resizing)['status'])

    def test_an_evacuation_is_never_reopened(self):
        server = self.boot_on('host0')
        lost = self.cut_off(self.tasks.compute_rpcapi, 'rebuild_instance')
        self.set_service('host0', forced_down=True)
        self.act(server, 'evacuate', {})
        self.until(lambda: lost)
        uuid = server['id']
        self.assertEqual({uuid: 'done'}, self.repair('--give-up', uuid))
        self.assertEqual({uuid: {'host0': FLAVOR}}, self.holdings())
        # It would have host0 destroy the only copy.
        self.assertEqual('refused', self.undo()[uuid])
        self.assertEqual(['error'], self.migrations(server))

    @only_on_stock
    def test_a_stock_cloud_has_no_fence(self):
        lost = self.cut_off(
            self.tasks.compute_rpcapi, 'build_and_run_instance'
        )
        uuid = self.ask_to_boot().json()['server']['id']
        self.until(lambda: lost)
        (row,) = self.command('repair', '--give-up', uuid)
        self.assertEqual('refused', row['Outcome'])
        self.assertIn('is stock', row['Detail'])
