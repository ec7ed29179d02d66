"""What a cluster asks of us, shown on one database."""

from nova.api.metadata import base as metadata
from nova.db.api import api as api_db
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces.cloud import cells
from nova_saferaces.cloud import rows
from nova_saferaces.cloud import servers
from nova_saferaces.db import engine
from tests.functional import base
from tests.functional import db_faults


class OneServer(base.Cloud):
    HOSTS = 1

    def setUp(self):
        super().setUp()
        self.uuid = self.boot()['id']

    def test_a_guests_metadata_waits_for_no_node(self):
        causal = []

        def note(conn, cursor, statement, *args):
            if 'FROM instance_mappings' in statement:
                causal.append(conn.info.get('saferaces_is_causal'))

        listener = api_db.get_engine(), 'before_cursor_execute', note
        sa.event.listen(*listener)
        self.addCleanup(sa.event.remove, *listener)
        metadata.get_metadata_by_instance_id(self.uuid, None)
        servers.look_up_mappings([self.uuid])
        self.assertEqual([False, True], causal)

    def test_a_change_whose_reply_is_lost_is_not_taken_for_anothers(self):
        key = {'instance_uuid': self.uuid}
        old, new = {'queued_for_delete': False}, {'queued_for_delete': True}
        changes = [rows.change(servers.MAPPINGS, key, old, new)]
        every, lost = cells.AllCells(self.new_context()), []

        def lose_one_reply(name, attempt):
            result = attempt()
            if name[0].startswith('cloud.rows') and not lost:
                lost.append(name)
                raise db_faults.lost_connection()
            return result

        self.useFixture(db_faults.OurTransactions()).hook = lose_one_reply
        rows.write(every, rows.API, changes)

        self.assertEqual(1, len(lost))
        stored = engine.rows(sa.select(servers.MAPPINGS.c.queued_for_delete))
        self.assertEqual([(True,)], stored)
        self.assertRaises(
            errors.ConcurrentChange, rows.write, every, rows.API, changes
        )
