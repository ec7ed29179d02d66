"""A private MariaDB server."""

from __future__ import annotations

import hashlib
import os
import shutil

import pymysql

from lab.processes import Command
from lab.site import USER
from lab.site import Site
from lab.spec import LOOPBACK

# The lab's own account, as opposed to the services'.
_ADMIN = 'lab-admin'

TUNING = [
    '--character-set-server=utf8mb3',
    '--max-connections=2000',
    '--skip-name-resolve',
    # A small data directory is quick to copy.
    '--innodb-file-per-table=0',
    '--innodb-autoextend-increment=8',
    '--innodb-log-file-size=32M',
    '--innodb-buffer-pool-size=512M',
    # Commits survive a killed server, though not a crashed machine.
    '--innodb-flush-log-at-trx-commit=2',
    '--innodb-doublewrite=0',
]


def find(name: str) -> str | None:
    # An ordinary user's PATH lacks /usr/sbin.
    return shutil.which(name) or shutil.which(name, path='/usr/sbin')


def is_installed() -> bool:
    return bool(find('mariadbd') and find('mariadb-install-db'))


def install_command(site: Site) -> Command:
    return Command(
        [
            str(find('mariadb-install-db')),
            *_common_options(site, 'mariadb'),
            '--skip-test-db',
        ]
    )


def command(
    site: Site, name: str = 'mariadb', is_node: bool = False
) -> Command:
    # Hashed, because MariaDB logs a statement of this file that fails.
    inner = hashlib.sha1(site.password.encode()).digest()
    hashed = '*' + hashlib.sha1(inner).hexdigest().upper()
    statements = [
        f"GRANT ALL ON *.* TO '{user}'@'{LOOPBACK}' "
        f"IDENTIFIED BY PASSWORD '{hashed}' WITH GRANT OPTION"
        for user in (USER, _ADMIN)
    ]
    if is_node:
        statements.insert(0, 'SET SESSION wsrep_on = OFF')
        # Or the services could write to a node that is read-only.
        statements.append(
            f"REVOKE SUPER, READ_ONLY ADMIN ON *.* FROM '{USER}'@'{LOOPBACK}'"
        )
    account = site.etc / f'{name}-account.sql'
    account.write_text(''.join(f'{each};\n' for each in statements))
    return Command(
        [
            str(find('mariadbd')),
            *_common_options(site, name),
            f'--bind-address={LOOPBACK}',
            f'--port={site.ports[name]}',
            f'--init-file={account}',
            # Relative to the data directory: a socket's path must be short.
            '--socket=mariadb.sock',
            '--pid-file=mariadb.pid',
        ]
    )


def connect(
    site: Site, database: str | None = None, name: str = 'mariadb'
) -> pymysql.Connection:
    is_proxied = site.spec.ha and name == 'mariadb'
    return pymysql.connect(
        host=LOOPBACK,
        port=site.ports[name],
        user=_ADMIN,
        password=site.password,
        database=database,
        autocommit=True,
        cursorclass=pymysql.cursors.DictCursor,
        ssl_disabled=True,
        read_timeout=120,
        init_command='SET wsrep_sync_wait = 1' if is_proxied else None,
    )


def is_ready(site: Site) -> bool:
    try:
        connect(site).close()
    except pymysql.OperationalError:
        return False
    return True


def _common_options(site: Site, name: str) -> list[str]:
    as_root = ['--user=root'] if os.geteuid() == 0 else []
    return [
        '--no-defaults',
        f'--datadir={site.data(name)}',
        # At start-up MariaDB deletes the temporary tables it finds there,
        # those of another server too.
        f'--tmpdir={site.data(f"{name}-tmp")}',
        *as_root,
        *TUNING,
    ]
