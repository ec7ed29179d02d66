"""nova-saferaces repair."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING
import uuid

from nova_saferaces import errors
from nova_saferaces.cmd import audit
from nova_saferaces.cmd import base

if TYPE_CHECKING:
    from nova_saferaces.tools.audit.repair import Outcome


class Repair(audit.Auditing):
    """Mend what the audit can prove wrong. A dry run unless --apply."""

    COLUMNS = ('Kind', 'Subject', 'Outcome', 'Detail')
    wrap_at = 40

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            '--apply', action='store_true', help='make the changes'
        )
        parser.add_argument(
            '--journal',
            metavar='FILE',
            help='a new file for the old state '
            '(default: a dated one in the current directory)',
        )
        for flag, what in (
            ('--consumer', 'also free this consumer, which is no live server'),
            ('--give-up', "also end this server's stuck operation"),
        ):
            parser.add_argument(
                flag,
                metavar='UUID',
                type=_uuid,
                action='append',
                default=[],
                help=f'{what}; may be repeated',
            )
        parser.add_argument(
            '--undo',
            metavar='FILE',
            help='restore the state in this journal instead',
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> base.Table:
        work = self._repair if parsed_args.undo is None else self._undo
        outcomes = work(parsed_args)
        for each in outcomes:
            self.found |= not each.is_well
            if each.outcome == 'failed':
                self.partial(each.detail)
        if outcomes and not parsed_args.apply:
            self.say('This was a dry run; --apply makes the changes.')
        return self.COLUMNS, outcomes

    def _repair(self, args: argparse.Namespace) -> list[Outcome]:
        from nova_saferaces.db import decisions
        from nova_saferaces.tools.audit import repair
        from nova_saferaces.tools.audit import repair_journal

        log = None
        if args.apply:
            log = repair_journal.Writer(
                args.journal or repair_journal.default_name(),
                lambda path: self.say(f'The journal is {path}'),
            )
            log.check()
        cloud = self.connect(args)
        found = self.find(cloud, args)
        mender = repair.Repair(cloud, log, args.consumer, args.give_up)
        named = {each.subject for each in found if mender.is_named(each)}
        for name in sorted({*args.consumer, *args.give_up} - named):
            self.found = True
            self.say(
                f'nova-saferaces: {name} is left alone: no finding asks for '
                f'that option, or it changed within the grace period'
            )
        outcomes = mender.run(found)
        decisions.flush()
        self.report_gaps(cloud)
        return outcomes

    def _undo(self, args: argparse.Namespace) -> list[Outcome]:
        from nova_saferaces.tools.audit import repair_journal
        from nova_saferaces.tools.audit import undo

        if args.journal or args.consumer or args.give_up or args.kind:
            raise errors.Failure(
                '--undo restores a whole journal; it does not go with '
                '--journal, --consumer, --give-up or --kind'
            )
        entries = repair_journal.read(args.undo, on_cut=self.partial)
        return undo.run(self.connect(args), entries, args.apply)


def _uuid(text: str) -> str:
    try:
        return str(uuid.UUID(text.strip()))
    except ValueError:
        raise argparse.ArgumentTypeError(f'{text!r} is not a UUID') from None
