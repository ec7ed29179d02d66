"""Protected Nova does what stock Nova does, on generated histories.

DIFFERENTIAL_HISTORIES is how many to run, and DIFFERENTIAL_SEED picks them.
DIFFERENTIAL_SHRINK=no saves the minutes that Hypothesis spends on a failure.
"""

import atexit
import functools
import itertools
import math
import os

import hypothesis
from hypothesis import strategies as st
import testtools
from testtools import content

from tests.differential import cloud
from tests.differential import compare
from tests.differential import generate
from tests.differential import history
from tests.differential import process
from tests.differential import rules
from tests.differential import tally
from tests.differential.history import Call
from tests.differential.history import Layout
from tests.differential.history import Overlap

HISTORIES = int(os.environ.get('DIFFERENTIAL_HISTORIES', 16))
SEED = os.environ.get('DIFFERENTIAL_SEED', '0')
SHRINKS = os.environ.get('DIFFERENTIAL_SHRINK') != 'no'
#: After ten examples Hypothesis mostly varies those, and ours are too costly
#: to be spent on near copies. So each batch starts afresh.
BATCH = 8


@functools.cache
def clouds():
    """Stock and protected. Each history runs on copies of them."""
    processes = []
    for side in ('stock', 'with_plugin'):
        processes.append(process.Process(cloud.Cloud(side)))
        atexit.register(processes[-1].close)
        processes[-1].ask('start')
    return processes


class Case(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.tally = tally.Tally()
        self.comparison = compare.Comparison(*clouds(), self.tally)

    def replay(self, layout, *steps):
        self.comparison.run(layout, steps)


class Generated(Case):
    def check(self, hardware):
        wanted = math.ceil(HISTORIES / len(history.HARDWARE))
        differences = []
        for done in range(0, wanted, BATCH):
            seed = f'{SEED} {hardware} {done}'
            try:
                self.run_batch(hardware, seed, min(BATCH, wanted - done))
            except compare.Difference as found:
                differences += [self.comparison.without_needless_steps(found)]
        # stestr shows this detail also of a test that passes.
        self.addDetail('stdout', content.text_content(str(self.tally)))
        if differences:
            self.fail('\n\n'.join(map(str, differences)))

    def run_batch(self, hardware, seed, size):
        tries = itertools.count()

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=size,
            phases=['generate', 'shrink'] if SHRINKS else ['generate'],
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(st.sampled_from(list(generate.THEMES)), st.data())
        def clouds_agree(theme, data):
            # The first try is the simplest history, whatever the seed.
            hypothesis.assume(next(tries))
            layout = data.draw(generate.layouts(hardware, theme))
            steps = generate.Steps(
                data, layout, theme, lambda: self.comparison.state
            )
            self.comparison.run(layout, steps)

        clouds_agree()

    def test_plain_hosts(self):
        self.check('plain')

    def test_numa_and_pinning(self):
        self.check('numa')

    def test_pci_and_vgpu(self):
        self.check('devices')

    def test_bare_metal(self):
        self.check('ironic')


class Replayed(Case):
    """Histories that once failed, as they were printed."""

    def test_a_server_is_deleted_while_it_is_unshelved(self):
        self.replay(
            Layout(hardware='ironic'),
            Call('boot', 'a', flavor='metal'),
            Call('shelve', 'a'),
            Overlap(
                Call('unshelve', 'a', held='search'),
                Call('delete', 'a', held='compute'),
            ),
        )

    def test_a_server_is_deleted_while_it_is_live_migrated(self):
        self.replay(
            Layout(hosts=1),
            Call('boot', 'a', flavor='small'),
            Overlap(
                Call('live_migrate', 'a', held='scheduler'),
                Call('delete', 'a'),
            ),
        )

    def test_a_resize_that_will_fail_keeps_its_quota_until_then(self):
        self.replay(
            Layout(hosts=1, quota={'cores': 3}),
            Call('boot', 'a', flavor='small'),
            Overlap(
                Call('resize', 'a', flavor='medium', held='scheduler'),
                Call('boot', 'b', flavor='medium'),
            ),
        )

    def test_a_server_is_deleted_while_it_is_soft_deleted(self):
        self.replay(
            Layout(hosts=1, options=('soft-delete',)),
            Call('boot', 'a', flavor='small'),
            Overlap(
                Call('soft_delete', 'a', held='compute'),
                Call('delete', 'a', held='compute'),
            ),
        )

    def test_a_server_is_deleted_while_its_resize_is_reverted(self):
        self.replay(
            Layout(),
            Call('boot', 'a', flavor='small'),
            Call('resize', 'a', flavor='medium'),
            Overlap(
                Call('revert', 'a', held='finish'),
                Call('delete', 'a', held='compute'),
            ),
        )

    def test_a_multi_create_needs_both_gpus_of_a_host(self):
        self.replay(
            Layout(hardware='devices', hosts=1),
            Call('multi_create', 'a', flavor='vgpu', min_count=2),
        )
        self.assertEqual(1, len(self.tally.counts['allowed']))

    def test_a_server_is_deleted_by_force_while_it_is_evacuated(self):
        self.replay(
            Layout(options=('soft-delete',)),
            Call('boot', 'a', flavor='small'),
            Overlap(
                Call('evacuate', 'a', held='scheduler', down='host1'),
                Call('delete', 'a'),
            ),
        )
        self.assertEqual('host1', self.comparison.state.servers['a'].host)


class Harness(testtools.TestCase):
    def test_an_overlap_shows_a_race_on_stock(self):
        stock, _ = clouds()
        overlap = Overlap(
            Call('add_to_aggregate', 'east', held='api', host='host0'),
            Call('add_to_aggregate', 'west', held='api', host='host0'),
        )
        with stock.copy():
            stock.ask('build', Layout(hosts=1))
            _, end = stock.ask('run_overlap', overlap)

        self.assertEqual({'host0 is in 2 zones'}, rules.broken(end))
