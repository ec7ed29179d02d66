"""The audit's report fits a terminal, and its commands work as printed."""

import shlex

import fixtures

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
