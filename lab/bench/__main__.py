"""Time stock and protected Nova, in turn.

Exits 0 if every target that was measured is met, 1 if one is missed, and 2
if the run failed.
"""

from __future__ import annotations

import argparse
import collections
from collections.abc import Mapping, Sequence
import itertools
import pathlib
import sys
import traceback

from lab.bench import crowd
from lab.bench import plan
from lab.bench import plot
from lab.bench import report
from lab.bench import results
from lab.bench import rig
from lab.errors import LabError


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    measured: list[results.Result] = []
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        _run(options, measured)
    except (LabError, OSError) as error:
        print(f'bench: {error}', file=sys.stderr)
        return 2
    except Exception:
        traceback.print_exc()
        return 2
    print(_tables(measured))
    return 0 if all(v.is_met for v in results.verdicts(measured)) else 1


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser('bench', description=__doc__)
    parser.add_argument(
        '--dir', default='.lab-bench', help="the lab's directory"
    )
    parser.add_argument(
        '--output',
        type=pathlib.Path,
        default=pathlib.Path('build/bench'),
        help='where to write results.md, results.json and performance.svg',
    )
    parser.add_argument(
        '--hosts',
        type=int,
        nargs='+',
        choices=plan.ROUNDS,
        default=list(plan.ROUNDS),
        help='only these sizes of cloud',
    )
    parser.add_argument(
        '--cases',
        nargs='+',
        choices=list(plan.CASES),
        default=list(plan.CASES),
        help='only these cases',
    )
    options = parser.parse_args(argv)
    options.work = plan.select(options.hosts, options.cases)
    if not options.work:
        parser.error('none of these cases runs on that many hosts')
    return options


def _run(
    options: argparse.Namespace,
    measured: list[results.Result],
) -> None:
    for hosts, cases in options.work.items():
        for kind, names in itertools.groupby(
            cases, lambda name: plan.CASES[name].lab
        ):
            _progress(f'Starting a lab of {hosts:,} hosts')
            with (
                crowd.running(options.dir)
                if kind == plan.WHOLE
                else rig.running(options.dir, hosts, kind)
            ) as bench:
                for name in names:
                    for result in _in_turns(bench, name, cases[name]):
                        measured.append(result)
                        for row in report.rows(result):
                            _progress(' | '.join(row))
                    # At once, so that a run that fails keeps what it has.
                    _save(options.output, measured)


def _in_turns(
    bench: rig.Rig | crowd.Crowd, case: str, contenders: Mapping[str, int]
) -> list[results.Result]:
    """Several turns each, since the speed of a shared machine drifts."""
    parts = collections.defaultdict(list)
    turns = min(plan.CASES[case].turns, *contenders.values())
    order = list(contenders)
    for turn in range(turns):
        for contender in order:
            if not turn:
                bench.prepare(case, contender)
            rounds = contenders[contender] // turns
            parts[contender].append(bench.measure(case, contender, rounds))
        # Or a steady drift would favour the same contender in every turn.
        order.reverse()
    return [results.joined(each) for each in parts.values()]


def _save(directory: pathlib.Path, measured: Sequence[results.Result]) -> None:
    (directory / 'results.md').write_text(_tables(measured) + '\n')
    document = report.as_json(measured, results.verdicts(measured))
    (directory / 'results.json').write_text(document + '\n')
    plot.draw(measured, directory / 'performance.svg')


def _tables(measured: Sequence[results.Result]) -> str:
    verdicts = report.verdicts_table(results.verdicts(measured))
    return f'{report.results_table(measured)}\n\n{verdicts}'


def _progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


if __name__ == '__main__':
    sys.exit(main())
