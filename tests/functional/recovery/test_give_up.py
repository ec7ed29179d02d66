"""What is left to a person is reported, and its next step is safe."""

import shlex

from nova.compute import manager as compute_manager

from tests.functional import interleave
from tests.functional.recovery import base

HOSTS = compute_manager.ComputeManager


class GiveUp(base.Recovering):
    def assert_left_and_reported(self, server):
        """Returns the remedy."""
        before = self.picture(server)
        self.wait(270)
        self.assertEqual(before, self.picture(server))
        (row,) = self.command('audit', grace=3600)
        self.assertEqual(server['id'], row['Subject'])
        return row['Remedy']

    def follow(self, remedy):
        program, *arguments = shlex.split(remedy.split('"')[-2])
        self.assertEqual('nova-saferaces', program)
        journal = f'--journal={self.directory}/{self.seconds}'
        return [row['Outcome'] for row in self.command(*arguments, journal)]

    def source_returns(self):
        self.computes['host0'] = self.restart_compute_service(
            self.computes['host0']
        )

    def evacuate_up_to(self, owner, step):
        server = self.boot_on('host0')
        self.set_service('host0', forced_down=True)
        self.cut_off(owner, step)
        self.seconds += 5
        self.act(server, 'evacuate', {})
        self.until_event(server, 'evacuate', 'compute_rebuild_instance')
        return server

    def test_a_soft_delete_that_a_host_has_begun_is_reported(self):
        self.flags(reclaim_instance_interval=3600)
        server, gate = self.boot_on('host0'), interleave.Gate()
        self.addCleanup(gate.open)
        self.wrap(self.computes['host0'].driver, 'soft_delete', gate.before)
        self.api.delete_server(server['id'])
        gate.wait_until_reached()
        self.wait()
        self.assertEqual(
            [('stuck-operation', server['id'])], list(self.audit())
        )

    def test_an_evacuation_that_has_spawned_leaves_one_guest(self):
        tracker = self.computes['host1'].manager.rt
        server = self.evacuate_up_to(tracker, 'finish_evacuation')
        remedy = self.assert_left_and_reported(server)
        self.assertEqual(['done'], self.follow(remedy))
        self.source_returns()
        self.assertEqual(
            (['host1'], {server['id']: {'host1': 1}}, 'host1'),
            (self.guests(server), self.ledger(), self.state(server)[2]),
        )

    def test_an_evacuation_that_may_have_spawned_is_refused(self):
        self.cut_off(self.computes['host1'].manager.rt, 'finish_evacuation')
        server = self.evacuate_up_to(HOSTS, '_do_rebuild_instance')
        self.assertIn(
            'evacuate the server again', self.assert_left_and_reported(server)
        )
        outcomes = self.repair('--give-up', server['id'])
        self.assertEqual({server['id']: 'refused'}, outcomes)
        self.act(server, 'evacuate', {})
        self.until_move_is(server, 'done')
        self.source_returns()
        self.wait()
        self.assertEqual((['host1'], {}), (self.guests(server), self.audit()))

    def test_a_live_migration_that_was_only_queued_never_runs(self):
        server = self.boot_on('host0')
        queue = interleave.Gate()
        self.wrap(HOSTS, '_do_live_migration', queue.before)
        ended = self.count_ends(HOSTS, '_do_live_migration')
        self.act(server, 'os-migrateLive', base.LIVE)
        queue.wait_until_reached()
        self.until_event(server, 'live-migration', 'compute_live_migration')
        remedy = self.assert_left_and_reported(server)
        self.assertEqual(['done'], self.follow(remedy))
        queue.open()
        self.until(lambda: ended)
        self.assertEqual(
            (
                ('ACTIVE', None, 'host0'),
                ['host0'],
                {server['id']: {'host0': 1}},
            ),
            self.picture(server)[:3],
        )

    def test_a_build_that_was_only_queued_never_runs(self):
        queue = interleave.Gate()
        self.wrap(HOSTS, '_do_build_and_run_instance', queue.before)
        ended = self.count_ends(HOSTS, '_do_build_and_run_instance')
        server = self.start_boot()
        queue.wait_until_reached()
        outcomes = self.repair('--give-up', server['id'])
        queue.open()
        self.until(lambda: ended)
        self.assertEqual({server['id']: 'done'}, outcomes)
        self.assertEqual(
            (('ERROR', None, None), [], {}, []), self.picture(server)
        )

    def test_a_resize_whose_disks_have_moved(self):
        server = self.boot_on('host0')
        held = self.hold_message(base.TO_HOST, 'finish_resize')
        self.act(server, 'migrate')
        self.until_event(server, 'migrate', 'compute_resize_instance')
        remedy = self.assert_left_and_reported(server)
        self.assertEqual(['done'], self.follow(remedy))
        ended = self.count_ends(HOSTS, 'finish_resize')
        held[0]()
        self.until(lambda: ended)
        self.assertEqual(('ERROR', None, 'host1'), self.state(server))
        self.assert_ledger_matches_servers()

    def test_an_open_handler_is_refused_and_shows_once_its_host_is_down(self):
        spawn = interleave.Gate()
        self.wrap(self.computes['host0'].driver, 'spawn', spawn.before)
        server = self.start_boot(availability_zone='nova:host0')
        spawn.wait_until_reached()
        outcomes = self.repair('--give-up', server['id'])
        self.assertEqual({server['id']: 'refused'}, outcomes)
        self.flags(service_down_time=60)
        self.assertIn('host0 has begun', self.assert_left_and_reported(server))
        spawn.open()
        self.assertEqual('ACTIVE', self.settled(server)['status'])


class Remedies(base.Recovering):
    def test_giving_up_on_one_server_keeps_the_grace_of_the_others(self):
        stuck, other = self.lose_boot(), self.boot_on('host0')
        self.hold(other['id'], host0={'VCPU': 1}, host1={'VCPU': 1})
        remedy = self.command('audit')[0]['Remedy']
        _, *arguments = shlex.split(remedy.split('"')[-2])
        rows = self.command(*arguments, f'--journal={self.directory}/journal')
        self.assertEqual([stuck['id']], [row['Subject'] for row in rows])

    def test_an_unshelve_whose_host_died_can_be_tried_again(self):
        server, dying = self.offloaded(), interleave.Gate()
        self.addCleanup(dying.open)

        def die(real, *args, **kwargs):
            died.append(real)
            if len(died) > 1:
                return real(*args, **kwargs)
            return dying.stop_here()

        died = []
        self.wrap(HOSTS, '_unshelve_instance', die)
        self.act(server, 'unshelve')
        dying.wait_until_reached()
        for compute in self.computes.values():
            compute.manager.init_host(compute.service_ref)
        self.wait(300)
        (row,) = self.command('audit')
        self.set_service(row['Remedy'].split()[0], forced_down=True)
        self.repair('--give-up', server['id'])
        self.assertEqual('SHELVED_OFFLOADED', self.state(server)[0])
