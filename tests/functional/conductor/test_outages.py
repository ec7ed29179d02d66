"""A database outage is waited out, or ends the request. No boot is lost."""

import itertools
import threading

from nova import objects
from nova.conductor import manager

from nova_saferaces.db import cleanups
from nova_saferaces.db import leases
from tests import functional
from tests.functional import base
from tests.functional import db_faults
from tests.functional.base import HOST


class OutageTestCase(base.Cloud):
    HOSTS = 2

    def setUp(self):
        super().setUp()
        self.ended = []
        for name in ('schedule_and_build_instances', 'migrate_server'):
            self.wrap(type(self.tasks), name, self.count)

    def count(self, real, *args, **kwargs):
        try:
            return real(*args, **kwargs)
        finally:
            self.ended.append(real)

    def assert_nothing_is_left_over(self):
        self.sweep()
        self.assert_ledger_matches_servers()
        for prefix in ('build:', 'claim:', 'group:', 'quota:', 'admitted:'):
            self.assertEqual({}, leases.live(prefix))


class EachStatement(OutageTestCase):
    """Of a boot and of a migration, with a group and a quota."""

    def setUp(self):
        super().setUp()
        self.flags(instances=100, group='quota')
        self.group = self.make_group('anti-affinity')
        self.ours = self.useFixture(db_faults.OurTransactions())

    def boot_and_migrate(self):
        server = self.boot(hints=self.group)
        self.assertEqual('ACTIVE', server['status'], server.get('fault'))
        self._migrate_server(server)
        self._confirm_resize(server)
        self.assertNotEqual(server[HOST], self.settled(server)[HOST])
        self.assert_nothing_is_left_over()
        self._delete_server(server)

    def fail_each_first_try(self, fail):
        failed = set()

        def hook(name, attempt):
            if attempt in failed:
                return attempt()
            failed.add(attempt)
            return fail(attempt)

        self.ours.hook = hook
        self.boot_and_migrate()
        self.assertGreater(len(failed), 20)

    def test_a_short_outage_is_waited_out(self):
        for error in (
            db_faults.read_only,
            db_faults.not_ready,
            db_faults.deadlock,
        ):

            def fail(attempt, error=error):
                raise error()

            self.fail_each_first_try(fail)

    def test_a_commit_whose_reply_is_lost_is_safe_to_repeat(self):
        def lose_reply(attempt):
            attempt()
            raise db_faults.lost_connection()

        self.fail_each_first_try(lose_reply)

    def in_long_outages(self, request):
        """Yields the outcome of `request` for an outage that begins at each
        statement in turn, and lasts until the request is over."""
        self.options(database_wait=0)
        self.stub_out('nova_saferaces.db.outages._LEAST_ATTEMPTS', 1)
        tried, began = set(), []

        def hook(name, attempt):
            # This reads back Nova's own write. The recovery tests fail it.
            if 'recovery.fence' in name[0]:
                return attempt()
            if not began and name not in tried:
                tried.add(name)
                began.append(name)
            if began and self.is_down:
                raise db_faults.read_only()
            return attempt()

        while True:
            self.ended.clear()
            began.clear()
            self.is_down, self.ours.hook = True, hook
            response = request()
            if response.ok:
                self.until(lambda: self.ended)
            self.is_down = False
            self.ours.hook = lambda name, attempt: attempt()
            cleanups.retry()
            yield response, list(began)
            if not began:
                self.assertGreater(len(tried), 8)
                return

    def test_a_long_outage_ends_a_boot_with_a_fault_that_names_it(self):
        outages = self.in_long_outages(
            lambda: self.ask_to_boot(hints=self.group)
        )
        for response, statement in outages:
            if not response.ok:
                self.assertEqual(503, response.status_code, statement)
                self.assertIn('database is unavailable', response.text)
            for server in self.all_settled():
                if server['status'] != 'ACTIVE':
                    # Nova 28 leaves the fault out of a listing.
                    fault = self.settled(server)['fault']['message']
                    self.assertIn('database is unavailable', fault, statement)
            self.assert_nothing_is_left_over()
            if response.ok:
                self._delete_server(response.json()['server'])

    @functional.slow
    def test_a_long_outage_leaves_a_migrating_server_whole(self):
        server = self.boot(hints=self.group)
        path = f'/servers/{server["id"]}/action'
        outages = self.in_long_outages(
            lambda: self.call('POST', path, {'migrate': None})
        )
        for response, statement in outages:
            self.assertIn(response.status_code, (202, 503), statement)
            if self.settled(server)['status'] == 'VERIFY_RESIZE':
                self._confirm_resize(server)
            self.assertEqual({'ACTIVE': 1}, self.statuses(), statement)
            self.assert_nothing_is_left_over()


class WholeDatabase(OutageTestCase):
    """Nova's own writes fail too."""

    def setUp(self):
        super().setUp()
        self.writer = self.useFixture(db_faults.Writer())

    def test_accepted_boots_outlast_a_read_only_database(self):
        outage = threading.Event()

        def wait(real, *args, **kwargs):
            outage.wait(base.DEADLINE)
            return real(*args, **kwargs)

        self.wrap(type(self.tasks), 'schedule_and_build_instances', wait)
        for _ in range(6):
            self.ask_to_boot().raise_for_status()
        self.writer.error = db_faults.read_only
        outage.set()
        self.until(lambda: self.writer.refusals > 30)
        self.writer.error = None

        self.assertEqual({'ACTIVE': 6}, self.statuses())

    def boot_into_an_outage_at(self, owner, name):
        calls = itertools.count()

        def go_down(real, *args, **kwargs):
            if next(calls) == 0:
                self.writer.error = db_faults.lost_connection
            return real(*args, **kwargs)

        self.wrap(owner, name, go_down)
        self.ended.clear()
        self.ask_to_boot(count=2, tags=['tag']).raise_for_status()
        self.until(lambda: self.ended)
        self.writer.error = None

    @base.race
    def test_boots_end_once_the_database_is_back(self):
        self.options(database_wait=0)
        tasks = manager.ComputeTaskManager
        for step in (
            (tasks, '_schedule_instances'),
            (objects.Instance, 'create'),
            (type(self.tasks), '_map_instance_to_cell'),
            (type(self.tasks), '_delete_build_request'),
        ):
            self.boot_into_an_outage_at(*step)
            self.sweep()

            servers = [
                self.api.get_server(each['id'])
                for each in self.api.get_servers()
            ]
            with self.unless('servers stay in BUILD'):
                statuses = [server['status'] for server in servers]
                self.assertEqual(['ERROR'] * 2, statuses, step)
            for server in servers:
                fault = server['fault']['message']
                self.assertIn('database is unavailable', fault, step)
            self.assert_nothing_is_left_over()
            for server in servers:
                self._delete_server(server)

    def test_a_clean_up_is_tried_again_with_no_sweep(self):
        self.options(database_wait=0)
        self.boot_into_an_outage_at(objects.Instance, 'create')

        self.assertEqual({'ERROR': 2}, self.statuses())
        self.until(lambda: not leases.live('build:'))
        self.assertEqual({}, self.ledger())
