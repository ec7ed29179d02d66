"""A move that fails, or whose server is deleted, leaves nothing held."""

import contextlib
import functools
import itertools
import types
from unittest import mock

from nova import availability_zones
from nova import exception
from nova.compute import manager as compute_manager
from nova.compute import rpcapi
from nova.compute import utils as compute_utils
from nova.conductor import manager
from nova.conductor.tasks import migrate
from nova.scheduler import rpcapi as scheduler_rpcapi
from nova.scheduler import utils as scheduler_utils
import oslo_messaging as messaging

from nova_saferaces.db import cleanups
from tests import functional
from tests.functional import base
from tests.functional import faults
from tests.functional.base import HOST

LIVE = {'host': None, 'block_migration': 'auto'}
FORCED = {'host': 'host1', 'force': True}
#: Each move's action, its arguments, and its message to a compute host.
MOVES = {
    'migrate': ('migrate', None, 'prep_resize'),
    'live': ('os-migrateLive', LIVE, 'live_migration'),
    'forced live': ('os-migrateLive', {**LIVE, **FORCED}, 'live_migration'),
    'evacuate': ('evacuate', {}, 'rebuild_instance'),
    'forced evacuate': ('evacuate', FORCED, 'rebuild_instance'),
    'unshelve': ('unshelve', None, 'unshelve_instance'),
}
HOST_STEPS = (
    'prep_resize',
    'resize_instance',
    'finish_resize',
    'finish_revert_resize',
    'live_migration',
    '_do_live_migration',
    '_post_live_migration',
    'rebuild_instance',
    'unshelve_instance',
    'terminate_instance',
    'soft_delete_instance',
)
SCHEDULING = (scheduler_rpcapi.SchedulerAPI, 'select_destinations')
IN_A_RESCHEDULE = (
    manager.ComputeTaskManager,
    '_validate_existing_attachment_ids',
)


def after_the_claim(move):
    """A step that comes between the move's claim and its message."""
    if move == 'migrate':
        return scheduler_utils, 'populate_filter_properties'
    return availability_zones, 'get_host_availability_zone'


def fail(real, *args, **kwargs):
    raise RuntimeError('a service is down')


class MoveTestCase(base.Cloud):
    # The last that can force a move.
    microversion = '2.67'
    HOSTS = 2

    def configure(self):
        self.running, self.ended = [], []
        # Before the services start, which then keep their methods.
        self.hosts_steps = types.SimpleNamespace()
        for name in HOST_STEPS:
            setattr(self.hosts_steps, name, lambda step: step())
            on_a_host = functools.partial(self.on_a_host, name)
            self.wrap(compute_manager.ComputeManager, name, on_a_host)

    def on_a_host(self, name, real, *args, **kwargs):
        step = functools.partial(real, *args, **kwargs)
        with self.counted(name):
            return getattr(self.hosts_steps, name)(step)

    def setUp(self):
        super().setUp()
        self.stub_out('nova_saferaces.cloud.placement._PATIENCE', 0)
        for name in (
            'migrate_server',
            'live_migrate_instance',
            'rebuild_instance',
            'unshelve_instance',
            'build_instances',
        ):
            self.wrap(type(self.tasks), name, self.count)

    def count(self, real, *args, **kwargs):
        with self.counted(real.__name__):
            return real(*args, **kwargs)

    @contextlib.contextmanager
    def counted(self, name):
        self.running.append(name)
        try:
            yield
        finally:
            self.ended.append(name)
            self.running.remove(name)

    def prepare(self, move):
        server = self.boot(availability_zone='nova:host0')
        if move == 'unshelve':
            self._shelve_server(server)
            self.until(lambda: not self.settled(server)[HOST])
        if 'evacuate' in move:
            self.set_service('host0', forced_down=True)
        return server

    def move(self, server, move, until=None):
        """Returns once the services have done all that they are going to."""
        self.ended.clear()
        self.act(server, *MOVES[move][:2])
        self.until(until or (lambda: self.ended))
        self.until(lambda: not self.running)
        self.set_service('host0', forced_down=False)

    @contextlib.contextmanager
    def once_at(self, owner, name, wrapper):
        """The first call goes through `wrapper`. Yields whether it has."""
        real, calls, done = getattr(owner, name), itertools.count(), []

        def replacement(*args, **kwargs):
            # The API looks zones up too.
            is_api = owner is availability_zones and not self.running
            if is_api or next(calls):
                return real(*args, **kwargs)
            try:
                return wrapper(real, *args, **kwargs)
            finally:
                done.append(True)

        with mock.patch.object(owner, name, replacement):
            yield done

    def state(self, server):
        shown = self.api.get_server(server['id'])
        held = self.ledger()
        return shown['OS-EXT-STS:task_state'], held.pop(server['id'], {}), held

    def remove(self, server):
        self.api.delete_server(server['id'])
        self.until(lambda: server['id'] not in self.ledger())


