"""The command line: python -m lab.faults."""

from __future__ import annotations

import argparse
import logging
import pathlib
import random
import sys
import warnings

from lab.errors import LabError
from lab.faults import plan
from lab.faults import record as records
from lab.faults import report
from lab.faults.checker import verdict
from lab.site import CHECKOUT

MOST_FAULTS = 500


def _count(text: str) -> int:
    if not text.isdigit() or not 1 <= int(text) <= MOST_FAULTS:
        raise argparse.ArgumentTypeError(f'expected 1 to {MOST_FAULTS}')
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog='python -m lab.faults',
        description='Start a lab, load it, break parts of it, and check it. '
        'Exits 0 if no rule was violated, 1 if one was, and 2 if the run '
        'could not be completed.',
    )
    parser.add_argument(
        '--seed',
        type=int,
        default=random.randrange(10**6),
        help='picks the faults and the requests (default: a random one)',
    )
    parser.add_argument(
        '--faults',
        type=_count,
        default=100,
        metavar='N',
        help='how many to inject (default: %(default)s)',
    )
    parser.add_argument(
        '--only',
        nargs='+',
        default=[],
        choices=plan.HA_DECK,
        metavar='FAULT',
        help='inject only these of: %(choices)s',
    )
    parser.add_argument(
        '--dir',
        type=pathlib.Path,
        default=CHECKOUT / '.lab-faults',
        help='for the lab, its logs and the record (default: .lab-faults in '
        'the checkout)',
    )
    parser.add_argument(
        '--ha',
        action='store_true',
        help='use a highly available lab, with its own faults and wrong '
        'clocks',
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        '--stock', action='store_true', help='leave the plugin off'
    )
    mode.add_argument(
        '--rolling',
        action='store_true',
        help='instead of injecting faults, turn the plugin on and then off, '
        'one service at a time',
    )
    mode.add_argument(
        '--check',
        type=pathlib.Path,
        metavar='RECORD',
        help="start nothing; judge an earlier run's record.json",
    )
    return parser


def _obtain(args: argparse.Namespace) -> records.Record:
    if args.check:
        return records.load(args.check)
    # Late, since it imports Nova, which takes seconds and warns at length.
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')
        from lab.faults import run

    print(f'Seed {args.seed}. Logs and record: {args.dir}', flush=True)
    try:
        if args.rolling:
            return run.with_rolling_restarts(args.dir, args.seed)
        return run.with_faults(
            args.dir,
            args.seed,
            args.faults,
            not args.stock,
            args.only,
            args.ha,
        )
    except BaseException:
        print(f'The run with seed {args.seed} did not end.', file=sys.stderr)
        raise


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    deck = plan.HA_DECK if args.ha else plan.DECK
    if odd := [name for name in args.only if not deck.get(name)]:
        parser.error(f'{odd[0]} {"excludes" if args.ha else "needs"} --ha')
    if args.ha and args.rolling:
        parser.error('--rolling excludes --ha')
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter('%(asctime)s %(message)s', '%X'))
    progress = logging.getLogger('lab')
    progress.addHandler(handler)
    progress.setLevel(logging.INFO)
    progress.propagate = False
    logging.getLogger('oslo.messaging').setLevel(logging.ERROR)
    try:
        record = _obtain(args)
    except LabError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception:
        # Python's own status, 1, would pass for a violation.
        progress.exception('Unexpected error')
        return 2
    judged = verdict.check(record.snapshots, record.history)
    print(report.text(record, judged))
    return 1 if judged.violations else 0


if __name__ == '__main__':
    sys.exit(main())
