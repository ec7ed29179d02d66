"""Makes Nova's test databases fit for concurrent requests."""

from __future__ import annotations

import fixtures
from nova.tests import fixtures as nova_fixtures


def targeted_as_in_production() -> fixtures.Fixture:
    """Use it before `nova.test.TestCase.setUp`.

    Nova's fixture also switches a global database whenever a cell is
    targeted, under a lock that can deadlock requests to different cells.
    """

    databases = nova_fixtures.CellDatabases
    return fixtures.MockPatchObject(
        databases,
        '_wrap_target_cell',
        lambda self, context, cell: self._real_target_cell(context, cell),
    )
