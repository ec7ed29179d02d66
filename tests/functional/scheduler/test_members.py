"""With nothing in flight, a group's members are where Nova says they are."""

import itertools

from nova import objects
from nova.compute import task_states
from nova.db.main import api as cell_db

from nova_saferaces.claims import groups
from tests.functional import base
from tests.functional.base import HOST
from tests.functional.scheduler import synthetic

_OPEN_STATUSES = {
    'live-migration': ('accepted', 'queued', 'running'),
    'migration': ('pre-migrating', 'migrating', 'finished', 'confirming'),
    'resize': ('post-migrating', 'reverting'),
    'evacuation': ('accepted', 'pre-migrating'),
}
_NO_MOVE = (
    None,
    task_states.IMAGE_UPLOADING,
    task_states.REBOOTING_HARD,
    task_states.POWERING_OFF,
    task_states.SHELVING,
    task_states.DELETING,
)


def leave_migration(context, instance_uuid, kind, status, source, destination):
    migration = objects.Migration(
        context,
        instance_uuid=instance_uuid,
        migration_type=kind,
        status=status,
        source_compute=source,
        dest_compute=destination,
        dest_node=destination,
        dest_compute_id=1,
    )
    migration.create()


class AgainstNova(synthetic.Cloud):
    def setUp(self):
        super().setUp()
        self.add_host('a')
        self.server = self.add_server('a')
        self.cell = self.in_cell('a')
        self.group = objects.InstanceGroup(
            self.cell,
            name='group',
            policy='affinity',
            members=[self.server],
            project_id='project',
            user_id='user',
        )
        self.group.create()

    def assert_same_hosts(self, **state):
        cell_db.instance_update(self.cell, self.server, dict(state))
        members = groups.Members(self.context, self.group, [])
        self.assertEqual(self.group.get_hosts(), members.hosts, state)
        # What the anti-affinity filter and the soft weighers count.
        listed = objects.InstanceList.get_uuids_by_host(self.cell, 'a')
        expected = {'a': set(listed)} if listed else {}
        self.assertEqual(expected, members.by_host, state)

    def test_in_every_state(self):
        for vm_state, task_state, host in itertools.product(
            objects.fields.InstanceState.ALL, _NO_MOVE[:2], ('a', None)
        ):
            self.assert_same_hosts(
                vm_state=vm_state, task_state=task_state, host=host
            )

    def test_with_every_dead_migration(self):
        for kind, statuses in _OPEN_STATUSES.items():
            for status in statuses:
                leave_migration(self.cell, self.server, kind, status, 'a', 'b')
                for task_state in _NO_MOVE:
                    self.assert_same_hosts(task_state=task_state)


class Affinity(base.Cloud):
    HOSTS = 2

    def configure(self):
        self.flags(reclaim_instance_interval=3600)

    @base.as_on_stock
    def test_a_soft_deleted_member_pins_no_host(self):
        group, big = self.make_group('affinity'), self.make_flavor(6)
        old = self.boot(big, hints=group)
        self.api.delete_server(old['id'])
        self._wait_for_state_change(old, 'SOFT_DELETED')

        self.assertEqual('ACTIVE', self.boot(big, hints=group)['status'])

    @base.as_on_stock
    def test_a_dead_migration_does_not_move_the_group(self):
        group, context = self.make_group('affinity'), self.new_context()
        member = self.boot(hints=group, host='host0')['id']
        leave_migration(
            context, member, 'live-migration', 'running', 'host0', 'host1'
        )
        cell_db.instance_update(
            context, member, {'task_state': task_states.IMAGE_UPLOADING}
        )

        self.assertEqual('host0', self.boot(hints=group)[HOST])
