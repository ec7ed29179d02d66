"""A private RabbitMQ server, with its own Erlang port mapper."""

from __future__ import annotations

import json
import shutil
import socket
import subprocess
from typing import Any

import amqp

from lab import processes
from lab.processes import Command
from lab.site import USER
from lab.site import Site
from lab.spec import LOOPBACK

# The rabbitmq-server on the PATH drives the system's instance instead.
_SCRIPTS = '/usr/lib/rabbitmq/bin'


def is_installed() -> bool:
    return bool(
        shutil.which('rabbitmq-server', path=_SCRIPTS) and shutil.which('epmd')
    )


def epmd_command(site: Site) -> Command:
    # Left to Erlang, epmd would be a daemon whose pid nobody knows.
    port = str(site.ports['epmd'])
    return Command(['epmd', '-address', LOOPBACK, '-port', port])


def epmd_is_ready(site: Site) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, site.ports['epmd'])) == 0


def command(site: Site) -> Command:
    home = site.data('rabbitmq')
    (home / 'definitions.json').write_text(json.dumps(_definitions(site)))
    (home / 'enabled_plugins').write_text('[].\n')
    (home / 'rabbitmq.conf').write_text(
        f'listeners.tcp.1 = {site.address("rabbitmq")}\n'
        f'load_definitions = {home}/definitions.json\n'
        'log.console.level = warning\n'
        # Each look for a queue that is not there yet would be an error.
        'log.channel.level = critical\n'
    )
    return Command([f'{_SCRIPTS}/rabbitmq-server'], _environment(site))


def control(site: Site, *arguments: str) -> Any:
    """Run rabbitmqctl and return its answer."""
    output = subprocess.check_output(
        [f'{_SCRIPTS}/rabbitmqctl', '--formatter=json', *arguments],
        env=processes.environment({'LANG': 'C.UTF-8', **_environment(site)}),
        cwd=site.directory,
        timeout=120,
    )
    return json.loads(output)


def run_script(site: Site, script: str) -> None:
    """In a shell whose rabbitmqctl is this server's."""
    env = processes.environment({'LANG': 'C.UTF-8', **_environment(site)})
    env['PATH'] = f'{_SCRIPTS}:{env["PATH"]}'
    subprocess.check_call(
        ['sh', '-ec', script], env=env, cwd=site.directory, timeout=300
    )


def connect(site: Site, cell: str | None = None) -> amqp.Connection:
    return amqp.Connection(
        site.address('rabbitmq'),
        userid=USER,
        password=site.password,
        virtual_host=site.vhost(cell),
        connect_timeout=10,
    )


def is_ready(site: Site) -> bool:
    try:
        with connect(site):
            return True
    except (OSError, amqp.AMQPError):
        return False


def consumers(site: Site, cell: str | None, queue: str) -> int:
    try:
        with connect(site, cell) as connection:
            channel = connection.channel()
            return channel.queue_declare(queue, passive=True).consumer_count
    except (OSError, amqp.AMQPError):
        return 0


def _definitions(site: Site) -> dict[str, object]:
    vhosts = sorted({site.vhost(), *map(site.vhost, site.spec.cells)})
    everything = dict.fromkeys(('configure', 'read', 'write'), '.*')
    return {
        'users': [{'name': USER, 'password': site.password, 'tags': ''}],
        'vhosts': [{'name': vhost} for vhost in vhosts],
        'permissions': [
            {'user': USER, 'vhost': vhost, **everything} for vhost in vhosts
        ],
    }


def _environment(site: Site) -> dict[str, str]:
    home = site.data('rabbitmq')
    return {
        'HOME': str(home),
        'ERL_EPMD_ADDRESS': LOOPBACK,
        'ERL_EPMD_PORT': str(site.ports['epmd']),
        # These reach RabbitMQ's helper nodes too. Erlang's schedulers
        # spin while idle unless told not to.
        'ERL_AFLAGS': (
            '-start_epmd false '
            '-kernel inet_dist_use_interface {127,0,0,1} '
            '+S 2:2 +sbwt none +sbwtdcpu none +sbwtdio none'
        ),
        'RABBITMQ_NODENAME': 'lab@localhost',
        'RABBITMQ_DIST_PORT': str(site.ports['erlang']),
        'RABBITMQ_CONFIG_FILE': str(home / 'rabbitmq.conf'),
        'RABBITMQ_ENABLED_PLUGINS_FILE': str(home / 'enabled_plugins'),
        'RABBITMQ_MNESIA_BASE': str(home / 'mnesia'),
        'RABBITMQ_LOG_BASE': str(home),
        'RABBITMQ_LOGS': '-',
        # None of these exists: they hide the system's files.
        'RABBITMQ_CONF_ENV_FILE': str(home / 'rabbitmq-env.conf'),
        'RABBITMQ_CONFIG_FILES': str(home / 'conf.d'),
        'RABBITMQ_ADVANCED_CONFIG_FILE': str(home / 'advanced.config'),
    }
