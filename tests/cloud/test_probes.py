from lab.trials import tally
from lab.trials import variants
from nova_saferaces.probes import catalog
from tests.cloud import base
from tests.cloud import programs

SHORT = ['two-zones', 'anti-affinity', 'quota']


class ProbesTest(base.CloudTest):
    def test_the_probes_hold(self):
        names = catalog.DEFAULT if base.LONG else SHORT

        status, results = programs.probe(self.lab, names, base.TRIALS)

        self.assertEqual(set(names), set(results))
        self.assertEqual(
            [], [r for r in results.values() if r['verdict'] != 'held']
        )
        self.assertEqual(0, status)

    @base.long_form_only
    def test_they_hold_under_other_settings(self):
        results = tally.run(self.lab, list(variants.VARIANTS), base.TRIALS)

        self.assertEqual(
            dict.fromkeys(variants.VARIANTS, 'held'),
            {result.probe: result.verdict for result in results},
            results,
        )
