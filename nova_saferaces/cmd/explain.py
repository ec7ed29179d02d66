"""nova-saferaces explain."""

from __future__ import annotations

import argparse

from nova_saferaces import errors
from nova_saferaces.cmd import base
from nova_saferaces.cmd import simulating


class Explain(simulating.Simulating):
    """Show what was decided for a server, and what would be now.

    Exits 0 if a host could take the server, 1 if none could, and 2 if it
    could not tell. With --host, that host alone counts. Where only the record
    is shown, it exits by the last decision.
    """

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            'server', help="the server's UUID or name, or a request ID"
        )
        only = parser.add_mutually_exclusive_group()
        only.add_argument(
            '--recorded',
            action='store_true',
            help='show only what was recorded',
        )
        only.add_argument(
            '--host', help='say why this compute host or node is out'
        )
        parser.add_argument(
            '--top',
            type=base.positive,
            default=5,
            metavar='N',
            help='how many of the best hosts to show (default: %(default)s)',
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> base.Table:
        from nova_saferaces import error_messages
        from nova_saferaces.tools.explain import account
        from nova_saferaces.tools.explain import history

        context = self.prepare_to_simulate()
        given, server = parsed_args.server, None
        if request_id := history.as_request_id(given):
            if parsed_args.host:
                raise errors.Failure('--host needs a server, not a request')
            found = history.records(request_id=request_id)
        else:
            server = history.as_uuid(given) or history.server_named(
                self.cells, given
            )
            found = history.records(instance_uuid=server)
        rows = list(history.rows(found, parsed_args.top))
        self.found = not history.was_placed(found)
        if server and not parsed_args.recorded:
            try:
                with self.simulating():
                    story = account.Account(
                        context, self.cells, server, parsed_args.host
                    )
                    rows = list(story.rows(parsed_args.top, rows))
                self.found = not story.has_host
                if story.gaps:
                    self.partial('; '.join(story.gaps))
            except Exception as error:
                if not rows:
                    raise
                if parsed_args.host or not isinstance(
                    error, errors.NoSuchServer
                ):
                    self.partial(error_messages.describe(error))
        elif not rows:
            raise errors.Failure(f'nothing is recorded of {given}')
        return [name.title() for name in account.Row._fields], rows
