"""A build that fails frees what never reached a host, and only that."""

import copy
import itertools

from nova import exception
from nova import objects
from nova.conductor import manager

from tests.functional import base
from tests.functional import faults
from tests.functional import interleave


class Dispatch(base.Cloud):
    def boot_three_and_fail_the_second(self, method):
        calls = itertools.count()

        def fail(real, *args, **kwargs):
            if next(calls) == 1:
                raise RuntimeError('part-way')
            return real(*args, **kwargs)

        self.wrap(manager.ComputeTaskManager, method, fail)
        self.build(count=3)

    def build(self, **kwargs):
        """Returns once the conductor has done all that it is going to."""
        ended = []

        def note_end(real, *args, **kwargs):
            self.message = (args, copy.copy(kwargs))
            try:
                return real(*args, **kwargs)
            finally:
                ended.append(True)

        self.wrap(type(self.tasks), 'schedule_and_build_instances', note_end)
        self.ask_to_boot(**kwargs)
        self.until(lambda: ended)

    def servers_in_order(self):
        return sorted(self.api.get_servers(), key=lambda s: s['name'])

    def assert_the_others_failed(self):
        _, *others = self.servers_in_order()
        self.assertEqual(['ERROR'] * 2, [s['status'] for s in others])

    def assert_the_first_was_built(self):
        first = self.servers_in_order()[0]
        self.assertEqual('ACTIVE', self.settled(first)['status'])
        spec = objects.RequestSpec.get_by_instance_uuid(
            self.new_context(), first['id']
        )
        self.assertEqual(first['id'], spec.instance_uuid)

    def assert_only_the_first_holds_a_claim(self):
        first = self.servers_in_order()[0]
        self.assertEqual([first['id']], list(self.ledger()))

    @base.race
    def test_a_failure_that_nova_cleans_up_after(self):
        self.boot_three_and_fail_the_second(
            '_create_and_bind_arq_for_instance'
        )
        self.assert_the_others_failed()
        with self.unless('the failed servers keep their claims'):
            self.assert_only_the_first_holds_a_claim()
        self.assert_the_first_was_built()

    @base.race
    def test_a_failure_that_nova_does_not_expect(self):
        self.boot_three_and_fail_the_second('_create_tags')
        with self.unless('the other servers stay in BUILD'):
            self.assert_the_others_failed()
        self.assert_only_the_first_holds_a_claim()
        self.assert_the_first_was_built()

    @base.race
    def test_a_failure_before_any_is_dispatched(self):
        calls = itertools.count()

        def fail(real, *args):
            if next(calls) == 1:
                raise RuntimeError('part-way')
            return real(*args)

        self.wrap(objects.Instance, 'create', fail)
        self.build(count=3)

        with self.unless('the failed servers keep their claims'):
            self.assertEqual({}, self.ledger())
        self.assertEqual({'ERROR': 3}, self.statuses())

    @base.race
    def test_servers_that_fail_the_quota_recheck_hold_nothing(self):
        def over_quota(*args, **kwargs):
            raise exception.TooManyInstances('over quota')

        self.wrap(manager.ComputeTaskManager, '_recheck_quota', over_quota)
        self.build(count=2)

        self.assertEqual({'ERROR': 2}, self.statuses())
        with self.unless('the failed servers keep their claims'):
            self.assertEqual({}, self.ledger())

    @base.race
    def test_a_failure_during_an_outage_is_freed_later(self):
        def over_quota(*args, **kwargs):
            self.wire.on(faults.anything, faults.down)
            raise exception.TooManyInstances('over quota')

        self.wrap(manager.ComputeTaskManager, '_recheck_quota', over_quota)
        self.build()
        self.wire.heal()

        self.sweep()

        with self.unless('the failed server keeps its claim'):
            self.assertEqual({}, self.ledger())

    def assert_a_server_deleted_in_scheduling_is_freed_after(self, fault):
        def delete_and_go_down(real, *args, **kwargs):
            (server,) = self.api.get_servers()
            self.api.delete_server(server['id'])
            hosts = real(*args, **kwargs)
            self.wire.on(faults.anything, fault)
            return hosts

        self.wrap(type(self.tasks), '_schedule_instances', delete_and_go_down)
        self.build()
        self.wire.heal()

        self.sweep()

        with self.unless('a deleted server holds a claim'):
            self.assertEqual({}, self.ledger())
        self.assertEqual([], self.api.get_servers())

    @base.race
    def test_a_deleted_server_is_freed_after_server_errors(self):
        self.assert_a_server_deleted_in_scheduling_is_freed_after(
            faults.unwell
        )

    @base.race
    def test_a_deleted_server_is_freed_after_an_outage(self):
        self.assert_a_server_deleted_in_scheduling_is_freed_after(faults.down)

    @base.race
    def test_a_second_delivery_leaves_the_running_server_alone(self):
        self.build()
        self.all_settled()
        before = self.ledger()
        args, kwargs = self.message

        interleave.start(
            lambda: type(self.tasks).schedule_and_build_instances(
                *args, **kwargs
            )
        ).exception(60)

        with self.unless("the repeat changes the running server's claim"):
            self.assertEqual(before, self.ledger())
        self.assertEqual({'ACTIVE': 1}, self.statuses())
