"""Takes a lab down if its owner dies, by kill -9 too."""

from __future__ import annotations

import pathlib
import subprocess
import sys

from lab import processes


class Watchdog:
    def __init__(self, directory: pathlib.Path) -> None:
        self._process = subprocess.Popen(
            [
                sys.executable,
                '-c',
                'from lab import watchdog; watchdog.main()',
                str(directory),
            ],
            env=processes.environment({}),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            # Out of reach of the Ctrl-C that ends the owner.
            start_new_session=True,
        )

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()


def main() -> None:
    # Returns when the kernel closes the owner's end of the pipe.
    sys.stdin.read()
    processes.kill_all(pathlib.Path(sys.argv[1]))
