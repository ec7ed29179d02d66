"""Builds the reply, which is the same for every copy of the request."""

from __future__ import annotations

import json
from typing import List

from nova import objects
from nova.scheduler.client import report
from nova.scheduler.host_manager import HostManager

from nova_saferaces import errors
from nova_saferaces.claims import request as requests
from nova_saferaces.cloud import allocations
from nova_saferaces.db import claim_journal
from nova_saferaces.scheduler.scheduling import RequestedServer
from nova_saferaces.scheduler.scheduling import Scheduling
from nova_saferaces.scheduler.scheduling import Servers

#: For each server, the claimed host and then the alternates.
Selections = List[List['objects.Selection']]


def selections(
    scheduling: Scheduling, servers: Servers, host_manager: HostManager
) -> Selections:
    found = []
    for server in servers.values():
        if server.entry:
            stored = json.loads(server.entry.answer or '[]')
            wanted = stored[: scheduling.alternate_count + 1]
            found.append(
                list(map(objects.Selection.obj_from_primitive, wanted))
            )
        else:
            request = scheduling.request
            found.append([_of_stock_claim(request, server, host_manager)])
    # Placement would now refuse the unseen writes, by consumer generation.
    claim_journal.remove(e for each in servers.values() for e in each.unseen)
    return found


def _of_stock_claim(
    request: requests.Request,
    server: RequestedServer,
    host_manager: HostManager,
) -> objects.Selection:
    """For a repeated build whose claim a stock scheduler made.

    Its first caller may be building on that claim, so it is returned as it is.
    """
    amounts = server.held.amounts
    spec = request.spec.obj_clone()
    states = list(
        host_manager.get_host_states_by_uuids(
            request.context.elevated(), list(amounts), spec
        )
    )
    mappings = _mappings(spec, amounts)
    if len(states) != 1 or mappings is None:
        raise errors.RequestRefused(
            'holds_resources',
            f'server {server.record.uuid} already holds {amounts}, which '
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
    spec: objects.RequestSpec, amounts: allocations.Amounts
) -> dict[str, list[str]] | None:
    """Which provider serves which request group, if the classes tell."""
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
