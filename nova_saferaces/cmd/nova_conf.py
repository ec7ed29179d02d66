"""Reads nova.conf as nova-manage does, or says why Nova cannot."""

from __future__ import annotations

import argparse
import codecs
from collections.abc import Sequence
import os
import pathlib
import re
from typing import TYPE_CHECKING

from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.compat import releases

if TYPE_CHECKING:
    from sqlalchemy.engine import Dialect

# Seconds to wait for a silent database: as long as Nova waits for a cell.
_DATABASE_SILENCE = 60


def add_config_options(parser: argparse.ArgumentParser) -> None:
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


def load_config(arguments: Sequence[str]) -> None:
    """Read nova.conf, and make Nova's objects and databases usable."""
    from nova import config
    from nova import objects
    import oslo_messaging as messaging
    import sqlalchemy as sa

    from nova_saferaces.db import galera

    conf.register(cfg.CONF)
    # The queue manager would give us a running service's reply queue. The
    # driver reads the option as it registers it, too early for an override.
    os.environ['OS_OSLO_MESSAGING_RABBIT__USE_QUEUE_MANAGER'] = 'false'
    releases.keep_concurrency_mode()
    for group in ('api_database', 'database'):
        # A person is waiting; a service would retry for minutes.
        cfg.CONF.set_override('max_retries', 0, group=group)
    sa.event.listen(sa.engine.Engine, 'do_connect', _limit_silence)
    sa.event.listen(sa.pool.Pool, 'checkout', galera.on_checkout)
    objects.register_all()
    # Registers transport_url, from which cells' URLs are filled in.
    messaging.TransportURL.parse(cfg.CONF, 'fake:/')
    try:
        config.parse_args(['nova-saferaces', *arguments], init_rpc=False)
    except cfg.ConfigFileParseError as error:
        raise errors.Failure(_parse_failure(error)) from None
    except UnicodeDecodeError as error:
        raise errors.Failure(
            f'Nova cannot read {_undecodable(arguments)} as {error.encoding}; '
            f'save it as UTF-8, and run in a UTF-8 locale'
        ) from None


def _limit_silence(
    dialect: Dialect, record: object, args: object, options: dict[str, object]
) -> None:
    if dialect.driver in ('pymysql', 'mysqldb'):
        options.setdefault('read_timeout', _DATABASE_SILENCE)


def _undecodable(arguments: Sequence[str]) -> str:
    for argument in arguments:
        given = pathlib.Path(argument.partition('=')[2]).expanduser()
        for path in sorted(given.glob('*.conf')) or [given]:
            try:
                path.read_text()
            except UnicodeDecodeError:
                return str(path)
            except OSError:
                continue
    return 'a configuration file'


def _parse_failure(error: cfg.ConfigFileParseError) -> str:
    path = pathlib.Path(error.config_file)
    if path.read_bytes().startswith(codecs.BOM_UTF8):
        cause = 'it starts with a byte order mark; save it without one'
    else:
        # Without the line itself, which may hold a password.
        found = re.search(
            r'at (?:.*:|line )(\d+), (.*?)(: [\'"]|: None|$)', str(error)
        )
        cause = f'line {found[1]}: {found[2]}' if found else 'bad syntax'
    return f'Nova cannot parse {path}: {cause}'
