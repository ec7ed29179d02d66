from nova_saferaces.probes import catalog
from tests.cloud import base
from tests.cloud import programs

# One or two from each family.
SHORT = ['two-zones', 'remove-hosts', 'mixed-burst', 'anti-affinity', 'quota']


class ProbesTest(base.CloudTest):
    def test_the_probes_hold(self):
        names = catalog.DEFAULT if base.LONG else SHORT

        status, results = programs.probe(self.lab, names, base.TRIALS)

        self.assertEqual(set(names), set(results))
        self.assertEqual(
            [], [r for r in results.values() if r['verdict'] != 'held']
        )
        self.assertEqual(0, status)