class Failures(MoveTestCase):
    @base.race
    def test_a_failure_after_the_claim_frees_it(self):
        found, expected = {}, {}
        for move in MOVES:
            server = self.prepare(move)
            expected[move] = self.state(server)
            with self.once_at(*after_the_claim(move), fail) as done:
                self.move(server, move, lambda: done)
            found[move] = self.state(server)
            self.remove(server)

        with self.unless('the claim stays'):
            self.assertEqual(expected, found)

    @base.race
    def test_a_failure_with_placement_down_is_freed_by_any_sweep(self):
        def go_down(*args, **kwargs):
            self.wire.on(faults.anything, faults.down)
            fail(*args, **kwargs)

        for move in MOVES:
            server = self.prepare(move)
            expected = self.state(server)
            with self.once_at(*after_the_claim(move), go_down) as done:
                self.move(server, move, lambda: done)
            cleanups.forget()  # The conductor restarts.
            self.wire.heal()
            self.sweep()

            with self.unless('the claim stays'):
                self.assertEqual(expected, self.state(server), move)
            self.remove(server)

    @base.race
    def test_an_unshelve_before_the_sweep_does_not_keep_the_last_claim(self):
        def go_down(*args, **kwargs):
            self.wire.on(faults.anything, faults.down)
            fail(*args, **kwargs)

        server = self.prepare('unshelve')
        with self.once_at(*after_the_claim('unshelve'), go_down) as done:
            self.move(server, 'unshelve', lambda: done)
        cleanups.forget()
        self.wire.heal()
        (claimed,) = self.ledger()[server['id']]
        self.set_service(claimed, status='disabled')

        self.move(server, 'unshelve')

        with self.unless('the server holds two hosts'):
            self.assert_ledger_matches_servers()

    @base.as_on_stock
    def test_a_message_that_may_have_arrived_keeps_its_claim(self):
        late = []

        def lose_confirmation(real, *args, **kwargs):
            late.append(lambda: real(*args, **kwargs))
            raise messaging.MessageDeliveryFailure()

        for move in ('unshelve', 'evacuate'):
            server = self.prepare(move)
            message = MOVES[move][2]
            with self.once_at(rpcapi.ComputeAPI, message, lose_confirmation):
                self.move(server, move, lambda: late)
            self.sweep()
            held = self.ledger()[server['id']]

            late.pop()()

            host = self._wait_for_server_parameter(
                server, {'status': 'ACTIVE', 'OS-EXT-STS:task_state': None}
            )[HOST]
            self.assertIn(host, held)
            self.assertEqual(2 if move == 'evacuate' else 1, len(held))

    @base.race
    def test_a_reschedule_that_fails_after_its_claim_is_ended(self):
        self.fail_spawns(lambda host, uuid: True)
        with self.once_at(*IN_A_RESCHEDULE, fail) as done:
            server = self.ask_to_boot().json()['server']
            self.until(lambda: done and not self.running)

        status = self.api.get_server(server['id'])['status']
        with self.unless('the server stays in BUILD with its claim'):
            self.assertEqual(('ERROR', {}), (status, self.ledger()))

    def test_a_conductor_with_no_api_database_frees_it_later(self):
        def go_down(*args, **kwargs):
            self.flags(connection=None, group='api_database')
            self.wire.on(faults.anything, faults.down)
            fail(*args, **kwargs)

        self.fail_spawns(lambda host, uuid: True)
        with self.once_at(*IN_A_RESCHEDULE, go_down) as done:
            self.ask_to_boot()
            self.until(lambda: done and not self.running)
        self.assertEqual(1, len(self.ledger()))
        self.wire.heal()

        cleanups.retry()

        self.assertEqual({}, self.ledger())


