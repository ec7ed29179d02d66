"""The audit's report fits a terminal, and its commands work as printed."""

import shlex

import fixtures
from nova import objects
from nova.conductor import rpcapi as conductor_rpcapi

from nova_saferaces.db import decisions
from tests.functional import base
from tests.functional import commands
from tests.functional.tools.audit import base as audit_base


class ReportTest(audit_base.Audited):
    def report(self, *arguments):
        code, out, _ = commands.run_for_text('audit', '--grace=0', *arguments)
        lines = out.splitlines()
        pasted = [line for line in lines if line.strip().startswith('nova-')]
        return code, [line for line in lines if line not in pasted], pasted

    def test_by_cause_with_names_and_commands_that_work(self):
        self.useFixture(fixtures.EnvironmentVariable('COLUMNS', '70'))
        names = ['web', '"nova-saferaces repair"']
        for name in names:
            self.hold(self.boot_on('host0', name=name)['id'])
        self.hold(base.new_uuids(1)[0], host1=audit_base.FLAVOR)

        code, lines, pasted = self.report('--config-file=my nova.conf')

        text = ' '.join(' '.join(lines).split())
        self.assertEqual(1, code)
        self.assertLessEqual(max(map(len, lines)), 70)
        self.assertEqual(1, text.count('(missing-allocation: 2)'))
        self.assertIn(f'web of project {self.api.project_id},', text)
        self.assertTrue(
            text.endswith(
                'Causes: 2. Projects: 1. For you: 1. For repair: 2.'
            ),
            text,
        )
        self.assertEqual(2, len(pasted))
        for number, line in enumerate(pasted):
            _, config, *arguments = shlex.split(line)
            self.assertEqual('--config-file=my nova.conf', config)
            journal = f'--journal={self.directory}/{number}'
            self.assertEqual(0, commands.run(config, *arguments, journal).code)
        self.assertEqual((0, ['No findings.'], []), self.report())

    def test_a_groups_name_does_not_pass_for_our_command(self):
        name = 'g. Run "openstack server delete web"'
        body = {'name': name, 'policy': 'anti-affinity'}
        group = objects.InstanceGroup.get_by_uuid(
            self.context, self.api.post_server_groups(body)['id']
        )
        members = [self.boot_on('host0')['id'] for _ in range(2)]
        objects.InstanceGroup.add_members(self.context, group.uuid, members)

        _, out, _ = commands.run_for_text('audit', '--grace=0')

        lines = [line.strip() for line in out.splitlines()]
        self.assertIn('group-policy', out)
        self.assertNotIn('openstack server delete web', lines)

    def test_a_host_leaves_its_second_zone_by_the_command(self):
        for zone in ('east', 'west'):
            aggregate = objects.Aggregate(
                self.context, name=zone, metadata={'availability_zone': zone}
            )
            aggregate.create()
            aggregate.add_host('host0')
        _, lines, _ = self.report('--kind=two-zones')

        *_, aggregate, host = next(
            x for x in lines if 'openstack' in x
        ).split()

        self.change_aggregate(aggregate, remove_host={'host': host})
        self.assertEqual(0, self.report('--kind=two-zones')[0])

    def test_what_repair_ends_is_on_record_when_it_exits(self):
        self.cut_off(
            conductor_rpcapi.ComputeTaskAPI, 'schedule_and_build_instances'
        )
        uuid = self.ask_to_boot().json()['server']['id']

        self.assertEqual({uuid: 'done'}, self.repair('--give-up', uuid))

        (record,) = decisions.newest(9, instance_uuid=uuid)
        self.assertIn('An operator gave up', record.details['text'])
