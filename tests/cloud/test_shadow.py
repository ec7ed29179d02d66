"""SIGHUP changes the mode, one service at a time, while boots keep coming."""

import json
import signal

from lab import waiting
from lab.trials import flow
from tests.cloud import base
from tests.cloud import programs


@base.long_form_only
class ShadowTest(base.CloudTest):
    def settings(self, name, mode):
        # Under eventlet a worker is reset, and under threads it is replaced.
        backend = 'eventlet' if name.endswith('2') else 'threading'
        return {
            'DEFAULT': {'concurrency_backend': backend},
            'saferaces': {'mode': mode},
        }

    def status(self):
        done = programs.run(
            self.lab,
            *('nova-saferaces', 'status', '-fjson'),
            f'--config-file={self.lab.nova_conf}',
        )
        return json.loads(done.stdout)

    def hang_up(self, name, mode):
        self.lab.override(name, self.settings(name, mode))
        self.lab.signal(name, signal.SIGHUP, workers=False)

    def await_states(self, names, state):
        def have_it():
            rows = [row for row in self.status() if row['Kind'] == 'service']
            states = {row['Host']: row['State'] for row in rows}
            return all(states[name] == state for name in names)

        waiting.until(have_it, f'{names} to be {state}', 240)

    def test_there_and_back_with_no_boot_lost(self):
        for name in self.control:
            self.override(self.settings(name, 'enforce'), name)
        self.lab.start(*self.control)
        one = ['scheduler-1', 'conductor-2']
        other = ['scheduler-2', 'conductor-1', 'api']
        boots = flow.Flow(self.lab)

        with boots.running():
            for names, mode, state in (
                (one, 'shadow', 'shadow'),
                (other, 'shadow', 'shadow'),
                (one, 'enforse', 'shadow'),
                (one, 'enforce', 'protected'),
                (other, 'enforce', 'protected'),
            ):
                for name in names:
                    self.hang_up(name, mode)
                boots.wait_for_more()
                self.await_states(names, state)
                boots.wait_for_more()

        self.assertEqual({'ACTIVE'}, set(boots.tally()), boots.tally())
        counts = [row for row in self.status() if row['Kind'] == 'shadow']
        print(
            boots.tally(),
            [(r['Name'], r['Detail'], r['Times']) for r in counts],
        )
        self.assertIn('same', [row['Name'] for row in counts])
        self.assertIn('staying in shadow', self.log('scheduler-1'))
