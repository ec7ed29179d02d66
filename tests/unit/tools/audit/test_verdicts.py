"""States that take years, or hardware, to reach in a real Nova."""

import dataclasses
import unittest

from nova_saferaces.cloud.allocations import Allocations
from nova_saferaces.cloud.cells import Node
from nova_saferaces.cloud.providers import Provider
from nova_saferaces.cloud.providers import Topology
from nova_saferaces.cloud.records import Record
from nova_saferaces.cloud.servers import Migration
from nova_saferaces.cloud.servers import Server
from nova_saferaces.cloud.sizes import Size
from nova_saferaces.tools.audit import verdicts

SMALL = {'VCPU': 1, 'MEMORY_MB': 64}
LARGE = {'VCPU': 4, 'MEMORY_MB': 256}
GPU = {'VGPU': 1}
DISK = {'DISK_GB': 1}
TOPOLOGY = Topology(
    {
        name: Node(name, name, name, name == 'retired', name == 'metal')
        for name in ('a', 'b', 'retired', 'metal')
    },
    {
        name: Provider(name, name.replace('-gpu', ''))
        for name in 'a a-gpu b b-gpu retired purged metal storage'.split()
    },
)
SERVER = Server(
    'server',
    True,
    'cell',
    host='a',
    nodename='a',
    node_uuid='a',
    vm_state='active',
    power_state=1,
    vcpus=1,
    memory_mb=64,
)


def move(uuid, status, kind='migration', source='b'):
    other = 'a' if source == 'b' else 'b'
    return Migration(
        uuid, kind, status, source, other, other, source_node=source
    )


def judge(held, by_migrations=None, is_plain=True, record=None, **fields):
    """The kind of the finding, and what repair would write."""
    record = record or Record(
        'server', server=dataclasses.replace(SERVER, **fields)
    )
    held_by = {'server': held, **(by_migrations or {})}
    found = verdicts.Judge(
        verdicts.Case(record, {c: Allocations(a) for c, a in held_by.items()}),
        TOPOLOGY,
        lambda _: Size({**SMALL, **DISK}, is_plain),
    ).verdict()
    return found and (found.kind, found.basis.mended)


class VerdictTest(unittest.TestCase):
    def test_an_emulator_thread_and_bare_metal_are_right(self):
        self.assertIsNone(judge({'a': {'PCPU': 2, 'MEMORY_MB': 64}}))
        self.assertIsNone(
            judge(
                {'metal': {'CUSTOM_BIG': 1}}, nodename='metal', node_uuid=None
            )
        )

    def test_a_long_snapshot_is_not_stuck_and_is_not_mended(self):
        task = {'task_state': 'image_uploading'}
        self.assertIsNone(judge({'a': SMALL}, **task))
        self.assertEqual(('missing-allocation', {}), judge({}, **task))
        self.assertEqual(
            ('stuck-operation', {}),
            judge({'a': SMALL}, task_state='rebuilding'),
        )

    def test_a_failed_live_migration_is_undone_only_if_the_guest_is_seen(self):
        failed = move('m', 'error', 'live-migration', source='a')
        later = move('n', 'error', 'evacuation', source='a')
        for state, mended in (
            ({}, {'server': {'a': SMALL}, 'm': {}}),
            ({'power_state': 0}, {}),
            ({'vm_state': 'error'}, {}),
        ):
            for moves in ((failed,), (failed, later)):
                self.assertEqual(
                    ('migration-allocation', mended),
                    judge(
                        {'b': SMALL},
                        {'m': {'a': SMALL}},
                        migrations=moves,
                        **state,
                    ),
                )

    def test_a_deleted_server_keeps_a_host_that_is_not_of_this_nova(self):
        for host, mended in (('retired', {'server': {}}), ('purged', {})):
            self.assertEqual(
                ('orphaned-allocation', mended),
                judge({host: SMALL, 'storage': DISK}, deleted=True),
            )

    def test_other_hosts_go_whole_and_shared_storage_stays(self):
        own = {'a': SMALL, 'a-gpu': GPU, 'storage': DISK}
        for other in (
            {'b': SMALL, 'b-gpu': GPU},
            {'retired': DISK},
            {'purged': SMALL},
        ):
            self.assertEqual(
                ('doubled-allocation', {'server': own}),
                judge({**own, **other}),
            )
        self.assertEqual(
            ('wrong-host', {'server': {'a': SMALL, 'storage': DISK}}),
            judge({'b': SMALL, 'storage': DISK}),
        )

    def test_devices_are_never_guessed(self):
        self.assertEqual(('missing-allocation', {}), judge({}, is_plain=False))
        self.assertEqual(
            ('missing-allocation', {}),
            judge({}, nodename='metal', node_uuid=None),
        )
        self.assertEqual(('wrong-host', {}), judge({'b': SMALL, 'b-gpu': GPU}))

    def test_a_failed_resize_hands_back_the_old_size_with_its_devices(self):
        old = {'a': SMALL, 'a-gpu': GPU}
        for new in ({'a': LARGE}, {'b': LARGE}, {}):
            self.assertEqual(
                ('migration-allocation', {'server': old, 'm': {}}),
                judge(
                    new, {'m': old}, False, migrations=(move('m', 'error'),)
                ),
            )

    def test_a_resource_that_was_added_by_hand_stays(self):
        extra = {'CUSTOM_LICENCE': 1}
        self.assertEqual(
            (
                'wrong-size',
                {'server': {'a': {**SMALL, **DISK, **extra}}},
            ),
            judge({'a': {**LARGE, **extra}}),
        )

    def test_an_open_move_is_over_only_once_a_later_one_has_worked(self):
        for later, expected in (
            ('confirmed', ('migration-allocation', {'m': {}})),
            ('error', ('stuck-operation', {})),
        ):
            moves = (move('m', 'running'), move('n', later))
            self.assertEqual(
                expected,
                judge({'a': SMALL}, {'m': {'b': SMALL}}, migrations=moves),
            )

    def test_an_evacuated_host_is_held_until_it_has_come_back(self):
        held = {'a': SMALL, 'b': SMALL, 'b-gpu': GPU}
        self.assertIsNone(
            judge(held, migrations=(move('m', 'done', 'evacuation'),))
        )
        self.assertEqual(
            ('doubled-allocation', {'server': {'a': SMALL}}),
            judge(held, migrations=(move('m', 'completed', 'evacuation'),)),
        )

    def test_nothing_is_freed_where_a_guest_may_still_run(self):
        for kind, fields in (
            ('unbuilt-allocation', {'host': None}),
            ('wrong-host', {'node_uuid': None}),
            ('unknown-consumer', {'record': Record('server', True, 'cell')}),
            (
                'stuck-operation',
                {'record': Record('server', server=SERVER, has_twin=True)},
            ),
        ):
            self.assertEqual((kind, {}), judge({'b': SMALL}, **fields))
