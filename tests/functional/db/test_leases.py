import threading

from nova import test
from oslo_config import cfg
import sqlalchemy as sa

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.db import claim_journal
from nova_saferaces.db import engine
from nova_saferaces.db import leases
from nova_saferaces.db import schema
from nova_saferaces.db import tables
from tests.functional import interleave


class DatabaseTestCase(test.TestCase):
    def setUp(self):
        super().setUp()
        conf.register(cfg.CONF)


class Schema(DatabaseTestCase):
    def test_migrations_build_the_tables_that_the_code_uses(self):
        schema.upgrade()

        def columns(conn):
            inspector = sa.inspect(conn)
            return {
                name: [
                    (c['name'], str(c['type']), c['nullable'])
                    for c in inspector.get_columns(name)
                ]
                for name in tables.METADATA.tables
            }

        expected = {
            name: [(c.name, str(c.type), c.nullable) for c in table.c]
            for name, table in tables.METADATA.tables.items()
        }
        self.assertEqual(expected, engine.read(columns))
        self.assertEqual(schema.HEAD, schema.version())

    def test_many_workers_may_upgrade_at_once(self):
        interleave.at_once(*[schema.upgrade] * 8)
        self.assertEqual(schema.HEAD, schema.version())

    def test_an_upgrade_that_died_half_way_is_finished(self):
        engine.write(tables.CLAIMS.create)
        schema.upgrade()
        self.assertEqual([], engine.rows(sa.select(tables.MIRRORS)))

    def test_a_newer_schema_is_left_alone(self):
        schema.upgrade()
        table = sa.table(schema.VERSION_TABLE, sa.column('version_num'))
        engine.change(table.update().values(version_num='9999'))
        schema.upgrade()
        self.assertEqual('9999', schema.version())

    def test_a_journal_row_of_the_first_format_opens(self):
        schema.upgrade()
        facts = (
            '{"key": "k", "shape": "s", "is_move": false, "tracked": true, '
            '"source": null, "epoch": null, "kept": [], "host": "h", '
            '"nodename": "n", "node_uuid": "u", "claim": {"u": {"VCPU": 1}}, '
            '"group": null, "demand": {}, "from_a_later_release": 1}'
        )
        row = ('w', 'i', 'claimed', '', '', 0, 0, facts, '[]')
        engine.change(tables.CLAIMS.insert().values(row))

        (entry,) = claim_journal.of_servers(['i'])

        self.assertEqual({'u': {'VCPU': 1}}, entry.facts.claim)


class Leases(DatabaseTestCase):
    def setUp(self):
        super().setUp()
        schema.upgrade()

    def take(self, name='x', wait=0):
        with leases.hold(name, wait):
            return True

    def test_holders_never_overlap(self):
        inside, seen = [], []

        def work():
            with leases.hold('x') as lease:
                inside.append(lease)
                lease.check()
                seen.append(len(inside))
                inside.remove(lease)

        interleave.at_once(*[work] * 30)
        self.assertEqual([1] * 30, seen)

    def test_names_are_independent(self):
        with leases.hold('x'):
            self.assertRaises(errors.LeaseTimeout, self.take, 'x')
            self.assertTrue(self.take('y'))

    def test_few_threads_wait_for_a_stalled_holder(self):
        self.flags(lease_waiters=2, group='saferaces')
        turned_away = threading.Semaphore(0)

        def wait():
            try:
                return self.take('stalled', wait=600)
            except errors.LeaseTimeout:
                turned_away.release()
                return False

        with leases.hold('stalled'):
            engine.change(tables.LEASES.update().values(acquired_at=0))
            waiters = [interleave.start(wait) for _ in range(6)]
            for _ in range(4):
                self.assertTrue(turned_away.acquire(timeout=60))

        self.assertEqual(2, sum(each.result(60) for each in waiters))

    def test_a_dead_holder_frees_it_within_the_term(self):
        self.flags(lease_term=0.2, group='saferaces')
        dead = leases.Lease('x')
        self.assertTrue(dead.try_acquire())

        self.assertTrue(self.take(wait=60))
        self.assertRaises(errors.LeaseLost, dead.check)

    def test_a_live_holder_renews_it(self):
        self.flags(lease_term=0.3, group='saferaces')
        expiries, renewed = [], threading.Semaphore(0)
        real = leases.Lease.renew

        def renew(lease):
            real(lease)
            expiries.append(engine.rows(tables.LEASES.select())[0].expires_at)
            renewed.release()
            return True

        self.stub_out('nova_saferaces.db.leases.Lease.renew', renew)
        with leases.hold('x'):
            (row,) = engine.rows(tables.LEASES.select())
            for _ in range(4):
                self.assertTrue(renewed.acquire(timeout=60))
        self.assertGreater(expiries[3], row.expires_at + 300)

    def test_a_live_holder_loses_it_after_the_maximum_hold(self):
        self.flags(lease_term=0.2, lease_max_hold=0.5, group='saferaces')
        with leases.hold('x') as slow:
            self.assertTrue(self.take(wait=60))
            self.assertRaises(errors.LeaseLost, slow.check)

    def test_a_former_holder_does_not_release_its_successor(self):
        stalled = leases.Lease('x')
        stalled.try_acquire()
        interleave.expire_leases('x')
        with leases.hold('x', wait=0):
            stalled.release()
            self.assertFalse(stalled.renew())
            self.assertRaises(errors.LeaseTimeout, self.take)

    def test_a_prefix_is_text_and_not_a_pattern(self):
        with leases.hold('a_b:1', note='n'), leases.hold('axb:1'):
            self.assertEqual({'a_b:1': 'n'}, leases.live('a_b:'))
            self.assertEqual({}, leases.live("%' OR ''='"))

    def test_only_long_dead_leases_are_purged(self):
        leases.Lease('dead').try_acquire()
        interleave.expire_leases('dead')
        with leases.hold('live'):
            leases.purge(3600)
            names = [row.name for row in engine.rows(tables.LEASES.select())]
        self.assertEqual(['live'], names)