class SwitchedOff(MoveTestCase):
    def configure(self):
        super().configure()
        self.options(release_claims=False)

    def test_claims_stay_but_an_evacuation_ends_in_error(self):
        server = self.prepare('evacuate')
        step = (compute_utils, 'notify_about_instance_rebuild')
        with self.once_at(*step, fail) as done:
            self.move(server, 'evacuate', lambda: done)
        self.sweep()

        self.assertEqual(['error'], self.migrations(server))
        self.assertEqual(
            (None, {'host0': 1, 'host1': 1}, {}), self.state(server)
        )

    def test_a_failed_build_ends_in_error_with_its_claim(self):
        self.wrap(manager.ComputeTaskManager, '_create_tags', self.fail_once())
        server = self.boot()
        self.sweep()

        self.assertEqual('ERROR', server['status'])
        self.assertEqual([server['id']], list(self.ledger()))

    def fail_once(self):
        calls = itertools.count()
        return lambda real, *args: real(*args) if next(calls) else fail(real)

    def test_a_repeated_build_is_still_dropped(self):
        def twice(real, *args, **kwargs):
            real(*args, **kwargs)
            real(*args, **kwargs)
            self.ended.append(real)

        self.wrap(type(self.tasks), 'schedule_and_build_instances', twice)
        self.boot()
        self.until(lambda: self.ended)

        self.assertEqual({'ACTIVE': 1}, self.statuses())
        self.assert_ledger_matches_servers()


class Deletes(MoveTestCase):
    def steps(self, move):
        """Where a server can be deleted: (owner, method, what follows)."""
        message = MOVES[move][2]
        host = self.hosts_steps
        if move in ('migrate', 'live', 'forced live'):
            yield migrate, 'replace_allocation_with_migration', 'the step'
        if 'forced' in move:
            yield scheduler_utils, 'claim_resources_on_destination', 'the step'
        else:
            yield (*SCHEDULING, 'the step')
            yield (*SCHEDULING, 'no host')
        yield (*after_the_claim(move), 'the step')
        yield host, message, 'the step'
        if move == 'migrate':
            yield host, 'resize_instance', 'the step'
            yield host, 'finish_resize', 'the step'
        if move == 'live':
            yield host, '_do_live_migration', 'the step'
            yield host, '_post_live_migration', 'the step'

    def delete_at(self, move, owner, name, follows, delete):
        server = self.prepare(move)

        def delete_first(real, *args, **kwargs):
            delete(server)
            if follows == 'no host':
                raise exception.NoValidHost(reason='')
            return real(*args, **kwargs)

        with self.once_at(owner, name, delete_first) as done:
            self.move(server, move, lambda: done)
        return server

    def delete(self, server):
        self.api.delete_server(server['id'])
        self.wait_until_gone(server)

    def wait_until_gone(self, server):
        path = f'/servers/{server["id"]}'
        self.until(lambda: self.call('GET', path).status_code == 404)
        self.until(lambda: 'terminate_instance' not in self.running)

    def assert_nothing_is_held_after_deletes_in(self, *moves):
        for move in moves:
            for step in self.steps(move):
                self.delete_at(move, *step, self.delete)
                self.sweep()
                with self.unless('a deleted server holds allocations'):
                    self.assertEqual({}, self.ledger(), (move, step))

    @base.race
    def test_at_each_step_of_a_migration(self):
        self.assert_nothing_is_held_after_deletes_in('migrate')

    @functional.slow
    @base.race
    def test_at_each_step_of_a_live_migration(self):
        self.assert_nothing_is_held_after_deletes_in('live', 'forced live')

    @functional.slow
    @base.race
    def test_at_each_step_of_an_evacuation_or_unshelve(self):
        self.assert_nothing_is_held_after_deletes_in(
            'evacuate', 'forced evacuate', 'unshelve'
        )

    @base.race
    def test_while_a_migration_is_reverted(self):
        def delete_first(real, step):
            self.delete(server)
            return real(step)

        server = self.prepare('migrate')
        self._migrate_server(server)
        step = (self.hosts_steps, 'finish_revert_resize')
        with self.once_at(*step, delete_first) as done:
            self.act(server, 'revertResize')
            self.until(lambda: done and not self.running)
        self.sweep()

        with self.unless('a deleted server holds allocations'):
            self.assertEqual({}, self.ledger())

    def test_a_soft_deleted_server_holds_its_host_until_it_is_reclaimed(self):
        self.flags(reclaim_instance_interval=3600)

        def soft_delete(server):
            self.api.delete_server(server['id'])
            self.until(lambda: 'soft_delete_instance' in self.ended)

        for move in ('migrate', 'live'):
            for step in list(self.steps(move))[1:5]:
                server = self.delete_at(move, *step, soft_delete)
                self.sweep()
                self.assertIn(server['id'], self.ledger(), (move, step))

                self.act(server, 'forceDelete')
                self.wait_until_gone(server)
                self.sweep()
                self.assertEqual({}, self.ledger(), (move, step))
