import os
import uuid

from nova.db.main import api as cell_db
from oslo_config import cfg
from placement import conf as placement_conf
from placement import context as placement_context
from placement import db_api as placement_db
from placement.objects import consumer as placement_consumer
import sqlalchemy as sa

from nova_saferaces.cloud.cells import AllCells
from nova_saferaces.db import engine
from tests.functional import faults
from tests.functional import interleave
from tests.functional.base import HOST
from tests.functional.base import new_uuids
from tests.functional.base import only_on_stock
from tests.functional.tools.audit import base
from tests.functional.tools.audit.base import FLAVOR

TWICE = {name: 2 * amount for name, amount in FLAVOR.items()}


class Damage(base.Audited):
    @only_on_stock
    def test_each_kind_is_found_mended_and_restored(self):
        self.ask_to_boot(count=8, availability_zone='nova:host0')
        servers = self.all_settled()
        deleted, archived, moved = servers[:3]
        doubled, twice, missing, astray, small = (s['id'] for s in servers[3:])
        self.act(moved, 'migrate', {'host': 'host1'})
        self.until_move_is(moved, 'finished')
        self.settled(moved)
        buried = self.boot(self.make_flavor(vcpus=11))['id']
        right = self.holdings()

        # The compute host never gets to free these three.
        lost = []
        for name in ('_complete_deletion', '_delete_allocation_after_move'):
            self.wrap(
                self.computes['host0'].manager,
                name,
                lambda *args, **kwargs: lost.append(args),
            )
        self.api.delete_server(archived['id'])
        self.until(lambda: lost)
        cell1 = AllCells(self.context).context_of(
            self.cell_mappings['cell1'].uuid
        )
        cell_db.archive_deleted_rows(cell1, max_rows=1000)
        engine.change(
            sa.text(
                'DELETE FROM instance_mappings WHERE instance_uuid = :uuid'
            ).bindparams(uuid=archived['id'])
        )
        self.api.delete_server(deleted['id'])
        self.act(moved, 'confirmResize')
        self.until(lambda: len(lost) == 3)
        for gone in (deleted['id'], archived['id'], self.moves(moved)[0].uuid):
            del right[gone]
        (stranger,) = new_uuids(1)
        self.hold(stranger, 'RESERVATION', host2=FLAVOR)
        self.hold(buried, host2=FLAVOR)
        self.hold(doubled, host0=FLAVOR, host1=FLAVOR)
        self.hold(twice, host0=TWICE)
        self.hold(missing)
        self.hold(astray, host2=FLAVOR)
        self.hold(small, host0={**FLAVOR, 'MEMORY_MB': 32})
        damaged = self.holdings()
        writes = self.wire.count(base.is_write)

        expected = {
            ('orphaned-allocation', deleted['id']): True,
            ('orphaned-allocation', archived['id']): True,
            ('unbuilt-allocation', buried): True,
            ('unknown-consumer', stranger): False,
            ('migration-allocation', moved['id']): True,
            ('doubled-allocation', doubled): True,
            ('doubled-allocation', twice): True,
            ('wrong-size', small): True,
            ('wrong-host', astray): True,
            ('missing-allocation', missing): True,
        }
        self.assertEqual((expected, 1), (self.audit(), self.code))
        self.assertEqual(({}, 0), (self.repair(grace=3600), self.code))
        self.assertIn('left alone: 10.', self.said)
        dry = self.command('repair', '--kind', 'wrong-host')
        self.assertEqual(['planned'], [row['Outcome'] for row in dry])
        self.assertEqual(writes, self.wire.count(base.is_write))
        self.assertEqual([], os.listdir(self.directory))

        mended = {subject: 'done' for _, subject in expected}
        self.assertEqual({**mended, stranger: 'manual'}, self.repair())
        self.assertEqual(1, self.code)
        first = self.journal
        # Naming a live server is no way to free it.
        named = ['--consumer', stranger.upper(), '--consumer', twice]
        self.assertEqual({stranger: 'done'}, self.repair(*named))
        self.assertIn(f'{twice} is left alone', self.said)
        self.assertEqual(right, self.holdings())
        self.assertEqual(({}, 0), (self.audit(), self.code))

        self.assertEqual(mended, {**self.undo(), **self.undo(first)})
        self.assertEqual(damaged, self.holdings())
        shown = self.placement.get(f'/allocations/{stranger}', version='1.38')
        self.assertEqual('RESERVATION', shown.body['consumer_type'])
        self.assertEqual({'not-needed'}, set(self.undo(first).values()))
        tables = engine.read(lambda conn: sa.inspect(conn).get_table_names())
        self.assertEqual([], [name for name in tables if 'saferaces' in name])

    def test_what_only_looks_wrong_is_left_alone(self):
        self.flags(reclaim_instance_interval=3600)
        self.ask_to_boot(count=5, availability_zone='nova:host0')
        resized, soft, failed, shelved, extras = self.all_settled()
        evacuated = self.boot_on('host2')
        self.boot(self.make_flavor(**{'resources:VCPU': '3'}))
        self.act(resized, 'migrate', {'host': 'host1'})
        self.api.delete_server(soft['id'])
        self.act(failed, 'os-resetState', {'state': 'error'})
        self.act(shelved, 'shelve')
        self.set_service('host2', forced_down=True)
        self.act(evacuated, 'evacuate', {})
        self.until_move_is(evacuated, 'done')
        self.until(lambda: not self.api.get_server(shelved['id'])[HOST])
        self.all_settled()
        self.add_provider('storage', DISK_GB=100)
        self.add_provider('gpu', parent='host0', VGPU=4)
        self.hold(
            extras['id'],
            host0={'VCPU': 1, 'MEMORY_MB': 64},
            storage={'DISK_GB': 1},
            gpu={'VGPU': 1},
        )
        self.hold(*new_uuids(1), storage={'DISK_GB': 5})
        self.assertEqual(({}, 0), (self.audit(), self.code))
        self.assertEqual(2, len(self.holdings()[evacuated['id']]))

        # Work in flight has claimed, and its host has not heard of it yet.
        build, move = interleave.Gate(), interleave.Gate()
        mover = self.boot_on('host1')
        self.wrap(self.tasks, '_delete_build_request', build.before)
        self.wrap(self.tasks.compute_rpcapi, 'live_migration', move.before)
        self.ask_to_boot()
        self.act(
            mover, 'os-migrateLive', {'host': None, 'block_migration': 'auto'}
        )
        build.wait_until_reached()
        move.wait_until_reached()
        before = self.holdings()
        self.assertEqual(['manual'] * 2, list(self.repair().values()))
        self.assertEqual({}, self.audit(grace=3600))
        self.assertEqual(before, self.holdings())
        build.open()
        move.open()
        self.until(lambda: len(self.holdings()) < len(before))
        self.all_settled()
        self.assertEqual({}, self.audit())

        # Mending one part of a holding keeps the rest.
        kept = self.holdings()
        self.hold(extras['id'], **kept[extras['id']], host1=FLAVOR)
        self.hold(evacuated['id'], host2=FLAVOR)
        self.assertEqual(['done'] * 2, list(self.repair().values()))
        self.assertEqual(kept, self.holdings())

    def test_usage_whose_consumer_is_lost(self):
        server = self.boot_on('host0')['id']
        (dead,) = new_uuids(1)
        self.hold(dead, host1={'VCPU': 10, 'MEMORY_MB': 8192 - 512})
        with placement_db.get_placement_engine().begin() as conn:
            conn.execute(sa.text('DELETE FROM consumers'))
        self.assertEqual(
            {
                ('missing-allocation', server): True,
                ('usage-without-consumer', 'host0'): False,
                ('usage-without-consumer', 'host1'): False,
            },
            self.audit(),
        )
        self.assertEqual(
            {server: 'done', 'host0': 'not-needed', 'host1': 'manual'},
            self.repair(),
        )
        self.assertEqual(FLAVOR, self._get_provider_usages(self.node('host0')))

        # The remedy: what placement-manage's online migration runs.
        config = cfg.ConfigOpts()
        placement_conf.register_opts(config)
        context = placement_context.RequestContext(config=config)
        placement_consumer.create_incomplete_consumers(context, 50)
        self.assertEqual({dead: 'done'}, self.repair('--consumer', dead))
        self.assertEqual({}, self.audit())


