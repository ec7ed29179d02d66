"""Runs the commands against Nova in this process, and does the damage."""

import contextlib
import io
import json
import logging
import os

import fixtures
from nova import context as nova_context
from nova import objects
import sqlalchemy as sa

from nova_saferaces.cloud.cells import AllCells
from nova_saferaces.cmd import base as cmd_base
from nova_saferaces.cmd import main
from tests.functional import base

FLAVOR = {'VCPU': 1, 'MEMORY_MB': 64, 'DISK_GB': 1}


def is_write(method, url):
    return method != 'get'


class Audited(base.Cloud):
    def setUp(self):
        super().setUp()
        self.context = nova_context.get_admin_context()
        self.directory = self.useFixture(fixtures.TempDir()).path
        self.journal = None
        self.useFixture(
            fixtures.MockPatchObject(cmd_base, 'load_config', lambda _: None)
        )

    def command(self, *arguments, grace=0):
        """The rows; sets `self.code` and `self.said`."""
        out, err = io.StringIO(), io.StringIO()
        handlers = list(logging.root.handlers)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            self.code = main.main([*arguments, f'--grace={grace}', '-fjson'])
        logging.root.handlers[:] = handlers
        self.said = err.getvalue()
        return json.loads(out.getvalue()) if out.getvalue() else None

    def audit(self, **options):
        """{(kind, subject): whether it is repairable}"""
        rows = self.command('audit', **options)
        self.assertIsNotNone(rows, self.said)
        for row in rows:
            self.assertTrue(
                row['Problem'] and row['Evidence'] and row['Remedy']
            )
        return {(r['Kind'], r['Subject']): r['Repairable'] for r in rows}

    def repair(self, *arguments, **options):
        """{subject: outcome}"""
        name = f'{len(os.listdir(self.directory))}.jsonl'
        self.journal = os.path.join(self.directory, name)
        return self._outcomes(
            f'--journal={self.journal}', *arguments, **options
        )

    def undo(self, journal=None):
        return self._outcomes('--undo', journal or self.journal)

    def _outcomes(self, *arguments, **options):
        rows = self.command('repair', '--apply', *arguments, **options)
        self.assertIsNotNone(rows, self.said)
        return {row['Subject']: row['Outcome'] for row in rows}

    def boot_on(self, host, **options):
        return self.boot(availability_zone=f'nova:{host}', **options)

    def node(self, name):
        return self._get_provider_uuid_by_name(name)

    def hold(self, consumer, consumer_type=None, **by_provider_name):
        """Replace what a consumer holds."""
        url = f'/allocations/{consumer}'
        now = self.placement.get(url, version='1.28').body
        body = {
            'allocations': {
                self.node(name): {'resources': resources}
                for name, resources in by_provider_name.items()
            },
            'project_id': now.get('project_id', 'project'),
            'user_id': now.get('user_id', 'user'),
            'consumer_generation': now.get('consumer_generation'),
        }
        version = '1.28'
        if consumer_type:
            body['consumer_type'], version = consumer_type, '1.38'
        reply = self.placement.put(url, body, version=version)
        self.assertEqual(204, reply.status, reply.content)

    def holdings(self):
        """{consumer: {provider name: resources}}"""
        held = {}
        for provider in self._get_all_providers():
            found = self._get_allocations_by_provider_uuid(provider['uuid'])
            for consumer, allocation in found.items():
                by_name = held.setdefault(consumer, {})
                by_name[provider['name']] = allocation['resources']
        return held

    def add_provider(self, name, parent=None, **inventory):
        body = {'name': name}
        if parent:
            body['parent_provider_uuid'] = self.node(parent)
        made = self.placement.post('/resource_providers', body, version='1.20')
        for resource_class, total in inventory.items():
            self._set_inventory(
                made.body['uuid'],
                {'resource_class': resource_class, 'total': total},
            )
        return made.body['uuid']

    def sql(self, statement, cell='cell1', **values):
        AllCells(self.context).write(
            self.cell_mappings[cell].uuid,
            lambda conn: conn.execute(sa.text(statement), values),
        )

    def moves(self, server):
        cells = AllCells(self.context)
        context = cells.context_of(self.cell_mappings['cell1'].uuid)
        found = objects.MigrationList.get_by_filters(
            context, {'instance_uuid': server['id']}
        )
        return sorted(found, key=lambda move: move.id)

    def until_move_is(self, server, status):
        self.until(
            lambda: [m.status for m in self.moves(server)][-1:] == [status]
        )

    def cut_off(self, owner, name):
        """Lose the next call of a method, as a killed process would."""
        lost = []

        def lose(real, *args, **kwargs):
            if lost:
                return real(*args, **kwargs)
            lost.append(name)

        self.wrap(owner, name, lose)
        return lost
