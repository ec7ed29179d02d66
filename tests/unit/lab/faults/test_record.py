import pathlib
import sys
import unittest

import fixtures
import testtools

from lab.errors import LabError
from lab.faults import history
from lab.faults import record
from lab.faults import report
from lab.faults import snapshot
from lab.faults.checker import verdict


@unittest.skipIf(sys.version_info < (3, 9), 'records are read by their types')
class RecordTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        directory = self.useFixture(fixtures.TempDir()).path
        self.path = pathlib.Path(directory, 'record.json')
        self.record = record.Record(
            history.History(
                seed=42,
                operations=[history.Operation('boot', 1, migrations=['m'])],
                fences=[
                    history.Fence(at, 's', 'r', 'create') for at in (9, 30)
                ],
                faults=[
                    history.Fault('kill', 1, role='api', hits=1),
                    history.Fault('lose', 2, role='messages'),
                ],
            ),
            [
                snapshot.Snapshot(
                    audited=['s'],
                    changed=32,
                    hosts=[snapshot.Host('a', {'VCPU': 1})],
                    allocations=[snapshot.Allocation('s', 'a', {'VCPU': 1})],
                )
            ],
        )

    def test_comes_back_as_it_was(self):
        record.save(self.record, self.path)
        self.assertEqual(self.record, record.load(self.path))

    def test_an_interrupted_run_is_not_judged_clean(self):
        self.record.snapshots.clear()
        record.save(self.record, self.path)
        error = self.assertRaises(LabError, record.load, self.path)
        self.assertIn('did not end', str(error))

    def test_another_file_is_refused(self):
        self.path.write_text('{"ports": {}}')
        error = self.assertRaises(LabError, record.load, self.path)
        self.assertIn('is not a record', str(error))

    def test_report_gives_the_seed_and_counts_only_faults_that_struck(self):
        judged = verdict.check(self.record.snapshots, self.record.history)
        self.assertEndsWith(
            report.text(self.record, judged),
            "VIOLATION nothing-left-behind: s is gone, holds {'a': "
            "{'VCPU': 1}}\n"
            '1 of 1 requests failed or never ended.\n'
            'Recoveries: 2 (create 2).\n'
            'The last came 28 s after the last fault ended.\n'
            'Fences refused the handlers of 0 requests.\n'
            'The cloud came to rest 30 s after the last fault ended.\n'
            'Seed 42: 1 faults struck, 1 violations (0 stuck operations, '
            '1 leaked or missing allocations, 0 others), '
            '0 servers for a person',
        )

    def assertEndsWith(self, text, ending):
        self.assertThat(text, testtools.matchers.EndsWith(ending))
