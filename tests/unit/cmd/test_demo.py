"""What nova-saferaces demo makes of its halves."""

from importlib import metadata
import io
import types

import fixtures
import testtools

from nova_saferaces.cmd import demo
from nova_saferaces.tools.demo import compare


def outcome(verdict, fixed_in=None):
    return compare.Outcome('bug', 'title', 'Forced.', fixed_in, verdict, 'saw')


class DemoCommandTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.app = types.SimpleNamespace(
            stdout=io.StringIO(), stderr=io.StringIO()
        )

    def demo(self):
        return demo.Demo(self.app, None).take_action(None)

    def test_exit_code_follows_the_protected_half(self):
        self.patch(compare, 'missing_packages', list)
        for stock, protected, code in [
            ('race', 'held', 0),
            ('held', 'race', 1),
            ('race', 'unknown', 2),
        ]:
            pairs = [(outcome(stock), outcome(protected))]
            with fixtures.MockPatchObject(compare, 'run', return_value=pairs):
                self.assertEqual(code, self.demo(), (stock, protected))

    def test_a_lucky_stock_run_is_not_called_fixed(self):
        lucky = compare.render([(outcome('held'), outcome('held'))])
        fixed = compare.render([(outcome('held', '17'), outcome('held'))])
        self.assertNotIn('already passes', lucky)
        self.assertIn('already passes', fixed)

    def test_missing_packages_name_the_extra(self):
        requires = [
            'absent-everywhere; extra == "test"',
            'absent-for-the-demo; extra == "demo"',
            'fixtures<1; extra == "demo"',
            'testtools; extra == "demo"',
        ]
        self.patch(metadata, 'requires', lambda name: requires)
        self.assertEqual(2, self.demo())
        said = self.app.stderr.getvalue()
        self.assertIn('needs absent-for-the-demo, fixtures<1.', said)
        self.assertIn('nova-saferaces[demo]', said)

    def test_a_half_that_crashes_shows_its_error(self):
        self.patch(compare, 'missing_packages', list)
        broken = self.useFixture(fixtures.TempDir())
        with open(broken.join('nova.py'), 'w') as module:
            module.write('raise RuntimeError("this Nova is broken")')
        self.useFixture(
            fixtures.EnvironmentVariable('PYTHONPATH', broken.path)
        )
        self.assertEqual(2, self.demo())
        self.assertIn('this Nova is broken', self.app.stderr.getvalue())
