"""Which services a lab has."""

from __future__ import annotations

from typing import NamedTuple

from lab import site
from lab.errors import LabError
from lab.spec import HOSTS
from lab.spec import Spec

# The kinds that the plugin protects.
CONTROL_KINDS = ('api', 'scheduler', 'conductor')
NOVA_KINDS = (*CONTROL_KINDS, 'compute')

_NEEDS = {
    'mariadb': ['haproxy'],
    'rabbitmq': ['epmd'],
    'keystone': ['mariadb'],
    'glance': ['keystone'],
    'neutron': ['keystone'],
    'placement': ['mariadb'],
    'api': ['keystone', 'placement', 'rabbitmq'],
    'scheduler': ['placement', 'rabbitmq'],
    'conductor': ['placement', 'rabbitmq'],
    'compute': ['conductor'],
}


class Service(NamedTuple):
    # For a scheduler, conductor or compute, also its [DEFAULT] host.
    name: str
    kind: str
    workers: int = 1
    # Set for computes, and for the conductors of a two-tier lab's cells.
    cell: str | None = None


def of(spec: Spec) -> dict[str, Service]:
    """The services that `spec` asks for, and those that they need."""
    services = _everything(spec)
    known = {word for s in services for word in (s.name, s.kind)}
    wanted = set(spec.only or known)
    if unknown := wanted - known:
        raise LabError(f'No such service: {", ".join(sorted(unknown))}.')
    # A service needs only earlier ones, so one pass backwards finds all.
    chosen = []
    for service in reversed(services):
        if wanted & {service.name, service.kind}:
            chosen.append(service)
            wanted.update(_NEEDS.get(service.kind, ()))
    return {service.name: service for service in reversed(chosen)}


def _everything(spec: Spec) -> list[Service]:
    databases = [Service('mariadb', 'mariadb')]
    apis = [Service('api', 'api', workers=4)]
    if spec.ha:
        nodes = (Service(name, 'mariadb') for name in site.NODES)
        databases = [Service('haproxy', 'haproxy'), *nodes]
        apis = [Service(name, 'api', workers=2) for name in site.APIS]
    singles = ('epmd', 'rabbitmq', 'keystone', 'glance', 'neutron')
    return [
        *databases,
        *(Service(name, name) for name in singles),
        Service('placement', 'placement', workers=2),
        *apis,
        *(Service(f'scheduler-{n}', 'scheduler', 2) for n in (1, 2)),
        *(Service(f'conductor-{n}', 'conductor', 2) for n in (1, 2)),
        *(
            Service(f'conductor-{cell}', 'conductor', 2, cell)
            for cell in (spec.cells if spec.two_tier else ())
        ),
        *(Service(host, 'compute', cell=spec.cell_of(host)) for host in HOSTS),
    ]
