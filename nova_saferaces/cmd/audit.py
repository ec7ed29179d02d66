"""nova-saferaces audit."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
import re
from typing import TYPE_CHECKING, Any

from oslo_config import cfg

from nova_saferaces.cmd import base
from nova_saferaces.cmd import text
from nova_saferaces.tools.audit import findings

if TYPE_CHECKING:
    from nova_saferaces.tools.audit.cloud import Cloud

# How many calls to placement may run at once.
_WIDTH = 4
_WITHOUT_GRACE = re.compile(f'"{findings.REPAIR}(?! --grace)')


class Auditing(base.Lister):
    """What audit and repair share."""

    _grace: int | None = None

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            '--grace',
            metavar='SECONDS',
            type=_seconds,
            help='leave alone what changed more lately than this '
            '(default: [saferaces] audit_grace)',
        )
        parser.add_argument(
            '--kind',
            action='append',
            default=[],
            metavar='KIND',
            choices=findings.KINDS,
            help='only findings of this kind; may be repeated: %(choices)s',
        )
        return parser

    def connect(self, parsed_args: argparse.Namespace) -> Cloud:
        from nova import context

        from nova_saferaces.tools import connectivity
        from nova_saferaces.tools.audit.cloud import Cloud
        from nova_saferaces.tools.audit.cloud import Pace

        connectivity.api_database()
        connectivity.placement()
        self._grace = grace = parsed_args.grace
        return Cloud(
            context.get_admin_context(),
            cfg.CONF.saferaces.audit_grace if grace is None else grace,
            Pace(self.progress, width=_WIDTH),
        )

    def find(
        self, cloud: Cloud, parsed_args: argparse.Namespace
    ) -> list[findings.Finding]:
        from nova_saferaces.tools.audit import full_audit

        report = full_audit.run(cloud)
        kinds = parsed_args.kind or findings.KINDS
        found = [each for each in report.findings if each.kind in kinds]
        if self.app_args.verbose_level:
            self.say(
                f'Nodes: {len(cloud.topology.live_nodes)}. '
                f'Servers: {report.servers}. '
                f'Busy or lately changed, so left alone: {report.left_alone}. '
                f'Findings: {len(found)}.'
            )
        if report.hidden and cloud.grace:
            self.say(
                f'{report.hidden} more may be wrong or only under way: they '
                f'changed within the last {cloud.grace:g} seconds. '
                f'"nova-saferaces audit --grace 0" shows them.'
            )
        return found

    def pasteable(self, sentence: str) -> str:
        """A repair finds only what its own grace period lets it."""
        if self._grace is not None:
            sentence = _WITHOUT_GRACE.sub(
                rf'\g<0> --grace {self._grace}', sentence
            )
        return super().pasteable(sentence)

    def report_gaps(self, cloud: Cloud) -> None:
        for gap in cloud.gaps():
            self.partial(gap)


class Audit(Auditing):
    """Find drift between Nova and placement. Changes nothing."""

    wrap_at = 36
    _report: Iterable[str] | None = None

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.set_defaults(formatter=None)
        parser.epilog = 'Without -f or -c it prints a report, by cause.'
        return parser

    def run(self, parsed_args: argparse.Namespace) -> int:
        self._wants_report = not (
            parsed_args.formatter
            or parsed_args.columns
            or parsed_args.sort_columns
        )
        parsed_args.formatter = parsed_args.formatter or 'table'
        return super().run(parsed_args)

    def take_action(self, parsed_args: argparse.Namespace) -> base.Table:
        from nova_saferaces.cmd import audit_report
        from nova_saferaces.tools.audit import labels

        cloud = self.connect(parsed_args)
        found = self.find(cloud, parsed_args)
        if self._wants_report:
            self._report = audit_report.lines(
                found,
                labels.of(cloud, found),
                parsed_args.kind,
                self.pasteable,
            )
        self.report_gaps(cloud)
        self.found = bool(found)
        fields = [name for name in findings.Finding._fields if name != 'basis']
        rows = [[getattr(each, name) for name in fields] for each in found]
        return [name.title() for name in fields], rows

    def produce_output(self, *args: Any) -> int:
        if self._report is None:
            return super().produce_output(*args)
        for line in self._report:
            print(text.printable(line), file=self.app.stdout)
        return 0


def _seconds(text: str) -> int:
    if not text.isdecimal() or len(text) > 10:
        raise argparse.ArgumentTypeError(
            f'{text!r} is not a whole number of seconds, such as 3600'
        )
    return int(text)
