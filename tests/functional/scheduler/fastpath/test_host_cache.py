"""The host cache answers as Nova would from the rows that are there now."""

import datetime
import gc
import random
import threading
import weakref
import zlib

import fixtures
from nova import objects
from nova.db.main import api as cell_db
from oslo_db import exception as db_exc
from oslo_utils import timeutils
import sqlalchemy as sa

from nova_saferaces import threads
from nova_saferaces.cloud import cells
from nova_saferaces.scheduler.fastpath import host_cache
from nova_saferaces.scheduler.fastpath import host_state
from nova_saferaces.scheduler.hosts import copies
from tests.functional import interleave
from tests.functional.scheduler import random_cloud
from tests.functional.scheduler import synthetic


def contents(state, names):
    plain = {name: getattr(state, name) for name in names}
    plain['aggregates'] = sorted(
        (each.id, each.name, each.metadata, sorted(each.hosts))
        for each in state.aggregates
    )
    plain['instances'] = sorted(state.instances)
    plain['service'] = dict(state.service)
    plain['pci_stats'] = state.pci_stats.pools
    for name in ('metrics', 'numa_topology'):
        plain[name] = synthetic.plain(plain[name])
    return plain


class Cached(synthetic.Cloud):
    NUMBER_OF_CELLS = 2

    def setUp(self):
        super().setUp()
        self.built = []

        def build(real, cache, context, row):
            self.built.append(row['host'])
            return real(cache, context, row)

        self.wrap(host_cache.CellCache, '_build_state', build)

    def two_hosts(self):
        self.add_host('a')
        self.add_host('b', cell='cell2')
        self.assertEqual({'a', 'b'}, set(self.states()))
        self.built.clear()


class Freshness:
    def test_every_attribute_equals_novas(self):
        cloud = random_cloud.RandomCloud(self, random.Random(1), size=6)
        self.update_service('host1', last_seen_up=timeutils.utcnow())
        self.update_service('host2', disabled=True, disabled_reason='why')
        stock = self.stock()
        for _ in range(3):
            theirs, ours = self.states(stock), self.states()
            self.assertEqual(set(theirs), set(ours))
            for host, state in theirs.items():
                self.assertIsInstance(ours[host], type(state))
                self.assertIs(type(ours[host].service), type(state.service))
                self.assertEqual(
                    contents(state, vars(state)),
                    contents(ours[host], vars(state)),
                )
            cloud.stir()

    def test_only_a_node_that_changed_is_rebuilt(self):
        self.two_hosts()
        self.update_node('b', vcpus_used=3)

        states = self.states()

        self.assertEqual(['b'], self.built)
        self.assertEqual(3, states['b'].vcpus_used)

    def test_changes_that_share_a_timestamp_are_all_seen(self):
        self.two_hosts()
        timeutils.set_time_override(datetime.datetime(2030, 1, 1))
        self.addCleanup(timeutils.clear_time_override)
        for used in (1, 2):
            self.update_node('a', vcpus_used=used)
            self.update_service('a', forced_down=used == 2)
            state = self.states()['a']
            self.assertEqual(used, state.vcpus_used)
            self.assertEqual(used == 2, state.service['forced_down'])

    def test_a_change_by_a_host_whose_clock_is_behind_is_seen(self):
        self.two_hosts()
        self.addCleanup(timeutils.clear_time_override)
        for year in (2030, 2020):
            timeutils.set_time_override(datetime.datetime(year, 1, 1))
            self.update_node('a', free_ram_mb=year)
            self.assertEqual(year, self.states()['a'].free_ram_mb)

    def test_a_cached_state_holds_no_compute_node(self):
        self.add_host('a', stats={'num_instances': '1'})
        built = weakref.WeakValueDictionary()

        def note(real, state, compute):
            built[id(compute)] = compute
            return real(state, compute)

        self.wrap(host_state.HostState, '_update_from_compute_node', note)
        self.assertEqual(1, self.states()['a'].num_instances)
        gc.collect()

        self.assertEqual({}, dict(built))

    def test_a_site_filter_that_adds_a_metric_changes_one_host(self):
        for host in 'ab':
            self.add_host(host)
        memo, states = copies.Memo(), self.states()
        for state in states.values():
            state._isolate(memo)

        states['a'].metrics.objects.append(objects.MonitorMetric())

        self.assertEqual(0, len(states['b'].metrics))
        self.assertEqual(0, len(self.states()['a'].metrics))

    def test_a_deleted_node_is_gone(self):
        self.two_hosts()
        self.nodes['a'].destroy()
        self.assertEqual(['b'], self.offered())

    def test_a_node_whose_service_is_deleted_is_gone(self):
        self.two_hosts()
        with cell_db.get_engine(context=self.in_cell('a')).begin() as conn:
            conn.execute(
                sa.text("UPDATE services SET deleted = id WHERE host = 'a'")
            )
        self.assertEqual(['b'], self.offered())


