"""Moves hold what they hold in stock Nova, and repeats add nothing."""

from nova import exception
from nova import objects
from nova.db.main import api as cell_db
from nova.scheduler import rpcapi

from tests.functional import base
from tests.functional.base import HOST


class MoveTestCase(base.Cloud):
    HOSTS = 4

    def setUp(self):
        super().setUp()
        self.server = self.boot(host='host0')
        self.requests = []

    def send_every_request_twice(self):
        def twice(real, api, context, spec, *args):
            self.requests.append((context, spec.obj_clone()))
            first = real(api, context, spec, *args)
            self.set_service(first[0][0].service_host, status='disabled')
            second = real(api, context, spec, *args)
            self.set_service(first[0][0].service_host, status='enabled')
            return second

        self.wrap(rpcapi.SchedulerAPI, 'select_destinations', twice)

    def move(self, action, arguments=None):
        self.act(self.server, action, arguments)
        return self.settled(self.server)[HOST]

    def evacuate(self, source, **arguments):
        self.set_service(source, forced_down=True)
        return self.move('evacuate', arguments)

    def held(self):
        return self.ledger().get(self.server['id'], {})


class Evacuations(MoveTestCase):
    @base.race
    def test_a_repeat_adds_no_second_destination(self):
        self.send_every_request_twice()
        destination = self.evacuate('host0')
        with self.unless('the repeat claims a second host'):
            self.assertEqual({'host0': 1, destination: 1}, self.held())

    @base.race
    def test_a_second_evacuation_keeps_both_earlier_hosts(self):
        self.send_every_request_twice()
        second = self.evacuate('host0')
        third = self.evacuate(second)

        with self.unless('the repeat claims a second host'):
            self.assertEqual({'host0': 1, second: 1, third: 1}, self.held())
        self.assertEqual(['done', 'done'], self.migrations(self.server))

    def test_a_late_copy_of_the_first_evacuation_adds_nothing(self):
        self.send_every_request_twice()
        second = self.evacuate('host0')
        self.evacuate(second)
        before = self.held()
        context, spec = self.requests[0]

        answer = self.select(spec, [self.server['id']], context)

        self.assertEqual([second], base.first_hosts(answer))
        self.assertEqual(before, self.held())

    def test_an_earlier_source_is_never_the_result(self):
        self.evacuate('host0', host='host1')
        # Marked up again, but not restarted: it still has the old guest.
        service = objects.Service.get_by_compute_host(
            self.new_context(), 'host0'
        )
        service.forced_down = False
        service.save()
        for host in ('host2', 'host3'):
            self.set_service(host, status='disabled')

        self.assertEqual('host1', self.evacuate('host1'))
        self.assertEqual(['done', 'error'], self.migrations(self.server))
        self.assertEqual({'host0': 1, 'host1': 1}, self.held())


class OtherMoves(MoveTestCase):
    def configure(self):
        self.flags(allow_resize_to_same_host=True)

    def setUp(self):
        super().setUp()
        self.send_every_request_twice()

    def assert_source_is_on_the_migration(self, destination, vcpus):
        migration = self.get_migration_uuid_for_instance(self.server['id'])
        self.assertEqual(
            {migration: {'host0': 1}, self.server['id']: {destination: vcpus}},
            self.ledger(),
        )

    @base.race
    def test_cold_migration(self):
        destination = self.move('migrate')
        with self.unless('the repeat claims a second host'):
            self.assert_source_is_on_the_migration(destination, 1)
        self.move('revertResize')
        self.assert_ledger_matches_servers()

    def test_resize_on_the_same_host(self):
        for host in self.hosts[1:]:
            self.set_service(host, status='disabled')
        self.move('resize', {'flavorRef': self.make_flavor(vcpus=3)})
        self.assert_source_is_on_the_migration('host0', 3)

    @base.race
    def test_live_migration(self):
        self.act(
            self.server,
            'os-migrateLive',
            {'host': None, 'block_migration': 'auto'},
        )
        self.until(lambda: self.migrations(self.server) == ['completed'])
        self.until(lambda: len(self.ledger()) == 1)
        with self.unless('the repeat claims a second host'):
            self.assert_ledger_matches_servers()

    @base.race
    def test_unshelving_twice(self):
        for _ in range(2):
            self._shelve_server(self.server)
            self.settled(self.server)
            self.move('unshelve')
            with self.unless('the repeat claims a second host'):
                self.assert_ledger_matches_servers()

    def test_unshelving_after_an_offload_that_left_its_host_set(self):
        self.move('shelve')
        cell_db.instance_update(
            self.new_context(),
            self.server['id'],
            {'host': 'host0', 'node': 'host0'},
        )
        self.assertEqual({}, self.held())

        host = self.move('unshelve')

        self.assertEqual({'ACTIVE': 1}, self.statuses())
        self.assertEqual({host: 1}, self.held())

    def test_a_new_unshelve_is_not_given_a_failed_ones_host(self):
        self._shelve_server(self.server)
        self.settled(self.server)
        context = self.new_context()
        spec = objects.RequestSpec.get_by_instance_uuid(
            context, self.server['id']
        )
        spec.requested_destination = objects.Destination(cell=None)
        self.stub_out(f'{__name__}.OtherMoves.set_service', lambda *a, **k: 0)
        (failed,) = base.first_hosts(self.select(spec, [self.server['id']]))
        MoveTestCase.set_service(self, failed, status='disabled')

        self.assertNotEqual(failed, self.move('unshelve'))

    def test_rebuild_claims_nothing(self):
        self.stub_out(f'{__name__}.OtherMoves.set_service', lambda *a, **k: 0)
        image = 'a2459075-d96c-40d5-893e-577ff92e721c'
        self.assertEqual('host0', self.move('rebuild', {'imageRef': image}))
        self.assertEqual({'host0': 1}, self.held())

    def test_a_late_copy_of_a_reverted_resize_claims_nothing(self):
        self.move('migrate')
        self.move('revertResize')
        context, spec = self.requests[0]

        self.assertRaises(
            exception.NoValidHost,
            self.select,
            spec,
            [self.server['id']],
            context,
        )
        self.assert_ledger_matches_servers()
