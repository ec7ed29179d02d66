"""Short fault runs. Each has a lab of its own, behind the fault proxies."""

import unittest

from lab.faults import plan
from lab.faults import report
from lab.faults import run
from lab.faults.checker import finding
from lab.faults.checker import verdict
from tests.cloud import base

# Each of these strikes something that the plugin promises to survive.
FEW = (
    'kill-holder',
    'kill-scheduler',
    'stop-holder',
    'drop-reply-placement',
    'lose-messages',
    'duplicate-messages',
)
INTERRUPTIONS = (
    'kill-conductor',
    'lose-operation',
    'lose-operation',
    'delay-operation',
    'late-operation',
)
ONE_OF_EACH = sum(plan.DECK.values())


class FaultTest(unittest.TestCase):
    def setUp(self):
        base.stop_shared_lab()
        self.directory = base.ROOT / 'faults'
        self.seed = base.fault_seed()

    def judge(self, record):
        judged = verdict.check(record.snapshots, record.history)
        return judged.violations, report.text(record, judged)

    def assert_clean(self, record):
        violations, text = self.judge(record)
        self.assertFalse(violations, text)
        history = record.history
        self.assertTrue(any(fault.hits for fault in history.faults), text)
        outcomes = {(op.kind, op.outcome) for op in history.operations}
        self.assertIn(('boot', 'succeeded'), outcomes, text)


class RecoveryTest(FaultTest):
    def test_interrupted_operations_are_ended(self):
        record = run.with_faults(
            self.directory, self.seed, len(INTERRUPTIONS), only=INTERRUPTIONS
        )
        self.assert_clean(record)
        history = record.history
        _, text = self.judge(record)
        fates = {cast.fate for cast in history.casts}
        self.assertLessEqual({'lose', 'delay'}, fates, text)
        self.assertTrue(history.fences, text)


@base.long_form_only
class LongTest(FaultTest):
    def test_a_few_faults_violate_nothing(self):
        self.assert_clean(
            run.with_faults(self.directory, self.seed, len(FEW), only=FEW)
        )

    def test_every_kind_of_fault_violates_nothing(self):
        self.assert_clean(
            run.with_faults(self.directory, self.seed, ONE_OF_EACH)
        )

    def test_a_highly_available_cloud_violates_nothing(self):
        count = sum(plan.HA_DECK.values())
        self.assert_clean(
            run.with_faults(self.directory, self.seed, count, ha=True)
        )

    def test_stock_nova_is_caught(self):
        record = run.with_faults(
            self.directory, self.seed, 2 * len(FEW), protected=False, only=FEW
        )
        violations, text = self.judge(record)
        # What these faults do to stock. A sick lab would break other rules.
        expected = {finding.DOUBLED, finding.NEVER_BUILT, finding.VIEW}
        self.assertTrue(expected & {each.rule for each in violations}, text)

    def test_a_mixed_cloud_is_no_worse_than_stock(self):
        self.assert_clean(run.with_rolling_restarts(self.directory, self.seed))
