import fixtures
import testtools

from nova_saferaces.probes import errors
from nova_saferaces.probes import ledger
from nova_saferaces.probes import pacing


class LedgerTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.useFixture(fixtures.MockPatchObject(ledger, 'time'))
        self.stop = pacing.Stop()
        self.ledger = ledger.Ledger(self.stop)
        self.removed = []

    def make(self, what, failures=0, **where):
        remaining = iter(range(failures))

        def undo():
            for _ in remaining:
                raise RuntimeError('it is stuck\nand more')
            self.removed.append(what)

        self.ledger.will_make(what, undo, **where)

    def test_each_scope_undoes_its_own_in_reverse(self):
        with self.ledger.scope():
            with self.ledger.scope():
                self.make('flavor')
                self.make('project', whole_run=True)
                self.make('server')
            self.assertEqual(['server', 'flavor'], self.removed)
        self.assertEqual(['server', 'flavor', 'project'], self.removed)

    def test_stop_makes_nothing_more_and_undoes_the_rest(self):
        with testtools.ExpectedException(errors.Interrupted):
            with self.ledger.scope():
                self.make('flavor')
                self.stop.request()
                self.make('server')
        self.assertEqual(['flavor'], self.removed)

    def test_passing_failure_is_retried(self):
        with self.ledger.scope():
            self.make('server', failures=ledger.UNDO_ATTEMPTS - 1)
        self.assertEqual(
            (['server'], {}), (self.removed, self.ledger.leftovers)
        )

    def test_lasting_failure_is_kept_and_strands_nothing_else(self):
        with self.ledger.scope():
            self.make('flavor')
            self.make('server', failures=ledger.UNDO_ATTEMPTS)
        self.assertEqual(['flavor'], self.removed)
        self.assertEqual({'server': 'it is stuck'}, self.ledger.leftovers)
