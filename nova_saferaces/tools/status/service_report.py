"""Every API, conductor and scheduler service, and whether it is protected."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
import dataclasses
from typing import Any

from nova import context as nova_context
from nova import objects
from nova import servicegroup
from nova.db.main import models
from oslo_config import cfg
import sqlalchemy as sa

from nova_saferaces import conf
from nova_saferaces import error_messages
from nova_saferaces import threads
from nova_saferaces.cloud import cells
from nova_saferaces.coordination import service_registry
from nova_saferaces.tools.status import broker
from nova_saferaces.tools.status import leases
from nova_saferaces.tools.status import report

CONF = cfg.CONF

_SERVICES = models.Service.__table__
_KINDS = {
    'nova-osapi_compute': 'api',
    'nova-conductor': 'conductor',
    'nova-scheduler': 'scheduler',
}
_ONLY_FOR_SPEED = {'cache_hosts'}
# How many timeouts a round of pings may take in all.
_ROUND = 4


@dataclasses.dataclass
class _Service:
    kind: str
    host: str
    uuid: str | None = None
    cell: objects.CellMapping = None
    is_up: bool = True


@dataclasses.dataclass
class ServiceReport:
    main: broker.Broker
    has_tables: bool
    timeout: float
    progress: Callable[[str], None]

    def __post_init__(self) -> None:
        self._brokers: dict[str, broker.Broker] = {}

    def reconnect(self) -> None:
        for each in (self.main, *self._brokers.values()):
            each.reconnect()

    def rows(self) -> list[report.Row]:
        watch = leases.ApiWatch() if self.has_tables else None
        found, silent_cells = self._read_cells()
        pinged = [service for service in found if service.kind != 'api']
        control_hosts = {
            s.host
            for s in pinged
            if s.kind == 'conductor' and s.cell.is_cell0()
        }
        pings = [self._ping(service, control_hosts) for service in pinged]
        self.progress(f'Asking {len(pinged)} services.')
        rows = [_pinged_row(*pair) for pair in zip(pinged, pings)]
        announced = watch.by_host(self.progress) if watch else {}
        rows += _api_rows([s for s in found if s.kind == 'api'], announced)
        rows.sort(key=lambda r: (r.kind, r.name, r.cell or '', r.host or ''))
        return [*rows, *(silent_cells or _missing(rows))]

    def _read_cells(self) -> tuple[list[_Service], list[report.Row]]:
        context = nova_context.get_admin_context()
        every = cells.AllCells(context, self.timeout)
        answers = every.ask(
            lambda c: _services_in(c, every.mappings[c.cell_uuid])
        )
        silent = []
        for cell, cause in every.down.items():
            name = every.name_of(cell)
            silent.append(report.Row('cell', name, cell=name, detail=cause))
        return [each for found in answers.values() for each in found], silent

    def _ping(
        self, service: _Service, control_hosts: set[str]
    ) -> list[threads.Call[list[Any]]]:
        """Ask only where no other service can answer to the same name."""
        cell = service.cell
        routes = [(self.main, 'the message broker')]
        if service.kind == 'conductor' and not cell.is_cell0():
            url = cell.transport_url
            if url not in self._brokers:
                self._brokers[url] = broker.Broker(url, self.timeout)
            if service.host in control_hosts or not cells.is_own_database(
                cell
            ):
                routes = []
            name = f'the message broker of {_name_of(cell)}'
            if not routes or url != CONF.transport_url:
                routes.append((self._brokers[url], name))

        def ask(route: broker.Broker, name: str) -> list[Any]:
            route.check(name)
            return route.ask(service.kind, service.host)

        seconds = _ROUND * self.timeout
        return [threads.Call(seconds, ask, *route) for route in routes]


def _api_rows(
    listed: Sequence[_Service], announced: dict[str, list[Any]]
) -> Iterator[report.Row]:
    # An API's own lease shows it, even if its cell did not answer.
    by_host = {h: _Service('api', w[0]['host']) for h, w in announced.items()}
    by_host.update((service.host.lower(), service) for service in listed)
    addresses = {w.get('listed_as') for ws in announced.values() for w in ws}
    for host, service in by_host.items():
        if host in announced:
            yield _answered_row(service, announced[host])
        elif host in addresses:
            detail = (
                f'every standalone nova-api that listens on {host} has the '
                f'same record, so a stock one would not be seen'
            )
            yield report.check('api', report.WARNING, detail)
        else:
            detail = f'stock, or not running; service {service.uuid}'
            yield _row(service, report.UNPROTECTED, detail)


def _missing(rows: Sequence[report.Row]) -> Iterator[report.Row]:
    """One service may be down, but not all that do its job."""
    listed = {(row.name, row.cell) for row in rows}
    alive = {(r.name, r.cell) for r in rows if r.state != report.DOWN}
    for kind in ('conductor', 'scheduler'):
        if all(name != kind for name, _ in alive):
            yield report.check('services', report.PROBLEM, f'no {kind} runs')
    for name, cell in sorted(listed - alive):
        if name == 'conductor' and cell != 'cell0':
            detail = f'no conductor of {cell} runs'
            yield report.check('services', report.PROBLEM, detail)


def _services_in(
    context: nova_context.RequestContext, cell: objects.CellMapping
) -> list[_Service]:
    query = sa.select(_SERVICES).where(
        _SERVICES.c.deleted == 0, _SERVICES.c.binary.in_(_KINDS)
    )
    liveness = servicegroup.API()
    return [
        _Service(
            _KINDS[row.binary],
            row.host,
            row.uuid,
            cell,
            liveness.service_is_up(dict(row._mapping)),
        )
        for row in cells.rows(context, query)
    ]


def _name_of(cell: objects.CellMapping) -> str:
    return cell.name or cell.uuid


def _pinged_row(
    service: _Service, pings: Sequence[threads.Call[list[Any]]]
) -> report.Row:
    answers, failure = [], None
    for ping in pings:
        try:
            answers += ping.result()
        except Exception as error:
            failure = error_messages.describe(error)
    if None in answers or (answers and not failure):
        return _answered_row(service, answers)
    if failure or service.is_up:
        return _row(service, report.UNKNOWN, failure or 'it did not answer')
    detail = f'no heartbeat and no answer; service {service.uuid}'
    return _row(service, report.DOWN, detail)


def _answered_row(service: _Service, answers: Sequence[Any]) -> report.Row:
    if None in answers:
        detail = 'stock'
        if any(answers):
            detail = 'a stock and a protected service share this host name'
        return _row(service, report.UNPROTECTED, detail)
    off = sorted({name for answer in answers for name in answer['off']})
    on = sorted(set.intersection(*(set(a['on']) for a in answers)))
    state = report.PROTECTED
    if set(off) - _ONLY_FOR_SPEED:
        state = report.REDUCED if on else report.UNPROTECTED
    notes = [f'off: {", ".join(off)}'] if off else []
    modes = {answer.get('mode') for answer in answers}
    if conf.SHADOW in modes:
        state = report.SHADOW
        notes = ['some of its workers enforce'] if len(modes) > 1 else []
    if plain := {n for a in answers for n in a.get('plain_plugins', ())}:
        notes.append(service_registry.advice_on(sorted(plain)))
    row = _row(service, state, '; '.join(notes) or None)
    versions = sorted({answer['version'] for answer in answers})
    return row._replace(version=', '.join(versions), protections=on)


def _row(service: _Service, state: str, detail: str | None) -> report.Row:
    cell = service.cell and _name_of(service.cell)
    return report.Row(
        'service', service.kind, service.host, cell, state, detail=detail
    )
