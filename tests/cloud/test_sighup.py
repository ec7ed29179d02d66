import signal

from lab import waiting
from lab.trials import aggregates
from lab.trials import duplicates
from tests.cloud import base


@base.long_form_only
class SighupTest(base.CloudTest):
    def test_under_threads_new_workers_are_protected(self):
        names = self.lab.names('scheduler', 'conductor')
        old = {pid for name in names for pid in self.lab.worker_pids(name)}

        def replaced(name):
            workers = set(self.lab.worker_pids(name))
            return len(workers) == 2 and not workers & old

        self.hang_up(names, replaced)

    def test_under_eventlet_reset_workers_are_protected(self):
        names = self.lab.names('scheduler', 'conductor')
        self.override({'DEFAULT': {'concurrency_backend': 'eventlet'}}, *names)
        self.lab.start(*names)
        self.forget_logs()

        def was_reset(name):
            return self.log(name).count('Child caught SIGHUP') == 2

        self.hang_up(names, was_reset)

    def hang_up(self, names, has_reloaded):
        parents = [self.lab.pids(name)[0] for name in names]

        for name in names:
            self.lab.signal(name, signal.SIGHUP, workers=False)
        waiting.until(lambda: all(map(has_reloaded, names)), 'a reload', 120)
        self.lab.wait_until_ready(*names)

        self.assertEqual(parents, [self.lab.pids(name)[0] for name in names])
        self.assert_holds(aggregates.lost_fanout, trials=1)
        self.assert_holds(duplicates.at_once, trials=1)
        self.assert_builds()
        for name in names:
            self.assertNotIn('Traceback', self.log(name))
