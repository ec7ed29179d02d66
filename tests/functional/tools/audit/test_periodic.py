import os
import threading

import fixtures

from nova_saferaces import metrics
from nova_saferaces.tools.audit import full_audit
from nova_saferaces.tools.audit import periodic
from tests.functional import interleave
from tests.functional.tools.audit import base


class Periodic(base.Audited):
    HOSTS = 1

    def tick(self, auditor):
        """One call of the periodic task, and the work that it starts."""
        before = set(threading.enumerate())
        auditor.run_if_due(self.context)
        for thread in set(threading.enumerate()) - before:
            if thread.name == 'audit':
                thread.join(interleave.DEADLINE)

    def test_one_scheduler_at_a_time_reports_or_repairs(self):
        self.flags(state_path=self.directory)
        self.options(audit_grace=0)
        server = self.boot()['id']
        self.hold(server)
        audits, published, gate = [], [], interleave.Gate()

        def audit(real, cloud):
            audits.append(cloud)
            return gate.before(real, cloud)

        self.wrap(full_audit, 'run', audit)
        self.wrap(
            metrics,
            'set_findings',
            lambda _, counts: published.append(counts['missing-allocation']),
        )
        self.tick(periodic.Auditor())
        self.assertEqual([], audits, 'it did not wait after start-up')

        self.useFixture(fixtures.MockPatchObject(periodic, '_WARM_UP', 0))
        self.useFixture(fixtures.MockPatchObject(periodic, '_REST', 0.01))
        one, other = periodic.Auditor(), periodic.Auditor()
        one.run_if_due(self.context)
        gate.wait_until_reached()
        self.tick(one)
        self.tick(other)
        gate.open()
        one._background._thread.join(interleave.DEADLINE)
        self.tick(other)
        self.assertEqual((1, [1]), (len(audits), published))
        self.assertIn(
            f'missing-allocation {server}', self.stdlog.logger.output
        )
        self.assertEqual({}, self.holdings())

        interleave.expire_leases(periodic.RESTING)
        self.options(periodic_audit='off')
        self.tick(other)
        self.options(periodic_audit='repair')
        self.tick(other)
        self.assertEqual((2, [1, 0]), (len(audits), published))
        self.assert_ledger_matches_servers()
        (name,) = os.listdir(self.directory)
        journal = os.path.join(self.directory, name)
        self.assertEqual({server: 'done'}, self.undo(journal))
