"""HAProxy in front of the Galera nodes and the APIs."""

from __future__ import annotations

import csv
import os
import socket

from lab import mariadb
from lab.processes import Command
from lab.site import APIS
from lab.site import NODES
from lab.site import Site

#: Where connections to the database go: to the first node that is up, to all
#: in turn, or to the first through whatever listens on `mariadb-distant`.
ROUTES = ('writer', 'spread', 'distant')

_CHECK = 'check inter 500 fall 2 rise 4 on-marked-down shutdown-sessions'


def is_installed() -> bool:
    return bool(mariadb.find('haproxy'))


def command(site: Site) -> Command:
    def servers(names: tuple[str, ...], options: str) -> list[str]:
        return [f'server {n} {site.address(n)} {options}' for n in names]

    lines = [
        'global',
        'maxconn 2000',
        'nbthread 1',
        'stats socket unix@run/haproxy.sock level admin',
        f'set-var proc.route str({ROUTES[0]})',
        'defaults',
        'timeout connect 5s',
        'timeout client 1h',
        'timeout server 1h',
        'option redispatch',
        'frontend database',
        f'bind {site.address("mariadb")}',
        'use_backend %[var(proc.route)]',
        'listen writer',
        f'bind {site.address("mariadb-writer")}',
        # As in kolla-ansible: a node that is back takes new connections.
        *servers(NODES[:1], _CHECK),
        *servers(NODES[1:], f'{_CHECK} backup'),
        'backend spread',
        'balance roundrobin',
        *servers(NODES, _CHECK),
        'backend distant',
        *servers(('mariadb-distant',), ''),
        'listen api',
        f'bind {site.address("api")}',
        'balance roundrobin',
        *servers(APIS, 'check inter 500 fall 1 rise 1'),
    ]
    path = site.etc / 'haproxy.cfg'
    path.write_text('\n'.join(lines) + '\n')
    return Command([str(mariadb.find('haproxy')), '-db', '-f', str(path)])


def is_ready(site: Site) -> bool:
    try:
        return bool(servers(site, 'writer'))
    except OSError:
        return False


def servers(site: Site, backend: str) -> dict[str, dict[str, str]]:
    """HAProxy's statistics of each."""
    rows = csv.DictReader(tell(site, 'show stat -1 4 -1').splitlines())
    return {row['svname']: row for row in rows if row['# pxname'] == backend}


def writer(site: Site) -> str:
    """The node that gets new connections on the `writer` route."""
    nodes = servers(site, 'writer')
    return next((n for n in NODES if 'UP' in nodes[n]['status']), NODES[0])


def reroute(site: Site, route: str) -> None:
    """Also cuts the open connections, or the services' pools would stay."""
    tell(site, f'experimental-mode on; set var proc.route str({route})')
    for backend in set(ROUTES) - {route}:
        for name in servers(site, backend):
            tell(site, f'shutdown sessions server {backend}/{name}')


def tell(site: Site, order: str) -> str:
    # Through a descriptor, since a socket's path must be short.
    directory = os.open(site.directory / 'run', os.O_RDONLY)
    try:
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(f'/proc/self/fd/{directory}/haproxy.sock')
            control.sendall(f'{order}\n'.encode())
            with control.makefile() as answer:
                return answer.read()
    finally:
        os.close(directory)
