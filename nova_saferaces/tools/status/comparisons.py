"""What shadow mode has counted."""

from __future__ import annotations

import time

from nova_saferaces import metrics
from nova_saferaces.db import decisions
from nova_saferaces.db import schema
from nova_saferaces.tools.status import report

_EXAMPLES = ('prevented', 'different')


def rows() -> list[report.Row]:
    counts = decisions.count_verdicts() if schema.has_decisions() else []
    found = []
    for verdict, times, first in counts:
        name, _, detail = verdict.partition(': ')
        if name in _EXAMPLES:
            for each in decisions.newest(
                1, kind=decisions.COMPARISON, verdict=verdict
            ):
                detail += f'; see "nova-saferaces explain {each.request_id}"'
        age = max(0, round(time.time() - first / 1000))
        found.append(
            report.Row(
                'shadow',
                name,
                state=report.COUNTED,
                age=age,
                detail=detail,
                times=times,
            )
        )
    order = {name: number for number, name in enumerate(metrics.VERDICTS)}
    return sorted(found, key=lambda row: order.get(row.name, len(order)))
