"""When a candidate query is held back, and for how long."""

import fixtures
import testtools

from nova_saferaces.scheduler.fastpath import arrivals


class Lull(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.useFixture(fixtures.MockPatchObject(arrivals, 'time', self))
        self.now = 0.0
        self.during_naps = []
        self.arrivals = arrivals.Arrivals()
        self.arrivals.note(0.0)

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        if self.during_naps:
            self.during_naps.pop(0)()

    def arrive(self):
        self.now += 0.001
        self.arrivals.note(self.now)

    def test_a_request_is_not_its_own_company(self):
        self.assertFalse(self.arrivals.has_any_since(0.0))
        self.arrive()
        self.assertTrue(self.arrivals.has_any_since(0.0))

    def test_it_waits_while_others_come_and_a_moment_more(self):
        self.during_naps = [self.arrive] * 8
        self.arrivals.await_lull()
        self.assertEqual([], self.during_naps)
        self.assertLess(self.now, 0.3)

    def test_a_pause_of_the_worker_is_no_lull(self):
        def collect_garbage():
            self.now += 0.2

        self.during_naps = [collect_garbage, self.arrive]
        self.arrivals.await_lull()
        self.assertEqual([], self.during_naps)

    def test_an_endless_stream_holds_it_for_half_a_second(self):
        self.during_naps = [self.arrive] * 100
        self.arrivals.await_lull()
        self.assertAlmostEqual(0.5, self.now, delta=0.03)
