"""nova-saferaces explain."""

from __future__ import annotations

import argparse

from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.cmd import base


class Explain(base.Lister):
    """Replay a server's request now, without claiming, step by step.

    Exits 0 if a host could take the server, 1 if none could, and 2 if it
    could not tell. With --host, that host alone counts.
    """

    wrap_at = 70

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument('server', help="the server's UUID or name")
        parser.add_argument(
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
        from nova import context as nova_context

        from nova_saferaces.tools import connectivity
        from nova_saferaces.tools.explain import account

        try:
            conf.check(cfg.CONF)
            connectivity.api_database()
            connectivity.placement()
            self.progress('Replaying the request.')
            with account.never_committing():
                story = account.Account(
                    nova_context.get_admin_context(),
                    parsed_args.server,
                    parsed_args.host,
                )
                rows = list(story.rows(parsed_args.top))
        except errors.StartupRefused as refusal:
            raise errors.Failure(refusal.cause) from None
        self.found = not story.has_host
        if story.gaps:
            self.partial('; '.join(story.gaps))
        return [name.title() for name in account.Row._fields], rows
