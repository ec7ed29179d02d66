from lab.trials import tally
from lab.trials import variants
from nova_saferaces.probes import catalog
from tests.cloud import base

SHORT = ['two-zones', 'anti-affinity', 'quota']


class ProbesTest(base.CloudTest):
    def test_the_probes_hold(self):
        names = catalog.DEFAULT if base.LONG else SHORT
        self.assert_probes_hold(names, base.TRIALS)

    @base.long_form_only
    def test_they_hold_under_other_settings(self):
        results = tally.run(self.lab, list(variants.VARIANTS), base.TRIALS)

        self.assertEqual(
            dict.fromkeys(variants.VARIANTS, 'held'),
            {result.probe: result.verdict for result in results},
            results,
        )
