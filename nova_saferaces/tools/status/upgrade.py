"""The preflight checks, in the form of `nova-status upgrade check`."""

from __future__ import annotations

from collections.abc import Sequence

from oslo_upgradecheck import upgradecheck

from nova_saferaces.tools.status import preflight
from nova_saferaces.tools.status import report

_CODES = {
    report.OK: upgradecheck.Code.SUCCESS,
    report.WARNING: upgradecheck.Code.WARNING,
}


class Checks(upgradecheck.UpgradeCommands):
    def __init__(self) -> None:
        self._upgrade_checks = tuple(
            (title, (_result, {'rows': rows}))
            for title, rows in preflight.local().items()
        )


def _result(_: Checks, rows: Sequence[report.Row]) -> upgradecheck.Result:
    code = max(_CODES.get(r.state, upgradecheck.Code.FAILURE) for r in rows)
    details = '; '.join(row.detail for row in rows if row.detail)
    return upgradecheck.Result(code, details or None)
