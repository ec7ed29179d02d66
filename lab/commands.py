"""How each kind of service is started, and how to tell that it serves."""

from __future__ import annotations

from collections.abc import Sequence
import http.client

from lab import galera
from lab import haproxy
from lab import mariadb
from lab import nova_config
from lab import rabbitmq
from lab.launch import Launch
from lab.processes import Command
from lab.services import Service
from lab.site import CHECKOUT
from lab.site import NODES
from lab.site import Site
from lab.site import program

_THREADS = 8
_BACKLOG = 1024
_FEWER_COLLECTIONS = {'PYTHONPATH': f'{CHECKOUT}:{CHECKOUT / "lab/startup"}'}
# Nova first, because it chooses between threads and eventlet.
_LAUNCH_COMPUTES = 'import nova.cmd.compute, lab.computes; lab.computes.main()'


def command(site: Site, service: Service) -> Command:
    launch = Launch.of(site, service.name)
    return launch.apply(_command(launch.site_for(site), service))


def _command(site: Site, service: Service) -> Command:
    if service.kind == 'haproxy':
        return haproxy.command(site)
    if service.name in NODES:
        return galera.command(site, service.name)
    if service.kind == 'mariadb':
        return mariadb.command(site)
    if service.kind == 'epmd':
        return rabbitmq.epmd_command(site)
    if service.kind == 'rabbitmq':
        return rabbitmq.command(site)
    if service.kind == 'api':
        return _nova_api(site, service)
    if service.kind in ('scheduler', 'conductor'):
        binary = site.spec.nova.program(f'nova-{service.kind}')
        arguments = nova_config.arguments(site, service)
        # Schedulers are what is compared, so they stay as they come.
        env = {} if service.kind == 'scheduler' else _FEWER_COLLECTIONS
        return Command([binary, *arguments], env)
    application = f'{service.kind}.wsgi.api:application'
    if service.kind == 'placement':
        # Older releases have no such module.
        application = 'placement.wsgi:init_application()'
    return Command(
        _gunicorn(site, service, application, _THREADS),
        {
            **_FEWER_COLLECTIONS,
            f'OS_{service.kind.upper()}_CONFIG_DIR': str(site.etc),
            'OS_NEUTRON_CONFIG_FILES': 'neutron.conf',
        },
    )


def compute_launcher(site: Site, computes: Sequence[Service]) -> Command:
    names = [service.name for service in computes]
    nova = site.spec.nova
    python = nova.program('python')
    return Command(
        [python, '-c', _LAUNCH_COMPUTES, str(site.directory), *names],
        {
            **_FEWER_COLLECTIONS,
            'OS_NOVA_DISABLE_EVENTLET_PATCHING': str(nova.has_threads).lower(),
        },
    )


def is_ready(site: Site, service: Service) -> bool:
    if service.kind == 'haproxy':
        return haproxy.is_ready(site)
    if service.name in NODES:
        return galera.is_ready(site, service.name)
    if service.kind == 'mariadb':
        return mariadb.is_ready(site)
    if service.kind == 'epmd':
        return rabbitmq.epmd_is_ready(site)
    if service.kind == 'rabbitmq':
        return rabbitmq.is_ready(site)
    if service.kind in ('scheduler', 'conductor', 'compute'):
        # A worker listens on its host's queue once it has started up.
        queue = f'{service.kind}.{service.name}'
        return rabbitmq.consumers(site, service.cell, queue) >= service.workers
    return _answers_http(site, service)


def _answers_http(site: Site, service: Service) -> bool:
    connection = http.client.HTTPConnection(
        site.address(service.name), timeout=5
    )
    try:
        connection.request('GET', '/')
        return connection.getresponse().status < 500
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _nova_api(site: Site, service: Service) -> Command:
    files = [site.spec.nova.paste_config]
    files += nova_config.files(site, service)
    native = site.spec.concurrency == 'threads'
    # A process that eventlet has patched cannot serve from native threads.
    threads = _THREADS if native else 1
    server = _uwsgi if site.spec.api_server == 'uwsgi' else _gunicorn
    return Command(
        server(site, service, site.spec.nova.api_application, threads),
        {
            **_FEWER_COLLECTIONS,
            # The API chooses before it reads its files.
            'OS_NOVA_DISABLE_EVENTLET_PATCHING': str(native).lower(),
            'OS_NOVA_CONFIG_FILES': ';'.join(map(str, files)),
        },
    )


def _gunicorn(
    site: Site, service: Service, application: str, threads: int
) -> list[str]:
    is_novas = service.kind in ('api', 'placement')
    return [
        (site.spec.nova.program if is_novas else program)('gunicorn'),
        '--config=python:lab.gunicorn_hooks',
        f'--bind={site.address(service.name)}',
        f'--workers={service.workers}',
        f'--threads={threads}',
        f'--backlog={_BACKLOG}',
        f'--name={service.name}',
        '--no-control-socket',
        # A worker that is slow, or was stopped on purpose, is left alone.
        '--timeout=0',
        # No client then finds that its idle connection was just closed.
        '--keep-alive=0',
        application,
    ]


def _uwsgi(
    site: Site, service: Service, application: str, threads: int
) -> list[str]:
    return [
        site.spec.nova.program('uwsgi'),
        f'--http-socket={site.address(service.name)}',
        f'--module={application}',
        f'--virtualenv={site.spec.nova.prefix}',
        f'--processes={service.workers}',
        f'--threads={threads}',
        f'--listen={_BACKLOG}',
        '--master',
        # As in DevStack, each worker loads Nova after the fork.
        '--lazy-apps',
        '--need-app',
        '--enable-threads',
        '--die-on-term',
        '--buffer-size=65535',
        '--add-header=Connection: close',
        '--disable-logging',
    ]
