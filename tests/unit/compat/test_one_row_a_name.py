import collections

import testtools

from nova_saferaces.compat import table


class OneRowANameTest(testtools.TestCase):
    def test_no_row_would_keep_another_from_being_installed(self):
        ours = collections.defaultdict(set)
        for row in table.ROWS:
            if row.ours:
                ours[row.name].add(row.ours)
        self.assertEqual({}, {n: o for n, o in ours.items() if len(o) > 1})
