"""The nova-saferaces command."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import metadata
import sys

from cliff import app
from cliff import commandmanager

from nova_saferaces.cmd import nova_conf


def main(argv: Sequence[str] | None = None) -> int:
    shell = app.App(
        description='Check and maintain the nova-saferaces plugin.',
        version=metadata.version('nova-saferaces'),
        command_manager=commandmanager.CommandManager(
            'nova_saferaces.commands'
        ),
        deferred_help=True,
    )
    # nova-manage takes them before the subcommand.
    nova_conf.add_config_options(shell.parser)
    arguments = list(sys.argv[1:] if argv is None else argv)
    # With no arguments cliff would open an interactive prompt.
    return shell.run(arguments or ['--help'])
