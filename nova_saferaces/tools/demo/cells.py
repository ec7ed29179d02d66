"""Makes Nova's test databases fit for concurrent requests."""

from __future__ import annotations

from typing import Any

import fixtures
from nova.tests import fixtures as nova_fixtures


def targeted_as_in_production() -> fixtures.Fixture:
    """Use it before `nova.test.TestCase.setUp`.

    Nova's fixture also switches a global database whenever a cell is
    targeted, under a lock that can deadlock requests to different cells.
    """

    def target_cell(databases: Any, context: Any, cell: Any) -> Any:
        return databases._real_target_cell(context, cell)

    return fixtures.MockPatchObject(
        nova_fixtures.CellDatabases, '_wrap_target_cell', target_cell
    )
