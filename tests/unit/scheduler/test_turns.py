import multiprocessing
import signal

import fixtures
import testtools

from nova_saferaces.scheduler import turns


class AmongWorkers(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.useFixture(fixtures.MockPatchObject(turns, '_WAIT', 0.2))

    def came(self, workers):
        with workers.turn() as came:
            return came

    def start_worker(self, workers, keeps_turn):
        processes = multiprocessing.get_context('fork')
        ours, theirs = processes.Pipe()

        def work():
            with workers.turn() as came:
                if keeps_turn:
                    theirs.send(came)
                    signal.pause()
            theirs.send(came)
            signal.pause()

        worker = processes.Process(target=work)
        worker.start()
        self.addCleanup(worker.join)
        self.addCleanup(worker.kill)
        self.assertTrue(ours.poll(60) and ours.recv())
        return worker

    def test_a_turn_that_is_over_is_free(self):
        workers = turns.AmongWorkers()
        self.start_worker(workers, keeps_turn=False)
        self.assertTrue(self.came(workers))

    def test_a_stuck_worker_is_passed_and_a_dead_one_holds_nothing(self):
        workers = turns.AmongWorkers()
        worker = self.start_worker(workers, keeps_turn=True)
        self.assertFalse(self.came(workers))
        worker.kill()
        worker.join()
        self.assertTrue(self.came(workers))

    def test_without_a_temporary_directory_nobody_waits(self):
        with fixtures.MockPatch('tempfile.tempdir', '/nonexistent'):
            workers = turns.AmongWorkers()
        self.assertFalse(self.came(workers))
