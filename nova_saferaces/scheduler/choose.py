"""Picks hosts from a snapshot with Nova's filters and weighers."""

from __future__ import annotations

from collections.abc import Sequence
import time
from typing import Any
import uuid

from nova_saferaces import errors
from nova_saferaces.claims import demand
from nova_saferaces.claims.request import field
from nova_saferaces.scheduler import alternates
from nova_saferaces.scheduler import snapshot
from nova_saferaces.scheduler.fastpath import filtering
from nova_saferaces.scheduler.fastpath import weighing


@weighing.in_rounds()
def choose(
    manager: Any,
    draft: snapshot.Draft,
    instance_uuids: Sequence[str],
    alternate_count: int,
) -> list[alternates.Choice]:
    """Changes only `draft`. Raises NoHosts unless every server fits."""
    spec, hosts = draft.spec, draft.hosts
    choices = []
    for index, instance_uuid in enumerate(instance_uuids):
        hosts = _rank(manager, spec, hosts, index, instance_uuid)
        host, candidate = _first_with_room(hosts, draft)
        if host is None:
            raise errors.NoHostFits(
                f'{_cause(hosts, draft)}, at server {index + 1} of '
                f'{len(instance_uuids)}'
            )
        takes = demand.of(spec, candidate, host.limits.get('numa_topology'))
        choices.append(
            alternates.Choice(instance_uuid, [(host, candidate)], takes)
        )
        draft.room.take(
            {p: a['resources'] for p, a in candidate['allocations'].items()}
        )
        for group in field(spec, 'requested_resources') or ():
            group.provider_uuids = candidate['mappings'][group.requester_id]
        manager._consume_selected_host(host, spec, instance_uuid=instance_uuid)
        if spec.instance_group:
            _tell_other_nodes(hosts, host, instance_uuid)
        time.sleep(0)  # Under eventlet, lets leases be renewed.

    if alternate_count and len(choices) > 1:
        # Ranked for a stranger: anti-affinity passes a server's own host.
        hosts = _rank(manager, spec, hosts, len(choices), str(uuid.uuid4()))
        _speak_for(spec, instance_uuids[-1])
    alternates.deal(choices, hosts, draft.room, alternate_count)
    return choices


def _rank(
    manager: Any, spec: Any, hosts: list[Any], index: int, instance_uuid: str
) -> list[Any]:
    _speak_for(spec, instance_uuid)
    filtering.take_culprit()
    return list(manager._get_sorted_hosts(spec, hosts, index))


def _tell_other_nodes(
    hosts: Sequence[Any], chosen: Any, instance_uuid: str
) -> None:
    """Group policies count by host. In Nova its nodes share their list."""
    for node in hosts:
        if node.host == chosen.host and node is not chosen:
            node.instances[instance_uuid] = chosen.instances[instance_uuid]
            node._passed = node._weights = None


def _speak_for(spec: Any, instance_uuid: str) -> None:
    spec.instance_uuid = instance_uuid
    spec.obj_reset_changes(['instance_uuid'])


def _first_with_room(
    hosts: Sequence[Any], draft: snapshot.Draft
) -> tuple[Any, Any]:
    for host in hosts:
        candidate = draft.room.first_fit(host.allocation_candidates)
        if candidate:
            return host, candidate
    return None, None


def _cause(ranked: Sequence[Any], draft: snapshot.Draft) -> str:
    if ranked:
        return f'none of the {len(ranked)} hosts that pass has room'
    if not draft.hosts:
        return "none of placement's candidates is a usable host with room"
    culprit = (
        filtering.take_culprit() or 'the forced, requested or ignored hosts'
    )
    return f'{culprit} removed the last of {len(draft.hosts)} hosts'
