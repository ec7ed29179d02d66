"""What a lab is asked to be."""

from __future__ import annotations

from collections.abc import Sequence
import dataclasses
import os
import pathlib
import sys
from typing import Any, Mapping, NamedTuple
import urllib.parse

from lab.errors import LabError
from lab.nova_env import NovaEnv

# Section, then option, then value.
Settings = Mapping[str, Mapping[str, Any]]

LOOPBACK = '127.0.0.1'
API_SERVERS = ('gunicorn', 'uwsgi')
LAYOUTS = ('single', 'two-tier')
CONCURRENCY = ('threads', 'eventlet')


class Host(NamedTuple):
    vcpus: int
    memory_gb: int


_SIZES = [Host(8, 8)] * 10 + [Host(24, 120)] * 3 + [Host(12, 40)]
HOSTS = {f'compute-{n:02}': size for n, size in enumerate(_SIZES, 1)}


@dataclasses.dataclass(frozen=True)
class Spec:
    protected: bool = True
    api_server: str = 'gunicorn'
    layout: str = 'single'
    # Of the API, schedulers and conductors. Computes use threads if they can.
    concurrency: str = 'threads'
    # Galera and two APIs behind HAProxy, and quorum queues.
    ha: bool = False
    # Added to the configuration of every Nova service.
    settings: Settings = dataclasses.field(default_factory=dict)
    # Files written by someone else. Each is read, before the lab's own file
    # of the same name, by the services that read that one. With any of
    # these, the lab adds no protection of its own.
    config_files: Sequence[str] = ()
    # Names or kinds of the services to run; empty for all of them.
    only: Sequence[str] = ()
    # Where the API, schedulers and conductors look for placement.
    placement_url: str | None = None
    # The virtual environment that holds Nova and placement.
    nova_env: str = sys.prefix

    def __post_init__(self) -> None:
        _check_choice('API server', self.api_server, API_SERVERS)
        _check_choice('layout', self.layout, LAYOUTS)
        _check_choice('concurrency', self.concurrency, CONCURRENCY)
        for path in self.config_files:
            name = os.path.basename(path)
            _check_choice('config file name', name, self.config_names)
        if self.placement_url:
            host = urllib.parse.urlsplit(self.placement_url).hostname
            _check_choice('placement host', host, (LOOPBACK, 'localhost'))

    @property
    def nova(self) -> NovaEnv:
        return NovaEnv(pathlib.Path(self.nova_env))

    @property
    def two_tier(self) -> bool:
        return self.layout == 'two-tier'

    @property
    def cells(self) -> list[str]:
        return ['cell1', 'cell2'] if self.two_tier else ['cell1']

    @property
    def config_names(self) -> list[str]:
        cells = self.cells if self.two_tier else []
        return ['nova.conf', 'nova-cpu.conf'] + [
            f'nova_{cell}.conf' for cell in cells
        ]

    def cell_of(self, host: str) -> str:
        # Alternating gives each cell hosts of both sizes.
        return self.cells[list(HOSTS).index(host) % len(self.cells)]


def _check_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise LabError(
            f'The {what} is {value!r}; use one of: {", ".join(choices)}.'
        )
