"""What installing the package brings, and what it leaves alone."""

import configparser
from importlib import metadata
import pathlib

from packaging import requirements
from packaging import utils
import testtools

SETUP_CFG = pathlib.Path(__file__).parents[2] / 'setup.cfg'


def our_requirements():
    setup = configparser.ConfigParser()
    setup.read(SETUP_CFG)
    lines = setup['options']['install_requires'].strip().splitlines()
    return list(map(requirements.Requirement, lines))


def installed_with(package):
    found, waiting = set(), [package]
    while waiting:
        name = utils.canonicalize_name(waiting.pop())
        if name in found:
            continue
        found.add(name)
        needed = map(requirements.Requirement, metadata.requires(name) or ())
        waiting += [each.name for each in needed if not each.marker]
    return found


class PackagingTest(testtools.TestCase):
    def test_no_requirement_can_move_an_operators_nova(self):
        bounded = [each for each in our_requirements() if each.specifier]
        self.assertEqual([], bounded)

    def test_nova_brings_every_requirement(self):
        # A package added beside it could have bounds of its own.
        names = {utils.canonicalize_name(r.name) for r in our_requirements()}
        self.assertEqual(set(), names - installed_with('nova'))
