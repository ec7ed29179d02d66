"""nova-saferaces status."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces.cmd import base
from nova_saferaces.tools.status import report


class Status(base.Lister):
    """Show whether each service is protected, and whether it could be.

    Exits 0 if all is well, 1 if a service is unprotected or a check finds a
    problem, and 2 if something could not be reached.
    """

    needs_supported_nova = False  # It reports an old Nova in a row.
    wrap_at = 50

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            '--preflight',
            action='store_true',
            help='run only the checks, as before enabling the plugin',
        )
        parser.add_argument(
            '--timeout',
            type=base.positive,
            default=10,
            metavar='SECONDS',
            help='longest wait for a cell, a broker or a service '
            '(default: %(default)s)',
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> base.Table:
        rows = self._rows(parsed_args.preflight, parsed_args.timeout)
        self.found = any(
            row.state in (report.PROBLEM, report.UNPROTECTED) for row in rows
        )
        unknown = [row for row in rows if row.state == report.UNKNOWN]
        if unknown:
            first = unknown[0]
            who = f'{first.name} on {first.host}: ' if first.host else ''
            others = len({row.detail for row in unknown}) - 1
            more = f' (and {others} more)' if others else ''
            self.partial(f'{who}{first.detail}{more}')
        return [name.title() for name in report.Row._fields], rows

    def _rows(self, is_preflight: bool, timeout: int) -> list[report.Row]:

        from nova_saferaces.tools.status import broker
        from nova_saferaces.tools.status import leases
        from nova_saferaces.tools.status import preflight
        from nova_saferaces.tools.status import service_report

        rows = preflight.nova()
        rows += preflight.configuration(rows[0].state != report.PROBLEM)
        if is_preflight and _is_a_cells_configuration(cfg.CONF):
            detail = (
                "no API database, which is right only for a cell's conductor"
            )
            database = [report.check('database', report.WARNING, detail)]
        else:
            database = _attempt('database', preflight.database)
        rows += database
        rows += _attempt('placement', lambda: [preflight.placement()])
        main = broker.Broker(None, timeout)

        def check_broker() -> list[report.Row]:
            main.check('the message broker')
            return [report.check('broker', report.OK)]

        rows += _attempt('broker', check_broker)
        if is_preflight or database[0].state == report.UNKNOWN:
            return rows
        has_tables = bool(database[-1].version)
        rows += _attempt(
            'services',
            lambda: service_report.ServiceReport(
                main, has_tables, timeout, self.progress
            ).rows(),
        )
        if not conf.is_enabled(cfg.CONF) and any(
            row.protections for row in rows
        ):
            detail = 'a service that restarts with these files becomes stock'
            rows.append(report.check('configuration', report.WARNING, detail))
        return rows + (_attempt('leases', leases.held) if has_tables else [])


def _is_a_cells_configuration(config: cfg.ConfigOpts) -> bool:

    try:
        return bool(
            config.database.connection and not config.api_database.connection
        )
    except cfg.Error:
        return False  # The database check names the cause.


def _attempt(
    name: str, check: Callable[[], list[report.Row]]
) -> list[report.Row]:
    """What one part cannot find out does not hide the others' results."""
    from nova_saferaces import error_messages

    try:
        return check()
    except Exception as error:
        return [
            report.check(name, report.UNKNOWN, error_messages.describe(error))
        ]
