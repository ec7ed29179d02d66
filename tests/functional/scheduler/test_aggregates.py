import functools

from nova import objects
from nova.db.api import api as api_db
from nova.scheduler import rpcapi
import sqlalchemy as sa

from tests.functional import base
from tests.functional import interleave


class Fanouts(base.Cloud):
    SCHEDULERS = 2
    EXTRA_FILTERS = ['AggregateInstanceExtraSpecsFilter']

    def setUp(self):
        super().setUp()
        self.sent = []
        self.wrap(rpcapi.SchedulerAPI, 'update_aggregates', self._hold_back)
        self.aggregate = self._create_aggregate('ssd')
        self.set_metadata(ssd='true')
        self.deliver()
        self.ssd = self.needing(ssd='true')

    def _hold_back(self, real, api, context, aggregates):
        self.sent.append([aggregate.obj_clone() for aggregate in aggregates])

    def deliver(self, messages=None):
        for aggregates in self.sent if messages is None else messages:
            for scheduler in self.schedulers:
                scheduler.manager.update_aggregates(None, aggregates)
        self.sent = []

    def needing(self, **metadata):
        prefix = 'aggregate_instance_extra_specs:'
        return self.make_flavor(**{prefix + k: v for k, v in metadata.items()})

    def set_metadata(self, **metadata):
        self.change_aggregate(
            self.aggregate, set_metadata={'metadata': metadata}
        )

    def change(self, action, host):
        self.change_aggregate(self.aggregate, **{action: {'host': host}})

    def assert_every_scheduler_offers(self, hosts, flavor=None):
        for scheduler in self.schedulers:
            offered = self.hosts_offered(flavor or self.ssd, scheduler)
            self.assertEqual(hosts, offered)

    def change_all_at_once(self, action, method):
        self.wrap(objects.Aggregate, method, self.meeting(self.HOSTS).before)
        interleave.at_once(
            *(functools.partial(self.change, action, h) for h in self.hosts)
        )
        self.deliver()

    @base.race
    def test_hosts_added_at_once_are_all_schedulable(self):
        self.change_all_at_once('add_host', 'add_host')
        with self.unless('a scheduler misses an added host'):
            self.assert_every_scheduler_offers(self.hosts)

    @base.race
    def test_hosts_removed_at_once_are_all_gone(self):
        for host in self.hosts:
            self.change('add_host', host)
        self.change_all_at_once('remove_host', 'delete_host')
        with self.unless('a scheduler keeps a removed host'):
            self.assert_every_scheduler_offers([])

    @base.race
    def test_keys_set_at_once_are_all_seen(self):
        self.change('add_host', 'host0')
        self.wrap(objects.Aggregate, 'update_metadata', self.meeting(2).before)
        interleave.at_once(
            lambda: self.set_metadata(a='1'), lambda: self.set_metadata(b='1')
        )
        self.deliver()
        both = self.needing(a='1', b='1')
        with self.unless('a scheduler misses a key'):
            self.assert_every_scheduler_offers(['host0'], both)

    @base.race
    def test_a_lost_fanout_changes_nothing(self):
        self.change('add_host', 'host1')
        with self.unless('a scheduler misses an added host'):
            self.assert_every_scheduler_offers(['host1'])

    @base.race
    def test_late_and_repeated_fanouts_change_nothing(self):
        self.change('add_host', 'host0')
        self.change('add_host', 'host1')
        first, second = self.sent
        self.deliver([second, first, first])
        with self.unless('an old fanout undoes a newer one'):
            self.assert_every_scheduler_offers(['host0', 'host1'])

    @base.race
    def test_changes_by_an_unprotected_api_within_one_second_are_seen(self):
        context = self.new_context()
        aggregate = objects.Aggregate.get_by_id(context, self.aggregate)
        aggregate.add_host('host0')
        with self.unless('a change with no fanout is missed'):
            self.assert_every_scheduler_offers(['host0'])
        # The same number of rows, and on SQLite the same ids.
        aggregate.delete_host('host0')
        aggregate.add_host('host2')
        self.assert_every_scheduler_offers(['host2'])
        aggregate.update_metadata({'ssd': 'TRUE'})
        self.assert_every_scheduler_offers([])

    def test_an_unchanged_view_costs_few_queries_and_no_objects(self):
        for host in self.hosts:
            self.change('add_host', host)
        host_manager = self.schedulers[0].manager.host_manager
        with host_manager.current_view() as first:
            pass
        selects = []

        def note(conn, cursor, statement, *args):
            selects.extend([statement] * ('FROM' in statement))

        sa.event.listen(api_db.get_engine(), 'before_cursor_execute', note)
        with host_manager.current_view() as second:
            pass

        self.assertIs(first, second)
        self.assertEqual(5, len(selects))

    def test_switched_off_it_follows_the_fanouts(self):
        self.restart_schedulers(verify_aggregates=False)
        self.change('add_host', 'host0')
        self.assert_every_scheduler_offers([])
        self.deliver()
        self.assert_every_scheduler_offers(['host0'])
