"""The command behind tools/lab."""

from __future__ import annotations

import argparse
import collections
import logging
import signal
import sys
import time
import warnings

import prettytable

from lab import services
from lab import spec
from lab.cloud import Lab
from lab.errors import LabError
from lab.site import CHECKOUT
from lab.site import program


def up(args: argparse.Namespace) -> int:
    settings: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for section, option, value in args.set:
        settings[section][option] = value
    wanted = spec.Spec(
        protected=not args.stock,
        api_server=args.api_server,
        layout=args.layout,
        concurrency=args.concurrency,
        ha=args.ha,
        settings=dict(settings),
        config_files=args.config_file,
        only=args.only,
        placement_url=args.placement_url,
        nova_env=args.nova_env,
    )
    started = time.monotonic()
    lab = Lab.create(args.dir, wanted)
    lab.up()
    print(f'The lab came up in {time.monotonic() - started:.0f} s.')
    print(f'Its logs are in {lab.directory / "log"}.')
    if lab.names('api'):
        print(
            'To use it:\n'
            f'  export OS_CLIENT_CONFIG_FILE={lab.clouds_yaml}\n'
            f'  export OS_CLOUD={lab.cloud_name}\n'
            f'  {program("openstack")} hypervisor list'
        )
    return 0


def down(args: argparse.Namespace) -> int:
    Lab.attach(args.dir).down()
    print('The lab is down.')
    return 0


def stop(args: argparse.Namespace) -> int:
    lab = Lab.attach(args.dir)
    lab.stop(*_named(lab, args.services), grace=60)
    return 0


def restart(args: argparse.Namespace) -> int:
    lab = Lab.attach(args.dir)
    lab.restart(*_named(lab, args.services), grace=60)
    return 0


def reload(args: argparse.Namespace) -> int:
    lab = Lab.attach(args.dir)
    for name in _named(lab, args.services):
        lab.signal(name, signal.SIGHUP, workers=False)
    return 0


def _named(lab: Lab, words: list[str]) -> list[str]:
    return [name for word in words for name in lab.names(word) or [word]]


def status(args: argparse.Namespace) -> int:
    lab = Lab.attach(args.dir)
    table = prettytable.PrettyTable(
        ['Service', 'State', 'Mode', 'Address', 'Pids'], align='l'
    )
    ready = {name: lab.is_ready(name) for name in lab.services}
    for name, service in lab.services.items():
        pids = lab.pids(name)
        state = 'up' if ready[name] else 'not ready' if pids else 'down'
        mode = ''
        if service.kind in services.CONTROL_KINDS:
            mode = 'protected' if lab.is_protected(name) else 'stock'
        address = lab.site.address(name) if name in lab.site.ports else ''
        table.add_row([name, state, mode, address, ' '.join(map(str, pids))])
    print(table)
    return 0 if all(ready.values()) else 1


def trials(args: argparse.Namespace) -> int:
    # Only this command needs Nova itself, which is slow to import and whose
    # libraries warn of their deprecations.
    warnings.simplefilter('ignore')
    logging.getLogger('oslo.messaging').setLevel(logging.ERROR)
    from lab.trials import tally

    results = tally.run(Lab.attach(args.dir), args.names, args.trials)
    print(tally.as_json(results) if args.json else tally.as_table(results))
    return tally.exit_status(results)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f'not a positive number: {text}')
    return int(text)


def _setting(text: str) -> tuple[str, str, str]:
    name, equals, value = text.partition('=')
    section, _, option = name.rpartition('.')
    if not (equals and option):
        raise argparse.ArgumentTypeError('expected [SECTION.]OPTION=VALUE')
    return section or 'DEFAULT', option, value


def _add_up_options(parser: argparse.ArgumentParser) -> None:
    protection = parser.add_mutually_exclusive_group()
    protection.add_argument(
        '--stock', action='store_true', help='leave the plugin off'
    )
    protection.add_argument(
        '--config-file',
        action='append',
        default=[],
        metavar='FILE',
        help='a nova.conf, nova_cellN.conf or nova-cpu.conf to read before '
        "the lab's own; only these files can then turn the plugin on",
    )
    for flag, choices in (
        ('--api-server', spec.API_SERVERS),
        ('--layout', spec.LAYOUTS),
        ('--concurrency', spec.CONCURRENCY),
    ):
        parser.add_argument(
            flag,
            choices=choices,
            default=choices[0],
            help='default: %(default)s',
        )
    parser.add_argument(
        '--ha',
        action='store_true',
        help='three Galera nodes and two APIs behind HAProxy, and quorum '
        'queues',
    )
    parser.add_argument(
        '--set',
        action='append',
        default=[],
        type=_setting,
        metavar='[SECTION.]OPTION=VALUE',
        help="a setting for all of Nova's services",
    )
    parser.add_argument(
        '--only',
        nargs='+',
        default=[],
        metavar='SERVICE',
        help='start only these services or kinds, and what they need',
    )
    parser.add_argument(
        '--placement-url',
        metavar='URL',
        help="a proxy through which Nova's control services reach placement",
    )
    parser.add_argument(
        '--nova-env',
        default=sys.prefix,
        metavar='DIR',
        help='a virtual environment from which to run Nova and placement '
        "(default: the lab's own)",
    )


def _add_trials_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'names',
        nargs='*',
        metavar='RACE',
        help='scenarios or probes (default: all but the very large ones)',
    )
    parser.add_argument(
        '--trials',
        type=_positive,
        default=3,
        metavar='N',
        help='times to run each (default: %(default)s)',
    )
    parser.add_argument(
        '--json', action='store_true', help='print JSON instead of a table'
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog='tools/lab', description='A private OpenStack cloud on loopback.'
    )
    subparsers = parser.add_subparsers(required=True, dest='command')
    commands = {}
    for run, summary in (
        (up, 'start a new lab and leave it running'),
        (down, 'end all of its processes'),
        (status, 'list its services; exit 1 unless all are up'),
        (stop, 'stop some services'),
        (restart, 'start some services, stopping them first if need be'),
        (reload, 'send some services SIGHUP'),
        (trials, 'run races on it and count the wrong outcomes'),
    ):
        command = subparsers.add_parser(run.__name__, help=summary)
        command.set_defaults(run=run)
        command.add_argument(
            '--dir',
            default=CHECKOUT / '.lab',
            help="the lab's directory (default: .lab in the checkout)",
        )
        commands[run] = command
    for run in stop, restart, reload:
        commands[run].add_argument(
            'services', nargs='+', metavar='SERVICE', help='a name or a kind'
        )
    _add_up_options(commands[up])
    _add_trials_options(commands[trials])
    return parser


def main() -> int:
    args = _parser().parse_args()
    progress = logging.getLogger('lab')
    progress.addHandler(logging.StreamHandler())
    progress.setLevel(logging.INFO)
    try:
        return args.run(args)
    except LabError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print('Interrupted.', file=sys.stderr)
        return 130


if __name__ == '__main__':
    sys.exit(main())
