from nova.tests import fixtures as nova_fixtures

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

    @only_on_stock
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
        self.wrap(
            self.tasks.report_client,
            'delete_allocation_for_instance',
            late.after,
        )
        stalled.open()
        late.wait_until_reached()
        late.open()
        self.assertNotIn(unmapped, self.holdings())
        self.assertEqual({}, self.audit())
        # And the others can move again.
        self.act(resizing, 'migrate')
        self.assertEqual('VERIFY_RESIZE', self.settled(resizing)['status'])

    def test_giving_up_never_risks_a_guest(self):
        living, evacuee = self.boot_on('host0'), self.boot_on('host2')
        lost = [
            self.cut_off(self.computes['host0'].driver, 'live_migration'),
            self.cut_off(self.tasks.compute_rpcapi, 'rebuild_instance'),
            self.cut_off(self.tasks.compute_rpcapi, 'build_and_run_instance'),
        ]
        self.act(
            living,
            'os-migrateLive',
            {'host': 'host1', 'block_migration': 'auto'},
        )
        made = self.ask_to_boot(availability_zone='nova:host2')
        queued = made.json()['server']['id']
        self.until(lambda: lost[0] and lost[2])
        self.set_service('host2', forced_down=True)
        self.act(evacuee, 'evacuate', {})
        self.until(lambda: lost[1])
        living, evacuee = living['id'], evacuee['id']

        # The live migration's guest may be on either host, and the down host
        # may yet build what is in its queue.
        self.assertEqual(
            {living: 'manual', evacuee: 'done', queued: 'refused'},
            self.repair(
                *(f'--give-up={s}' for s in (living, evacuee, queued))
            ),
        )
        first = self.journal
        held = self.holdings()
        self.assertEqual({'host1': FLAVOR}, held[living])
        self.assertEqual({'host2': FLAVOR}, held[evacuee])
        self.assertEqual('manual', self.repair()[living])
        self.assertEqual('done', self.repair('--give-up', living)[living])
        self.assertEqual({'host0': FLAVOR}, self.holdings()[living])

        # Reopened, the evacuation would have host2 destroy its only copy.
        self.assertEqual('refused', self.undo(first)[evacuee])
        self.assertEqual(['error'], self.migrations({'id': evacuee}))
