"""The hypervisor of the lab's computes: Nova's fake, sized and breakable."""

import pathlib
import time
from typing import Any

from nova import exception
from nova.compute import power_state
import nova.conf
from nova.virt import fake

from lab import spawn_faults
from lab.faults import guest_log
from lab.faults.history import GuestStart
from lab.spec import HOSTS

CONF = nova.conf.CONF


class Driver(fake.FakeDriverWithoutFakeNodes):
    local_gb = 2000

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        size = HOSTS[CONF.host]
        self.vcpus = size.vcpus
        self.memory_mb = size.memory_gb * 1024
        super().__init__(*args, **kwargs)
        # A compute's working directory is the lab's.
        self._faults = spawn_faults.SpawnFaults(pathlib.Path.cwd())

    def get_host_ip_addr(self) -> str:
        return CONF.my_ip

    def spawn(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._faults.strikes(CONF.host, instance.uuid):
            raise exception.ComputeResourcesUnavailable(
                reason='the lab made this spawn fail'
            )
        _record('spawn', context, instance)
        super().spawn(context, instance, *args, **kwargs)

    def live_migration(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        _record('live migration', context, instance)
        super().live_migration(context, instance, *args, **kwargs)

    def power_off(self, instance: Any, *args: Any, **kwargs: Any) -> None:
        # A restart forgets the fake guests that were not running.
        self.instances.setdefault(
            instance.uuid,
            fake.FakeInstance(
                instance.name, power_state.SHUTDOWN, instance.uuid
            ),
        )
        super().power_off(instance, *args, **kwargs)

    def resume_state_on_host_boot(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        # Fake guests live in memory; real ones outlive nova-compute.
        self.instances[instance.uuid] = fake.FakeInstance(
            instance.name, power_state.RUNNING, instance.uuid
        )

    def post_live_migration(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        # Nova's fake would leave the guest on the source too.
        self.destroy(context, instance, network_info=None)


def _record(kind: str, context: Any, instance: Any) -> None:
    start = GuestStart(
        time.time(), kind, CONF.host, instance.uuid, context.request_id
    )
    guest_log.append(pathlib.Path.cwd(), start)
