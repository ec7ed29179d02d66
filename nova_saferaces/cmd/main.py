"""The nova-saferaces command."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import metadata
import sys

from cliff import app
from cliff import commandmanager

from nova_saferaces.cmd import nova_conf


class _App(app.App):
    def initialize_app(self, argv: Sequence[str]) -> None:
        # With no command, cliff would open an interactive prompt.
        if not argv:
            self.options.deferred_help = True


def main(argv: Sequence[str] | None = None) -> int:
    shell = _App(
        description='Check and maintain the nova-saferaces plugin.',
        version=metadata.version('nova-saferaces'),
        command_manager=commandmanager.CommandManager(
            'nova_saferaces.commands'
        ),
        deferred_help=True,
    )
    # As in nova-manage, these may also come before the subcommand.
    nova_conf.add_config_options(shell.parser)
    return shell.run(list(sys.argv[1:] if argv is None else argv))
