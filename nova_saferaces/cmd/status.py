"""nova-saferaces status."""

from __future__ import annotations

import argparse

from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces.cmd import base
from nova_saferaces.tools.status import report


class Status(base.Lister):
    """Show whether each service is protected, and whether it could be.

    Exits 0 if all is well, 1 if a service is unprotected or in shadow mode or
    a check finds a problem, and 2 if something could not be reached.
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
            row.state in (report.PROBLEM, report.SHADOW, report.UNPROTECTED)
            for row in rows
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
        from nova_saferaces.tools.status import comparisons
        from nova_saferaces.tools.status import leases
        from nova_saferaces.tools.status import preflight
        from nova_saferaces.tools.status import service_report

        checks = preflight.local(needs_api_database=not is_preflight)
        database = checks[preflight.DATABASE]
        rows = [row for some in checks.values() for row in some]
        main = broker.Broker(None, timeout)

        def check_broker() -> list[report.Row]:
            main.check('the message broker')
            return [report.check('broker', report.OK)]

        rows += report.attempt('broker', check_broker)
        if is_preflight or database[0].state == report.UNKNOWN:
            return rows
        has_tables = bool(database[-1].version)
        rows += report.attempt(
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
        if has_tables:
            rows += report.attempt('shadow', comparisons.rows)
            rows += report.attempt('leases', leases.held)
        return rows
