"""Ask each scheduler, over Nova's RPC, what it believes about aggregates."""

from __future__ import annotations

from collections.abc import Iterator
import concurrent.futures
import uuid

from nova import config as nova_config
from nova import context as nova_context
from nova import exception
from nova import objects
from nova import rpc
from nova.objects import base as objects_base
import oslo_messaging

from lab.cloud import Lab
from lab.faults.snapshot import Answer
from lab.faults.snapshot import Snapshot
from lab.faults.stage import POOL_KEY

# So little that even a busy host has it.
WANTED = {'MEMORY_MB': 1}
TIMEOUT = 60


def questions(snapshot: Snapshot) -> Iterator[tuple[str, str, list[str]]]:
    """Yield a metadata item, and the hosts among which to look for it."""
    usable = snapshot.hosts_with_room(WANTED)
    for aggregate in snapshot.aggregates:
        if POOL_KEY not in aggregate.metadata:
            continue
        pool = aggregate.metadata[POOL_KEY]
        for host in usable:
            if host in aggregate.hosts:
                yield POOL_KEY, pool, [host]
        yield POOL_KEY, pool, [h for h in usable if h not in aggregate.hosts]
        for key, value in aggregate.metadata.items():
            if key != POOL_KEY:
                yield key, value, usable


def ask(lab: Lab, snapshot: Snapshot) -> list[Answer]:
    """Put every question to every scheduler worker."""
    objects.register_all()
    nova_config.parse_args(
        ['faults'],
        default_config_files=[str(lab.nova_conf)],
        configure_db=False,
    )

    def ask_one(name: str) -> list[Answer]:
        scheduler = _Scheduler(lab, name, snapshot)
        # RabbitMQ hands a queue's messages to its workers in turn.
        return [
            Answer(name, key, value, asked, scheduler.pick(key, value, asked))
            for key, value, asked in questions(snapshot)
            for _ in range(lab.services[name].workers)
        ]

    try:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            results = pool.map(ask_one, lab.names('scheduler'))
            return [answer for answers in results for answer in answers]
    finally:
        rpc.cleanup()


class _Scheduler:
    def __init__(self, lab: Lab, name: str, snapshot: Snapshot) -> None:
        target = oslo_messaging.Target(
            topic='scheduler', server=name, version='4.5'
        )
        serializer = objects_base.NovaObjectSerializer()
        self._client = rpc.get_client(target, serializer=serializer).prepare(
            timeout=TIMEOUT
        )
        self._placement = lab.client('placement')
        self._hosts = [host.name for host in snapshot.hosts]
        self._context = nova_context.RequestContext(
            'checker', 'checker', is_admin=True
        )

    def pick(self, key: str, value: str, among: list[str]) -> str | None:
        consumer = str(uuid.uuid4())
        try:
            [[selection]] = self._client.call(
                self._context,
                'select_destinations',
                spec_obj=self._request(consumer, key, value, among),
                instance_uuids=[consumer],
                return_objects=True,
                return_alternates=False,
            )
        except exception.NoValidHost:
            return None
        self._placement.delete(f'/allocations/{consumer}')
        return selection.service_host

    def _request(
        self, consumer: str, key: str, value: str, among: list[str]
    ) -> objects.RequestSpec:
        flavor = objects.Flavor(
            id=0,
            flavorid='checker',
            name='checker',
            memory_mb=WANTED['MEMORY_MB'],
            vcpus=0,
            root_gb=0,
            ephemeral_gb=0,
            swap=0,
            extra_specs={f'aggregate_instance_extra_specs:{key}': value},
        )
        request = objects.RequestSpec.from_components(
            self._context,
            consumer,
            image={},
            flavor=flavor,
            numa_topology=None,
            pci_requests=None,
            filter_properties={
                'ignore_hosts': [h for h in self._hosts if h not in among]
            },
            instance_group=None,
            availability_zone=None,
        )
        request.num_instances = 1
        return request
