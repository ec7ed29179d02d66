"""Where a lab lives: its directory, ports and password."""

from __future__ import annotations

import dataclasses
import json
import pathlib
import random
import secrets
import socket
import sys

from lab.errors import LabError
from lab.spec import LOOPBACK
from lab.spec import Spec

CHECKOUT = pathlib.Path(__file__).resolve().parent.parent
PREFIX = pathlib.Path(sys.prefix)
STATE_FILE = 'lab.json'
SUBDIRECTORIES = ('etc', 'log', 'run', 'data')
# The account in MariaDB and in RabbitMQ.
USER = 'lab'

_LISTENERS = (
    'mariadb',
    'epmd',
    'erlang',
    'rabbitmq',
    'keystone',
    'glance',
    'neutron',
    'placement',
    'api',
)
#: The services of a highly available lab that stand behind HAProxy.
NODES = ('mariadb-1', 'mariadb-2', 'mariadb-3')
APIS = ('api-1', 'api-2')
_HA_LISTENERS = (
    *APIS,
    *(f'{n}{use}' for n in NODES for use in ('', '-gcomm', '-ist')),
    'mariadb-writer',
    'mariadb-distant',
)
# Below the kernel's ephemeral range, where an outgoing connection could
# take the port of a server that is being restarted.
_PORTS = range(20000, 32000)


@dataclasses.dataclass(frozen=True)
class Site:
    directory: pathlib.Path
    spec: Spec
    ports: dict[str, int]
    password: str = dataclasses.field(repr=False)

    @classmethod
    def create(cls, directory: pathlib.Path, spec: Spec) -> Site:
        names = _LISTENERS + _HA_LISTENERS * spec.ha
        ports = dict(zip(names, free_ports(len(names))))
        site = cls(directory, spec, ports, secrets.token_hex(16))
        directory.mkdir(parents=True, exist_ok=True)
        # The configuration files hold the password.
        directory.chmod(0o700)
        state = {
            'spec': dataclasses.asdict(spec),
            'ports': ports,
            'password': site.password,
        }
        text = json.dumps(state, indent=2, default=str)
        (directory / STATE_FILE).write_text(text)
        for name in SUBDIRECTORIES:
            (directory / name).mkdir()
        return site

    @classmethod
    def load(cls, directory: pathlib.Path) -> Site:
        try:
            state = json.loads((directory / STATE_FILE).read_text())
        except FileNotFoundError:
            raise LabError(f'There is no lab in {directory}.') from None
        spec = Spec(**state['spec'])
        return cls(directory, spec, state['ports'], state['password'])

    @property
    def etc(self) -> pathlib.Path:
        return self.directory / 'etc'

    def data(self, name: str) -> pathlib.Path:
        path = self.directory / 'data' / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def address(self, listener: str) -> str:
        return f'{LOOPBACK}:{self.ports[listener]}'

    def url(self, service: str) -> str:
        return f'http://{self.address(service)}'

    def database_url(self, database: str) -> str:
        return (
            f'mysql+pymysql://{USER}:{self.password}@'
            f'{self.address("mariadb")}/{database}'
        )

    def vhost(self, cell: str | None = None) -> str:
        return f'nova_{cell}' if cell and self.spec.two_tier else 'nova'

    def transport_url(self, cell: str | None = None) -> str:
        return (
            f'rabbit://{USER}:{self.password}@'
            f'{self.address("rabbitmq")}/{self.vhost(cell)}'
        )


def program(name: str) -> str:
    """The path of a program in the lab's own Python environment."""
    return str(PREFIX / 'bin' / name)


def free_ports(count: int) -> list[int]:
    free = []
    # Not the module's generator: a seeded caller would pick the same ports.
    for port in random.SystemRandom().sample(_PORTS, 500):
        with socket.socket() as probe:
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
        free.append(port)
        if len(free) == count:
            return free
    raise LabError('There are not enough free ports on loopback.')
