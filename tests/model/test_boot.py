"""Checks boot.pml with spin, whole and with one part changed at a time."""

import pathlib
import re
import subprocess
import tempfile
import unittest

MODEL = pathlib.Path(__file__).resolve().with_name('boot.pml')
# Partial order reduction is unsound with `provided`. The limit is in MB.
_FLAGS = ('-O1', '-DSAFETY', '-DNOREDUCE', '-DMEMLIM=1024')


def verify(*defines):
    """The first property that fails, or None after an exhaustive search."""
    with tempfile.TemporaryDirectory() as directory:
        for command in (
            ['spin', *(f'-D{name}' for name in defines), '-a', MODEL],
            ['gcc', *_FLAGS, '-o', 'pan', 'pan.c'],
            # -E: a process may end anywhere, since it may crash anywhere.
            ['./pan', '-E', '-n', '-w22'],
        ):
            output = subprocess.check_output(command, cwd=directory, text=True)
    states = re.search(r'(\S+) states, stored', output)[1]
    print(f'{" ".join(defines) or "The protocol"}: {states} states')
    if violated := re.search(r'assertion violated (\w+)', output):
        return violated[1]
    cut_short = re.search('not completed|too small|MEMLIM', output)
    if cut_short or 'errors: 0' not in output:
        raise AssertionError(output)
    return None


class ProtocolTest(unittest.TestCase):
    def test_every_property_holds(self):
        self.assertIsNone(verify())


class EachPartIsNeededTest(unittest.TestCase):
    def test_the_fence(self):
        self.assertEqual('guest_has_allocation', verify('NO_FENCE'))

    def test_reading_the_mark_after_inserting_the_event(self):
        self.assertEqual('guest_has_allocation', verify('MARK_READ_FIRST'))

    def test_the_build_lease(self):
        self.assertEqual('guest_has_allocation', verify('NO_BUILD_LEASE'))

    def test_the_claim_lease(self):
        self.assertEqual('guest_has_allocation', verify('NO_CLAIM_LEASE'))


class EachAssumptionIsNeededTest(unittest.TestCase):
    def test_a_build_reaches_its_host_once(self):
        self.assertEqual('one_guest', verify('REPEATED_BUILD'))

    def test_no_attempt_fails_once_the_lease_is_taken_over(self):
        self.assertEqual('guest_has_allocation', verify('STALLED_UNDO'))
