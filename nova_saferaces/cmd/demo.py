"""nova-saferaces demo."""

from __future__ import annotations

import argparse
from importlib import metadata
import signal

from cliff import command

from nova_saferaces import errors
from nova_saferaces.cmd import base


class Demo(command.Command):
    """Run races on stock and on protected Nova.

    Nova and placement run in process, on SQLite, with fake hosts. Exits 0 if
    every protected run held, 1 if one did not, and 2 if the demo could not
    run or a run gave no answer.
    """

    def take_action(self, parsed_args: argparse.Namespace) -> int:
        from nova_saferaces.probes import runner
        from nova_saferaces.tools.demo import compare

        missing = compare.missing_packages()
        if missing:
            self._say(
                f'The demo needs {", ".join(missing)}. Install the demo '
                f"extra, with pip install 'nova-saferaces[demo]', in an "
                f'environment apart from your Nova services.'
            )
            return base.UNSURE
        self._say(
            f'Running Nova {metadata.version("nova")} and placement twice: '
            f'stock, and protected.'
        )
        # Make SIGTERM unwind too, so that it ends both halves.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            pairs = compare.run(self._say)
        except (errors.Failure, KeyboardInterrupt) as error:
            self._say(str(error) or 'Interrupted.')
            return base.UNSURE
        finally:
            signal.signal(signal.SIGTERM, previous)
        print(f'\n{compare.render(pairs)}', file=self.app.stdout)
        verdicts = [ours.verdict for _, ours in pairs]
        if unknown := verdicts.count(runner.UNKNOWN):
            self._say(
                f'{unknown} of {len(pairs)} protected runs gave no answer, as '
                f'on a machine that is too busy. That is no verdict on the '
                f'plugin; run the demo again.'
            )
        if failed := verdicts.count(runner.RACE):
            self._say(f'{failed} of {len(pairs)} protected runs failed.')
            return base.FOUND
        return base.UNSURE if unknown else base.FINE

    def _say(self, text: str) -> None:
        # One write, as both halves report through here.
        self.app.stderr.write(f'{text}\n')
        self.app.stderr.flush()
