"""Fills a stock scheduler's caches, with the fanouts that Nova would send."""

from __future__ import annotations

import collections
from typing import Any

from nova import context as nova_context
from nova import objects
from nova import rpc
from nova.objects import base
from oslo_config import cfg
import oslo_messaging

from lab.bench import fleet as fleets
from lab.cloud import Lab

# Nova's max_placement_results: a scheduler never sees the other hosts.
# Which those are depends on the amounts, so these are the usual request's.
_OFFERED = (
    '/allocation_candidates?limit=1000'
    '&resources=DISK_GB:1,MEMORY_MB:512,VCPU:1'
    '&root_required=OWNER_NOVA,!COMPUTE_STATUS_DISABLED'
)


class Fanouts:
    def __init__(self, lab: Lab, fleet: fleets.Fleet) -> None:
        self._placement = lab.client('placement')
        self._fleet = fleet
        self._transport = oslo_messaging.get_rpc_transport(
            cfg.ConfigOpts(), lab.transport_url()
        )
        self._client = oslo_messaging.get_rpc_client(
            self._transport,
            oslo_messaging.Target(
                'nova', 'scheduler', version='4.5', fanout=True
            ),
            serializer=rpc.RequestContextSerializer(
                base.NovaObjectSerializer()
            ),
        )

    def close(self) -> None:
        self._transport.cleanup()

    def send_aggregates(self) -> None:
        members = collections.defaultdict(list)
        for host in self._fleet.hosts:
            for number in host.aggregates:
                members[number].append(host.name)
        aggregates = [
            objects.Aggregate(
                id=number,
                uuid=fleets.aggregate_uuid(number),
                name=str(number),
                hosts=members[number],
                metadata=fleets.aggregate_metadata(number),
            )
            for number in range(1, fleets.AGGREGATES + 1)
        ]
        self._cast('update_aggregates', aggregates=aggregates)

    def send_servers(self) -> None:
        """Of each host that placement offers. UUIDs are all that is sent."""
        offered = self._placement.get(_OFFERED).json()['provider_summaries']
        names = [h.name for h in self._fleet.hosts if h.uuid in offered]
        servers = collections.defaultdict(list)
        for name, uuid in self._fleet.servers_on(names):
            servers[name].append(objects.Instance(uuid=uuid))
        for name, instances in servers.items():
            self._cast(
                'update_instance_info',
                host_name=name,
                instance_info=objects.InstanceList(objects=instances),
            )

    def _cast(self, method: str, **arguments: Any) -> None:
        context = nova_context.get_admin_context()
        self._client.cast(context, method, **arguments)
