"""nova-saferaces upgrade check."""

from __future__ import annotations

import argparse

from nova_saferaces.cmd import base

# As in nova-status, where 2 means that a check has failed.
_UNEXPECTED = 255


class Check(base.Command):
    """Check that services can restart with this code and configuration.

    Exits 0 if they can, 1 on a warning, 2 if they cannot, and 255 if the
    checks could not run.
    """

    needs_supported_nova = False  # It is one of the checks.
    _code = _UNEXPECTED

    def run(self, parsed_args: argparse.Namespace) -> int:
        super().run(parsed_args)
        return self._code

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        from nova_saferaces.tools.status import upgrade

        self._code = int(upgrade.Checks().check())
