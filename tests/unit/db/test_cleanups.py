import fixtures
import testtools

from nova_saferaces.db import cleanups


class CleanupsTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.useFixture(fixtures.FakeLogger())
        self.patch(cleanups, '_start_thread', lambda: None)
        self.addCleanup(cleanups.forget)
        self.failing, self.done = set(), []

    def run_failing(self, name):
        def work():
            if name in self.failing:
                raise ConnectionError(name)
            self.done.append(name)

        self.failing.add(name)
        self.assertFalse(cleanups.run(name, work))

    def test_one_that_keeps_failing_holds_up_no_other(self):
        self.run_failing('first')
        self.run_failing('second')

        for name in ('second', 'first'):
            self.failing.remove(name)
            cleanups.retry()
            cleanups.retry()

        self.assertEqual(['second', 'first'], self.done)

    def test_only_so_many_wait(self):
        self.patch(cleanups, '_MOST_WAITING', 2)
        for name in 'abc':
            self.run_failing(name)

        self.failing.clear()
        cleanups.retry()

        self.assertEqual(['a', 'b'], self.done)
