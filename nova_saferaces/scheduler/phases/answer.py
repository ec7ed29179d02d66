"""Answers a repeated build whose claim a stock scheduler made.

Its first caller may be building on that claim, so it is returned as it is.
Placement does not store which provider serves which request group; that is
worked out from the resource classes, or the request is refused.
"""

from __future__ import annotations

from typing import Any

from nova import objects
from nova.scheduler.client import report

from nova_saferaces import errors
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.scheduler.phases import existing_claims


def selection_for(
    request: requests.Request,
    standing: existing_claims.Standing,
    host_manager: Any,
) -> Any:
    amounts = standing.held.amounts
    spec = request.spec.obj_clone()
    states = list(
        host_manager.get_host_states_by_uuids(
            request.context.elevated(), list(amounts), spec
        )
    )
    mappings = _mappings(spec, amounts)
    if len(states) != 1 or mappings is None:
        raise errors.RequestRefused(
            f'server {standing.server.uuid} already holds {amounts}, which '
            f"is not clearly one host's claim",
            'The server already holds resources.',
        )
    candidate = {**allocations.as_request(amounts), 'mappings': mappings}
    states[0].allocation_candidates = [candidate]
    # Only for the NUMA limits that filtering leaves on the host.
    host_manager.get_filtered_hosts(states, spec)
    return objects.Selection.from_host_state(
        states[0], candidate, report.SAME_SUBTREE_VERSION
    )


def _mappings(
    spec: Any, amounts: allocations.Amounts
) -> dict[str, list[str]] | None:
    mappings = {'': list(amounts)}
    for group in requests.field(spec, 'requested_resources') or ():
        able = [
            provider
            for provider, resources in amounts.items()
            if group.resources.keys() <= resources.keys()
        ]
        if len(able) != 1:
            return None
        mappings[group.requester_id] = able
    return mappings
