import collections

import testtools

from lab.faults import plan


class PlanTest(testtools.TestCase):
    def test_the_seed_decides(self):
        self.assertEqual(plan.make(1, 30), plan.make(1, 30))
        self.assertNotEqual(plan.make(1, 30), plan.make(2, 30))

    def test_each_pass_has_every_fault_after_one_calm(self):
        size = sum(plan.DECK.values())
        steps = plan.make(7, 2 * size)
        for one_pass in steps[:size], steps[size:]:
            self.assertEqual(
                plan.DECK,
                collections.Counter(f'{s.kind}-{s.role}' for s in one_pass),
            )
            self.assertEqual(
                one_pass[:1], [s for s in one_pass if s.after_calm]
            )

    def test_a_cluster_has_its_own_faults_of_the_database(self):
        steps = plan.make(7, sum(plan.HA_DECK.values()), ha=True)
        names = {f'{step.kind}-{step.role}' for step in steps}
        self.assertEqual(
            {'restart-database', *plan.CLUSTER}, names ^ set(plan.DECK)
        )

    def test_late_messages_come_just_before_a_calm(self):
        kinds = [s.kind for s in plan.make(7, sum(plan.DECK.values()))]
        self.assertEqual({'late'}, set(kinds[kinds.index('late') :]))

    def test_can_be_limited_to_some_faults(self):
        steps = plan.make(7, 3, ['drop-reply-placement'])
        self.assertEqual(
            [('drop-reply', 'placement')] * 3,
            [(step.kind, step.role) for step in steps],
        )
