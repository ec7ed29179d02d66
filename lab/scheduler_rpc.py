"""Calls select_destinations over RabbitMQ, as a conductor does."""

from __future__ import annotations

from collections.abc import Mapping
import dataclasses
from typing import Any
import uuid

from nova import context as nova_context
from nova import objects
from nova import rpc
from nova.objects import base
from oslo_config import cfg
import oslo_messaging

from lab.cloud import Lab

objects.register_all()


@dataclasses.dataclass(frozen=True)
class Request:
    """Sending one of these twice is sending a duplicate."""

    context: Any
    spec: Any
    servers: list[str]


def new_request(
    count: int = 1,
    memory_mb: int = 128,
    extra_specs: Mapping[str, str] | None = None,
) -> Request:
    """For servers of which Nova has no record, so nothing gets built."""
    servers = [str(uuid.uuid4()) for _ in range(count)]
    context = nova_context.RequestContext(
        'lab-user', 'lab-project', is_admin=True, overwrite=False
    )
    flavor = objects.Flavor(
        flavorid='rpc',
        name='rpc',
        vcpus=1,
        memory_mb=memory_mb,
        root_gb=1,
        ephemeral_gb=0,
        swap=0,
        extra_specs=dict(extra_specs or {}),
    )
    spec = objects.RequestSpec.from_components(
        context,
        servers[0],
        objects.ImageMeta.from_dict({}),
        flavor,
        numa_topology=None,
        pci_requests=None,
        filter_properties={},
        instance_group=None,
        availability_zone=None,
    )
    spec.num_instances = count
    spec.is_bfv = False
    return Request(context, spec, servers)


class Schedulers:
    def __init__(self, lab: Lab) -> None:
        # The exchanges must be declared as the services declare them.
        options = cfg.ConfigOpts()
        options([], default_config_files=[str(lab.nova_conf)])
        self._transport = oslo_messaging.get_rpc_transport(
            options,
            lab.transport_url(),
            allowed_remote_exmods=['nova.exception'],
        )
        self._client = oslo_messaging.get_rpc_client(
            self._transport,
            oslo_messaging.Target('nova', 'scheduler', version='4.5'),
            serializer=rpc.RequestContextSerializer(
                base.NovaObjectSerializer()
            ),
            timeout=900,
            call_monitor_timeout=60,
        )

    def select(self, request: Request, scheduler: str | None = None) -> Any:
        """Each server's Selections, from the named scheduler or from any."""
        return self._client.prepare(server=scheduler).call(
            request.context,
            'select_destinations',
            spec_obj=request.spec,
            instance_uuids=request.servers,
            return_objects=True,
            return_alternates=True,
        )

    def close(self) -> None:
        self._transport.cleanup()