class WithRows(Freshness, Cached):
    def test_a_node_that_moves_to_another_host_has_that_service(self):
        self.two_hosts()
        objects.Service(
            self.in_cell('a'), host='c', binary='nova-compute', topic='compute'
        ).create()
        self.update_node('a', host='c')

        states = self.states()

        self.assertEqual('c', states['a'].host)
        self.assertEqual('c', states['a'].service['host'])

    def test_a_node_that_has_not_reported_its_usage_is_passed_over(self):
        self.two_hosts()
        self.add_host('in-the-same-cell', free_ram_mb=1024)
        self.update_node('a', free_disk_gb=None)
        self.update_service('b', disabled=True)
        self.assertEqual(['in-the-same-cell'], self.offered())

    def test_a_cell_that_is_down_offers_no_cached_host(self):
        self.two_hosts()
        down = {self.cell_mappings['cell2'].uuid}

        def connect(real, context, read):
            if context.cell_uuid in down:
                raise db_exc.DBConnectionError()
            return real(context, read)

        self.wrap(cells, 'in_cell', connect)

        self.assertEqual(['a'], self.offered())
        self.assertEqual({'a'}, set(self.states()))
        down.clear()
        self.assertEqual({'a', 'b'}, set(self.states()))

    def test_a_reading_that_began_before_a_request_is_not_shared(self):
        self.two_hosts()
        gate, reads, came = interleave.Gate(), [], threading.Semaphore(0)

        def read(real, *args):
            reads.append(real(*args))
            if len(reads) == 1:
                gate.stop_here()
            return reads[-1]

        def share(real, *args):
            came.release()
            return real(*args)

        self.wrap(host_cache.cell_dbs, 'scatter', read)
        self.wrap(host_cache.HostCache, 'host_states', share)
        self.useFixture(fixtures.MockPatchObject(threads, '_SHARING_WAIT', 60))
        first = interleave.start(self.states)
        gate.wait_until_reached()
        self.update_service('a', disabled=True)
        later = [interleave.start(self.states) for _ in range(3)]
        for _ in range(4):
            came.acquire()
        gate.open()

        self.assertEqual(
            [False, True, True, True],
            [e.result(60)['a'].service['disabled'] for e in [first, *later]],
        )
        self.assertLess(len(reads), 4)

    def test_nodes_that_no_request_meets_are_forgotten(self):
        self.two_hosts()
        self.useFixture(fixtures.MockPatchObject(host_cache, '_LIFETIME', 0))
        self.cell_mappings['cell2'].disabled = True
        self.cell_mappings['cell2'].save()

        self.states()

        caches = self.ours.host_manager.host_source._cache._cells.values()
        self.assertEqual(1, sum(len(each._nodes) for each in caches))

    def test_what_a_request_consumes_stays_out_of_the_cache(self):
        cloud = random_cloud.RandomCloud(self, random.Random(2), size=6)
        names = vars(self.states(self.stock())['host0'])

        def everything():
            return {h: contents(s, names) for h, s in self.states().items()}

        before = everything()
        for _ in range(20):
            spec, _ = cloud.request()
            for state in self.states().values():
                state.consume_from_request(spec.obj_clone())

        self.assertEqual(before, everything())


class WithDigests(Freshness, Cached):
    """The same through MySQL's path, whose two functions SQLite is lent."""

    def setUp(self):
        super().setUp()
        self.useFixture(
            fixtures.MockPatchObject(host_cache.engine, 'can_digest', bool)
        )

        def lend(conn, *args):
            raw = conn.connection.dbapi_connection
            raw.create_function('crc32', 1, lambda s: zlib.crc32(s.encode()))
            raw.create_function(
                'concat_ws', -1, lambda glue, *all: glue.join(map(str, all))
            )

        sa.event.listen(sa.engine.Engine, 'engine_connect', lend)
        self.addCleanup(
            sa.event.remove, sa.engine.Engine, 'engine_connect', lend
        )

    def test_an_idle_hosts_writes_rebuild_nothing_and_read_as_in_nova(self):
        self.two_hosts()
        stock = self.stock()
        for least in (40, 0, 500, None, -3):
            self.update_node('a', disk_available_least=least)
            self.update_service(
                'a',
                report_count=least or 0,
                last_seen_up=timeutils.utcnow() if least else None,
            )
            theirs = self.states(stock)['a']
            self.assertEqual(
                contents(theirs, vars(theirs)),
                contents(self.states()['a'], vars(theirs)),
            )
        self.assertEqual([], self.built)

    def test_they_do_rebuild_a_state_that_a_sites_patch_makes(self):
        def halve(self, compute):
            real(self, compute)
            self.free_disk_mb //= 2

        stock = host_state.HostState.__base__
        real = stock._update_from_compute_node
        self.patch(stock, real.__name__, halve)
        self.restart_schedulers()
        self.two_hosts()
        self.update_node('a', disk_available_least=2)
        self.assertEqual(1024, self.states()['a'].free_disk_mb)
