"""Three MariaDB nodes that form a Galera cluster."""

from __future__ import annotations

import os
import re
import shutil
import subprocess

import pymysql

from lab import mariadb
from lab.errors import LabError
from lab.processes import Command
from lab.site import CHECKOUT
from lab.site import NODES
from lab.site import Site
from lab.spec import LOOPBACK

_PROVIDER = '/usr/lib/galera/libgalera_smm.so'


def is_installed() -> bool:
    return os.path.exists(_PROVIDER)


def copy_first_node(site: Site) -> None:
    """It must have run, so that its data has a position, and have stopped."""
    first, *others = map(site.data, NODES)
    for copy in others:
        skip = shutil.ignore_patterns('galera.cache')
        shutil.copytree(first, copy, ignore=skip, dirs_exist_ok=True)


def command(site: Site, name: str) -> Command:
    peers = ','.join(site.address(f'{node}-gcomm') for node in NODES)
    provider = {
        'gmcast.listen_addr': f'tcp://{site.address(f"{name}-gcomm")}',
        'ist.recv_addr': site.address(f'{name}-ist'),
        'gcache.size': '128M',
        # A busy machine must not evict a node that is only slow.
        'evs.suspect_timeout': 'PT10S',
        'evs.inactive_timeout': 'PT30S',
    }
    options = ';'.join(f'{key}={value}' for key, value in provider.items())
    argv = [
        *mariadb.command(site, name, is_node=True).argv,
        '--binlog-format=ROW',
        '--innodb-autoinc-lock-mode=2',
        '--wsrep-on=ON',
        f'--wsrep-provider={_PROVIDER}',
        f'--wsrep-provider-options={options}',
        f'--wsrep-cluster-address=gcomm://{peers}',
        f'--wsrep-node-name={name}',
        f'--wsrep-node-address={LOOPBACK}',
        '--wsrep-sst-method=lab',
    ]
    state = site.data(name) / 'grastate.dat'
    if not any(_answer(site, node) for node in NODES):
        argv.append('--wsrep-new-cluster')
    if state.exists() and re.search(r'seqno: +-1', state.read_text()):
        argv.append(f'--wsrep-start-position={_last_commit(name, argv)}')
    return Command(argv, {'PATH': f'{CHECKOUT}/lab/bin:{os.environ["PATH"]}'})


def is_ready(site: Site, name: str) -> bool:
    return _answer(site, name) == 'Synced'


def _answer(site: Site, name: str) -> str | None:
    try:
        with mariadb.connect(site, name=name) as connection:
            cursor = connection.cursor()
            cursor.execute("SHOW STATUS LIKE 'wsrep_local_state_comment'")
            return str(cursor.fetchall()[0]['Value'])
    except pymysql.OperationalError:
        return None


def _last_commit(name: str, argv: list[str]) -> str:
    """Of a node that was killed, so that it is sent only what it missed."""
    done = subprocess.run(
        [*argv, '--wsrep-recover'], capture_output=True, text=True, timeout=300
    )
    if found := re.search(r'Recovered position: (\S+)', done.stderr):
        return found[1]
    raise LabError(f'{name} cannot recover: {done.stderr[-1000:]}')
