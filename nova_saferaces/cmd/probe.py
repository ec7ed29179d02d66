"""nova-saferaces probe."""

from __future__ import annotations

import argparse
import contextlib
import logging
import signal

from cliff import command

from nova_saferaces.cmd import base
from nova_saferaces.probes import errors

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Probe(command.Command):
    """Check a cloud for scheduling races, through its public APIs.

    Exits 0 if every probe held, 1 if a race was seen, and 2 if it could not
    tell. Needs an administrator's login.
    """

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        from nova_saferaces.probes import catalog
        from nova_saferaces.probes import environment
        from nova_saferaces.probes import hosts

        parser = super().get_parser(prog_name)
        parser.add_argument(
            '--os-cloud',
            metavar='NAME',
            help='entry of clouds.yaml (default: OS_CLOUD, or OS_* variables)',
        )
        parser.add_argument(
            '--probe',
            action='append',
            choices=list(catalog.PROBES),
            metavar='NAME',
            help=f'probe to run; repeatable (default: all but beyond-limit): '
            f'{", ".join(catalog.PROBES)}',
        )
        parser.add_argument(
            '--host',
            action='append',
            default=[],
            metavar='NAME',
            help=f'compute host to use; repeatable (default: the '
            f'{hosts.DEFAULT_HOST_COUNT} with the fewest servers)',
        )
        parser.add_argument(
            '--image',
            help='name or ID of the image to boot (default: the smallest '
            'public one)',
        )
        parser.add_argument(
            '--trials',
            type=_positive,
            default=3,
            metavar='N',
            help='times to run each probe (default: %(default)s)',
        )
        parser.add_argument(
            '--timeout',
            type=_positive,
            default=environment.DEFAULT_TIMEOUT,
            metavar='SECONDS',
            help='longest wait for servers to build or go '
            '(default: %(default)s)',
        )
        parser.add_argument(
            '--placement-limit',
            type=_positive,
            default=environment.DEFAULT_PLACEMENT_LIMIT,
            metavar='N',
            help="the cloud's [scheduler] max_placement_results, for "
            'beyond-limit (default: %(default)s)',
        )
        parser.add_argument(
            '--format',
            choices=['table', 'json'],
            default='table',
            help='form of the results (default: %(default)s)',
        )
        parser.add_argument(
            '--yes', action='store_true', help='do not ask before starting'
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> int:
        # Their warnings repeat our one line, and their debug output holds
        # whole requests.
        for library in ('keystoneauth', 'openstack', 'urllib3'):
            logging.getLogger(library).setLevel(logging.ERROR)
        try:
            return self._probe(parsed_args)
        except errors.CannotTell as error:
            self._say(f'Could not tell: {error}')
        except KeyboardInterrupt:
            self._say('Interrupted; nothing was created.')
        except Exception as error:
            # Left to cliff this would exit 1, which means a race was seen.
            logging.getLogger(__name__).debug('Probe failed', exc_info=True)
            self._say(
                f'Could not tell: {type(error).__name__}: '
                f'{errors.first_line(error)}'
            )
        return base.UNSURE

    def _probe(self, args: argparse.Namespace) -> int:
        from nova_saferaces.probes import catalog
        from nova_saferaces.probes import cloud
        from nova_saferaces.probes import environment
        from nova_saferaces.probes import runner

        names = list(dict.fromkeys(args.probe or catalog.DEFAULT))
        env = environment.Environment(
            cloud.connect(args.os_cloud),
            hosts=args.host,
            image=args.image,
            timeout=args.timeout,
            placement_limit=args.placement_limit,
            progress=self._say,
        )
        self._say(runner.plan(env, names, args.trials))
        if not args.yes and not self._confirmed():
            self._say('Nothing was created. To go ahead unasked, pass --yes.')
            return base.UNSURE

        def stop(*_: object) -> None:
            env.cleanup.interrupted = True
            self._say('Stopping, and removing what was created...')

        try:
            with contextlib.ExitStack() as undo:
                for number in STOP_SIGNALS:
                    # A signal that is ignored, as under nohup, stays so.
                    if signal.getsignal(number) != signal.SIG_IGN:
                        previous = signal.signal(number, stop)
                        undo.callback(signal.signal, number, previous)
                report = runner.run_on(env, names, args.trials)
        finally:
            for what, why in env.cleanup.leftovers.items():
                self._say(f'LEFT BEHIND: {what}: {why}')
        render = report.as_json if args.format == 'json' else report.as_table
        print(render(), file=self.app.stdout)

        verdicts = {result.verdict for result in report.results.values()}
        if runner.RACE in verdicts:
            return base.FOUND
        if runner.UNKNOWN in verdicts or report.leftovers:
            return base.UNSURE
        return base.FINE

    def _confirmed(self) -> bool:
        print('Go ahead? [y/N] ', end='', file=self.app.stderr, flush=True)
        return self.app.stdin.readline().strip().lower() in ('y', 'yes')

    def _say(self, text: str) -> None:
        # Neither a closed terminal nor a signal handler that interrupts a
        # print may get in the way of clean-up.
        with contextlib.suppress(OSError, RuntimeError):
            print(text, file=self.app.stderr, flush=True)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f'not a positive number: {text}')
    return int(text)
