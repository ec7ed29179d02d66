import json

import testtools

from lab.bench import plan
from lab.bench import report
from lab.bench import results

USED = {
    'scheduler_cpu_ms': 40,
    'sql_statements': 70,
    'placement_calls': 4,
    'idle_share': 0.06,
}


def result(hosts, case, contender, *times, busy=None):
    size = [] if contender == plan.FLOOR else [140, 150]
    made = results.Result(
        hosts, case, contender, list(times), busy or sum(times), USED, size
    )
    if plan.CASES[case].streams:
        made.streamed_ms = [300] * 98 + [500, 9000]
    return made


def judged(*measured):
    verdicts = results.verdicts(measured)
    return [(round(v.measured, 2), v.is_met) for v in verdicts]


class Statistics(testtools.TestCase):
    def test_percentiles(self):
        many = result(14, 'everyday', plan.STOCK, *range(200, 0, -1))
        self.assertEqual((100.5, 198), (many.p50, many.p99))
        few = result(14, 'everyday', plan.STOCK, 5, 90, 7)
        self.assertEqual((7, 90), (few.p50, few.p99))

    def test_throughput_counts_servers(self):
        self.assertEqual(
            50, result(1000, 'multi', plan.STOCK, 1000, 3000).throughput
        )


class Verdicts(testtools.TestCase):
    def test_a_gain_is_a_ratio_of_medians(self):
        stock = result(1000, 'everyday', plan.STOCK, 1600)
        for ours, expected in ((200, (8, True)), (201, (7.96, False))):
            protected = result(1000, 'everyday', plan.PROTECTED, 1, ours, 9000)
            self.assertEqual([expected], judged(stock, protected))

    def test_a_burst_is_judged_by_throughput(self):
        self.assertEqual(
            [(5, False)],
            judged(
                result(1000, 'burst', plan.STOCK, 900, 1000, busy=1000),
                result(1000, 'burst', plan.PROTECTED, 1, 1, 200, busy=300),
            ),
        )

    def test_a_busy_cloud_must_also_serve_its_single_boots(self):
        stock = result(100, 'busy', plan.STOCK, 9000)
        ours = result(100, 'busy', plan.PROTECTED, 3000)
        self.assertEqual(
            [(3, True), (1, True), (0, True)], judged(stock, ours)
        )
        ours.streamed_ms = [100] * 98 + [600, 600]
        ours.refused = 1
        self.assertEqual(
            [(3, True), (1.2, False), (1, False)], judged(stock, ours)
        )

    def test_a_crowd_must_be_as_fast_as_on_stock_and_all_served(self):
        stock = result(14, 'crowd', plan.STOCK, 10, 900, busy=900)
        stock.refused = 1
        ours = result(14, 'crowd', plan.PROTECTED, 1, 1000, busy=1000)
        self.assertEqual([(0.9, False), (0, True)], judged(stock, ours))
        ours.busy_ms, ours.refused = 900, 2
        self.assertEqual([(1, True), (2, False)], judged(stock, ours))

    def test_the_largest_cloud_has_ceilings(self):
        self.assertEqual(
            [(2.5, False), (1.5, True), (1, True)],
            judged(
                result(1000, 'everyday', plan.PROTECTED, 100),
                result(10000, 'everyday', plan.PROTECTED, 250),
                result(10000, 'huge', plan.PROTECTED, 30000),
                result(10000, 'huge', plan.FLOOR, 20000),
            ),
        )

    def test_an_idle_cloud_has_a_verdict_and_no_row(self):
        idle = result(10000, 'idle', plan.PROTECTED, 90000)
        self.assertEqual(([(6, False)], []), (judged(idle), report.rows(idle)))

    def test_what_was_not_measured_is_not_judged(self):
        self.assertEqual(
            [], judged(result(1000, 'everyday', plan.STOCK, 1200))
        )

    def test_memory_may_grow_only_at_first(self):
        soak = result(10000, 'memory', plan.PROTECTED, 100)
        soak.worker_mb = [100, 200, 200, 201, 202]
        self.assertEqual([(202, True), (1.01, True)], judged(soak))
        soak.worker_mb = [300, 600, 900, 1200, 1500]
        self.assertEqual([(1500, False), (2.5, False)], judged(soak))

    def test_the_full_plan_measures_every_target(self):
        everything = [
            result(hosts, case, contender, 100)
            for hosts, cases in plan.ROUNDS.items()
            for case in cases
            for contender in cases[case]
        ]
        self.assertEqual(27, len(results.verdicts(everything)))


class Plan(testtools.TestCase):
    def test_a_size_with_none_of_the_cases_is_left_out(self):
        chosen = plan.select([14, 1000], ['burst', 'huge'])
        self.assertEqual(
            {1000: ['burst']}, {h: [*c] for h, c in chosen.items()}
        )

    def test_tracking_is_turned_off_last(self):
        for cases in plan.ROUNDS.values():
            usual = [c for c in cases if plan.CASES[c].lab == plan.USUAL]
            self.assertNotIn('untracked', usual[:-1])


class Report(testtools.TestCase):
    MEASURED = [
        result(1000, 'site', plan.STOCK, 1200),
        result(1000, 'site', plan.PROTECTED, 600),
        result(1000, 'site', plan.FLOOR, 30),
    ]

    def test_the_floor_has_no_scheduler_to_measure(self):
        *_, ours, floor = report.results_table(self.MEASURED).splitlines()
        self.assertIn('| 600 | 600 | 1.67 | 40 | 150 | 70 | 4.0 |', ours)
        self.assertIn('| 30 | 30 | 33.33 |  |  |  | 4.0 |', floor)

    def test_single_boots_have_a_row_of_their_own(self):
        busy = result(100, 'busy', plan.STOCK, 9000)
        busy.refused = 2
        large, singles = report.rows(busy)
        self.assertEqual(('9,000', '2'), (large[4], large[-1]))
        self.assertEqual(['100', '300', '500'], singles[3:6])
        self.assertEqual(len(large), len(singles))

    def test_a_miss_shows_in_the_table_and_in_json(self):
        verdicts = results.verdicts(self.MEASURED)
        self.assertIn(
            '| at least 5x | 2.00x | **missed** |',
            report.verdicts_table(verdicts),
        )
        document = json.loads(report.as_json(self.MEASURED, verdicts))
        self.assertEqual([False], [t['is_met'] for t in document['targets']])
        self.assertEqual([600], document['results'][1]['times_ms'])


class TurnsTest(testtools.TestCase):
    def test_usage_is_averaged_over_requests_and_not_over_turns(self):
        long = result(14, 'everyday', plan.STOCK, 10, 20, 30)
        short = result(14, 'everyday', plan.STOCK, 40)
        short.per_request = {**USED, 'scheduler_cpu_ms': 80}

        whole = results.joined([long, short])

        self.assertEqual((25, 40), (whole.p50, whole.throughput))
        self.assertEqual(50, whole.per_request['scheduler_cpu_ms'])

    def test_single_boots_and_refusals_add_up(self):
        turn = result(100, 'busy', plan.PROTECTED, 3000)
        turn.refused = 1

        whole = results.joined([turn, turn])

        self.assertEqual((200, 2), (len(whole.streamed_ms), whole.refused))