class Interference(base.Audited):
    def test_undo_says_that_a_journal_is_cut_short(self):
        strangers = [str(uuid.uuid4()) for _ in range(2)]
        for stranger in strangers:
            self.hold(stranger, host0=FLAVOR)
        self.repair(*(f'--consumer={each}' for each in strangers))
        os.truncate(self.journal, os.path.getsize(self.journal) - 9)

        self.assertEqual(['done'], list(self.undo().values()))

        self.assertEqual((2, 1), (self.code, len(self.holdings())))
        self.assertIn('this result is partial: line 3 of', self.said)

    @only_on_stock
    def test_a_claim_made_since_the_proof_voids_the_write(self):
        server = self.boot_on('host0')
        self.act(server, 'shelve')
        self.until(lambda: not self.api.get_server(server['id'])[HOST])
        self.hold(server['id'], host0=FLAVOR)

        def unshelve_first(send):
            self.act(server, 'unshelve', {'host': 'host0'})
            self.settled(server)
            return send()

        self.wire.on(faults.is_claim, faults.once(unshelve_first))
        self.assertEqual({server['id']: 'changed'}, self.repair())
        self.assertEqual({server['id']: {'host0': FLAVOR}}, self.holdings())
        self.assertEqual({}, self.undo())

    def test_outages_refusals_and_later_changes(self):
        self.ask_to_boot(count=3, availability_zone='nova:host0')
        servers = sorted(self.all_settled(), key=lambda server: server['id'])
        first, second, third = (server['id'] for server in servers)
        for server in (first, second, third):
            self.hold(server)

        self.wire.on(base.is_write, faults.down)
        self.assertEqual(
            ({first: 'failed', second: 'not-tried', third: 'not-tried'}, 2),
            (self.repair(), self.code),
        )
        self.assertIn('partial: placement is unavailable', self.said)
        self.wire.on(faults.anything, faults.down)
        self.assertEqual((None, 2), (self.command('audit'), self.code))
        self.assertEqual(1, len(self.said.splitlines()), self.said)
        self.wire.heal()

        # The first's reply is lost, the second is deleted after the audit,
        # and no room is left for the third.
        (filler,) = new_uuids(1)
        self.hold(filler, host0={'VCPU': 9})

        def delete_second(send):
            self.api.delete_server(second)
            self._wait_until_deleted(servers[1])
            return faults.lose_reply(send)

        self.wire.on(faults.is_claim, faults.once(delete_second))
        self.assertEqual(
            {
                filler: 'manual',
                first: 'done',
                second: 'changed',
                third: 'refused',
            },
            self.repair(),
        )
        self.assertEqual({filler, first}, set(self.holdings()))

        # Undo leaves a server that has moved, even to come back.
        for host in ('host1', 'host0'):
            self.act(
                servers[0],
                'os-migrateLive',
                {'host': host, 'block_migration': 'auto'},
            )
            self.settled(servers[0])
            self.until(lambda: set(self.holdings()) == {filler, first})
        self.assertEqual(({first: 'changed'}, 1), (self.undo(), self.code))
        self.assertEqual({'host0': FLAVOR}, self.holdings()[first])

    def test_an_archived_server_on_a_forgotten_host_is_only_reported(self):
        archived, stranger = new_uuids(2)
        self.add_provider('retired', VCPU=4)
        for consumer in (archived, stranger):
            self.hold(consumer, retired={'VCPU': 1})
        self.sql(
            'INSERT INTO shadow_instances (id, uuid) VALUES (1, :uuid)',
            uuid=archived,
        )

        self.assertEqual(
            {('orphaned-allocation', archived): False}, self.audit()
        )
        self.assertEqual(
            {archived: 'done'}, self.repair('--consumer', archived)
        )
        self.assertEqual([stranger], list(self.holdings()))

    def test_a_flavor_is_not_written_if_a_child_provider_must_be_chosen(self):
        expected = {}
        for name in ('VGPU', 'MEM_ENCRYPTION_CONTEXT'):
            self.add_provider(name, parent='host0', **{name: 1})
            server = self.boot(self.make_flavor(**{f'resources:{name}': '1'}))
            self.assertIn(name, self.holdings()[server['id']])
            self.hold(server['id'])
            expected['missing-allocation', server['id']] = False
        self.assertEqual(expected, self.audit())

    def test_a_young_allocation_of_an_old_server_is_left_alone(self):
        server = self.boot_on('host0')['id']
        self.hold(server, host1=FLAVOR)
        long_ago = "SET updated_at = '2020-01-01 00:00:00'"
        self.sql(f'UPDATE instances {long_ago}')
        engine.change(sa.text(f'UPDATE instance_mappings {long_ago}'))
        self.assertEqual({}, self.audit(grace=3600))
        with placement_db.get_placement_engine().begin() as conn:
            conn.execute(sa.text(f'UPDATE allocations {long_ago}'))
        self.assertEqual({server: 'done'}, self.repair(grace=3600))
        self.assert_ledger_matches_servers()


class DownCell(base.Audited):
    NUMBER_OF_CELLS = 2
    HOSTS = 1

    def test_whatever_it_might_own_is_left_alone(self):
        self._start_compute('far', cell_name='cell2')
        near, far = self.boot_on('host0')['id'], self.boot_on('far')['id']
        both = self.boot_on('host0')['id']
        (stranger,) = new_uuids(1)
        self.hold(near)
        self.hold(far, host0=FLAVOR)
        self.hold(both, host0=FLAVOR, far=FLAVOR)
        self.hold(stranger, host0=FLAVOR)
        expected = {**self.holdings(), near: {'host0': FLAVOR}}

        self.sql('ALTER TABLE compute_nodes RENAME TO away', 'cell2')
        self.assertEqual(
            ({near: 'done'}, 2),
            (self.repair('--consumer', stranger), self.code),
        )
        self.assertIn('partial: the database of cell cell2', self.said)
        self.assertEqual(expected, self.holdings())

        self.sql('ALTER TABLE away RENAME TO compute_nodes', 'cell2')
        self.sql('DROP TABLE shadow_instances', 'cell2')
        self.repair('--consumer', stranger)
        self.assertIn('partial: the archives of cell cell2', self.said)
        self.assert_ledger_matches_servers()
