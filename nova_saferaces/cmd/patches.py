"""nova-saferaces patches."""

from __future__ import annotations

import argparse

from nova_saferaces import conf
from nova_saferaces.cmd import base
from nova_saferaces.compat import checks
from nova_saferaces.compat import table


class Patches(base.Lister):
    """List what the plugin changes in Nova or relies on, and check each.

    Exits 0 if the services would start, 1 if a name or signature differs, and
    2 if it could not tell. Needs no database, and no nova.conf.
    """

    wrap_at = 40

    def take_action(self, parsed_args: argparse.Namespace) -> base.Table:
        results = list(checks.compare(table.ROWS, conf.Switches.read()))
        self.found = bool(checks.differences(results))
        return ('Name', 'Action', 'Services', 'Switch', 'State', 'Detail'), [
            (
                row.dotted,
                row.action,
                row.group.services.split(),
                row.group.switch,
                state,
                difference or row.group.reason,
            )
            for row, state, difference in results
        ]
