import fixtures
import testtools

from nova_saferaces.probes import cleanup
from nova_saferaces.probes import errors


class CleanupTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.useFixture(fixtures.MockPatchObject(cleanup, 'time'))
        self.cleanup = cleanup.Cleanup()
        self.removed = []

    def make(self, what, failures=0, **where):
        remaining = iter(range(failures))

        def undo():
            for _ in remaining:
                raise RuntimeError('it is stuck\nand more')
            self.removed.append(what)

        self.cleanup.will_make(what, undo, **where)

    def test_each_scope_undoes_its_own_in_reverse(self):
        with self.cleanup.scope():
            with self.cleanup.scope():
                self.make('flavor')
                self.make('project', whole_run=True)
                self.make('server')
            self.assertEqual(['server', 'flavor'], self.removed)
        self.assertEqual(['server', 'flavor', 'project'], self.removed)

    def test_stop_makes_nothing_more_and_undoes_the_rest(self):
        with testtools.ExpectedException(errors.CannotTell, 'interrupted'):
            with self.cleanup.scope():
                self.make('flavor')
                self.cleanup.interrupted = True
                self.make('server')
        self.assertEqual(['flavor'], self.removed)

    def test_passing_failure_is_retried(self):
        with self.cleanup.scope():
            self.make('server', failures=cleanup.UNDO_ATTEMPTS - 1)
        self.assertEqual(
            (['server'], {}), (self.removed, self.cleanup.leftovers)
        )

    def test_lasting_failure_is_kept_and_strands_nothing_else(self):
        with self.cleanup.scope():
            self.make('flavor')
            self.make('server', failures=cleanup.UNDO_ATTEMPTS)
        self.assertEqual(['flavor'], self.removed)
        self.assertEqual({'server': 'it is stuck'}, self.cleanup.leftovers)
