"""The release of Nova that is in the virtual environment $NOVA_ENV."""

import unittest

from lab.trials import builds
from lab.trials import tally
from tests.cloud import base


@unittest.skipUnless(base.NOVA_ENV, 'needs NOVA_ENV')
class AnotherNovaTest(base.CloudTest):
    lab_name = 'another-nova'

    def test_every_control_service_says_that_it_is_protected(self):
        self.assert_says_it_is_protected()

    def test_the_probes_hold(self):
        self.assert_probes_hold()

    def test_a_host_beyond_the_limit_is_found(self):
        [result] = tally.run(self.lab, ['beyond-limit'], trials=1)

        self.assertEqual('held', result.verdict, result)

    def test_ten_servers_get_past_a_failing_host(self):
        self.assert_holds(builds.failing_host, trials=1)
