"""nova-saferaces demo, whole, as a user runs it."""

import os
import re
import subprocess
import sysconfig

import fixtures
import testtools

from tests.functional import long_form_only

COMMAND = os.path.join(sysconfig.get_path('scripts'), 'nova-saferaces')


# tools/check-install runs the demo too.
@long_form_only
class DemoTest(testtools.TestCase):
    def test_stock_goes_wrong_and_protected_does_not(self):
        elsewhere = self.useFixture(fixtures.TempDir()).path
        done = subprocess.run(
            [COMMAND, 'demo'],
            cwd=elsewhere,
            # A user's settings must not protect the stock half.
            env={
                **os.environ,
                'OS_DEFAULT__CONFIG_SOURCE': 'saferaces',
                'OS_SAFERACES__DRIVER': 'saferaces',
                'TMPDIR': elsewhere,
            },
            capture_output=True,
            text=True,
            timeout=900,
        )
        shown = done.stderr + done.stdout
        self.assertEqual(0, done.returncode, shown)
        rows = re.findall(
            r'^\| \d \| (.+?) +\| (\w+) +\| (\w+) +\|$', done.stdout, re.M
        )
        self.assertEqual(
            [
                ('bug 1747622', 'WRONG', 'ok'),
                ('mailing list, 2024', 'WRONG', 'ok'),
                ('bug 1795992', 'WRONG', 'ok'),
                ('bug 1671648', 'ok', 'ok'),
                ('bug 1671648', 'WRONG', 'ok'),
                ('bug 1739323', 'ok', 'ok'),
                ('server groups', 'WRONG', 'ok'),
                ('quota', 'WRONG', 'ok'),
            ],
            rows,
            shown,
        )
        for symptom in (
            '1/8 saw: 3 hosts added, 3 listed, [12] schedulable',
            '2/8 saw: 10 hosts added, 10 listed, [1-9] schedulable',
            '3/8 saw: 3 ACTIVE; resources held for [4-6]',
            '5/8 saw: 2 ACTIVE, 1 out of alternates',
        ):
            self.assertRegex(done.stderr, f'stock +{symptom}')
        self.assertEqual([], os.listdir(elsewhere))
