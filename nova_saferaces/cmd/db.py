"""nova-saferaces db sync."""

from __future__ import annotations

import argparse
from typing import Any

from cliff import command


class Sync(command.Command):
    """Create or upgrade the plugin's tables in Nova's API database."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        for flag, what in (('file', 'a nova.conf'), ('dir', 'a conf.d')):
            parser.add_argument(
                f'--config-{flag}',
                metavar='PATH',
                # One list, since later files override earlier ones.
                dest='config',
                action='append',
                default=[],
                type=f'--config-{flag}={{}}'.format,
                help=f'{what}, as for nova-manage; may be repeated',
            )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> int:
        from nova import config
        from oslo_config import cfg
        from oslo_db import exception as db_exc
        import sqlalchemy as sa

        from nova_saferaces import conf
        from nova_saferaces.db import schema

        try:
            conf.register(cfg.CONF)
            # A person is waiting; a service would retry for minutes.
            cfg.CONF.set_override('max_retries', 0, group='api_database')
            config.parse_args(
                ['nova-saferaces', *parsed_args.config], init_rpc=False
            )
            schema.ensure()
            version = schema.version()
        except (
            cfg.Error,
            schema.NotReady,
            db_exc.DBError,
            sa.exc.SQLAlchemyError,
        ) as error:
            cause = str(error).splitlines()[0]
            self.app.stderr.write(f'nova-saferaces: {cause}\n')
            return 1
        self.app.stdout.write(f'The tables are at version {version}.\n')
        return 0
