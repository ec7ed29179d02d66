"""What installing the package brings, and what it leaves alone."""

from importlib import metadata

from packaging import requirements
import testtools


class PackagingTest(testtools.TestCase):
    def test_no_requirement_can_move_an_operators_nova(self):
        needed = map(
            requirements.Requirement, metadata.requires('nova-saferaces')
        )
        bounds = {
            each.name: str(each.specifier)
            for each in needed
            if each.specifier and not each.marker
        }
        self.assertEqual({'nova': '>=28'}, bounds)
