"""A MariaDB data directory with every schema, built once and then copied."""

from __future__ import annotations

import fcntl
import hashlib
import importlib.metadata
import logging
import os
import pathlib
import shutil
import subprocess
import time

from lab import ini
from lab import mariadb
from lab import processes
from lab.processes import Command
from lab.processes import Tree
from lab.site import CHECKOUT
from lab.site import Site
from lab.site import program

LOG = logging.getLogger(__name__)

CACHE = CHECKOUT / '.lab-cache'

# Each database, and the command that creates its tables.
_SYNC = {
    'neutron': ['neutron-db-manage', 'upgrade', 'heads'],
    'keystone': ['keystone-manage', 'db_sync'],
    'glance': ['glance-manage', 'db', 'sync'],
    'placement': ['placement-manage', 'db', 'sync'],
    'nova_api': ['nova-manage', 'api_db', 'sync'],
    'nova_cell0': ['nova-manage', 'db', 'sync', '--local_cell'],
    'nova_cell1': ['nova-manage', 'db', 'sync', '--local_cell'],
    'nova_cell2': ['nova-manage', 'db', 'sync', '--local_cell'],
}


def install(site: Site, name: str) -> None:
    """Fill the data directory of a MariaDB that is not running."""
    data = site.data('mariadb')
    source = cached = CACHE / _fingerprint(site)
    if not cached.exists():
        LOG.info('Creating the database schemas (first start only)')
        _build(site)
        source = data
        try:
            _keep(data, cached)
        except OSError as error:
            LOG.warning('The schemas were not cached: %s', error)
    if source != site.data(name):
        shutil.copytree(source, site.data(name), dirs_exist_ok=True)


def _fingerprint(site: Site) -> str:
    server = [str(mariadb.find('mariadbd')), '--no-defaults', '--version']
    parts = [
        subprocess.check_output(server, text=True),
        repr((_SYNC, mariadb.TUNING)),
        # MariaDB's files are readable by their owner only.
        str(os.geteuid()),
        *map(importlib.metadata.version, ('glance', 'keystone', 'neutron')),
        *map(site.spec.nova.version, ('nova', 'openstack-placement')),
    ]
    return hashlib.sha256('\n'.join(parts).encode()).hexdigest()[:16]


def _build(site: Site) -> None:
    Tree(site.directory, 'mariadb-install').run(mariadb.install_command(site))
    server = Tree(site.directory, 'mariadb')
    server.spawn(mariadb.command(site))
    while not mariadb.is_ready(site):
        if not server.pids():
            raise server.failure('exited')
        time.sleep(0.2)
    with mariadb.connect(site) as connection:
        for database in _SYNC:
            connection.query(f'CREATE DATABASE {database}')
    trees = {name: Tree(site.directory, f'sync-{name}') for name in _SYNC}
    children = {
        name: tree.spawn(_sync_command(site, name))
        for name, tree in trees.items()
    }
    for name, tree in trees.items():
        tree.finish(children[name])
    processes.stop([server], grace=120)


def _sync_command(site: Site, database: str) -> Command:
    config = site.etc / 'sync' / f'{database}.conf'
    sections = ('database', 'api_database', 'placement_database')
    url = {'connection': site.database_url(database)}
    ini.write(config, dict.fromkeys(sections, url))
    binary, *arguments = _SYNC[database]
    is_novas = binary.startswith(('nova', 'placement'))
    path = (site.spec.nova.program if is_novas else program)(binary)
    return Command([path, f'--config-file={config}', *arguments])


def _keep(data: pathlib.Path, cached: pathlib.Path) -> None:
    CACHE.mkdir(exist_ok=True)
    with (CACHE / 'lock').open('w') as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not cached.exists():
            draft = CACHE / 'draft'
            shutil.rmtree(draft, ignore_errors=True)
            shutil.copytree(data, draft)
            draft.rename(cached)
