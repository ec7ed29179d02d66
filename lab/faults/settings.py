"""The lab's configuration for a fault run: short timeouts, and the proxies."""

from __future__ import annotations

from typing import Any

from lab.cloud import Lab
from lab.faults.message_proxy import MessageProxy
from lab.faults.placement_proxy import PlacementProxy
from lab.services import CONTROL_KINDS

# Seconds. A pause can outlast the first three, and no pause the last.
LEASE_TERM = 6
PLACEMENT_TIMEOUT = 6
CONTROL_RPC_TIMEOUT = 8
COMPUTE_RPC_TIMEOUT = 20
SWEEP_INTERVAL = 3
RECOVERY_WAIT = 20
# Room for all the servers that a long run on stock leaves stuck.
ALLOCATION_RATIO = 6
# Seconds between the controllers' clocks. With a heartbeat's age added it is
# within service_down_time, beyond which Nova takes every host to be down.
SKEW = 120

COMMON: dict[str, dict[str, Any]] = {
    'DEFAULT': {'rpc_response_timeout': COMPUTE_RPC_TIMEOUT},
    'api_database': {'retry_interval': 1},
    'database': {'retry_interval': 1},
    'oslo_messaging_rabbit': {'rabbit_interval_max': 2},
    'saferaces': {
        'lease_term': LEASE_TERM,
        'lease_wait': 30,
        'placement_timeout': PLACEMENT_TIMEOUT,
        'recovery_wait': RECOVERY_WAIT,
        'sweep_interval': SWEEP_INTERVAL,
    },
}


def connect_proxies(
    lab: Lab, placement: PlacementProxy, messages: MessageProxy
) -> None:
    """Route a lab that has not started through the proxies."""
    placement.upstream = lab.url('placement')
    messages.broker_port = lab.site.ports['rabbitmq']
    transport_url = lab.transport_url().replace(
        lab.site.address('rabbitmq'), f'127.0.0.1:{messages.port}'
    )
    control = {
        'transport_url': transport_url,
        'rpc_response_timeout': CONTROL_RPC_TIMEOUT,
    }
    defaults: dict[str, dict[str, Any]] = {
        # Deletes are soft unless forced. No host reclaims them.
        'api': {'reclaim_instance_interval': 3600},
        'scheduler': control,
        'conductor': control,
        'compute': {
            'transport_url': transport_url,
            'cpu_allocation_ratio': ALLOCATION_RATIO,
            'ram_allocation_ratio': ALLOCATION_RATIO,
        },
    }
    for kind, default in defaults.items():
        endpoint = {'endpoint_override': placement.listen(kind)}
        for index, name in enumerate(lab.names(kind)):
            own = dict(default)
            if kind == 'compute' and index % 2 == 0:
                # These hosts offload only when they are asked to.
                own['shelved_offload_time'] = -1
            lab.override(name, {'DEFAULT': own, 'placement': endpoint})


def skew_clocks(lab: Lab) -> None:
    """One controller is ahead of the computes, and the other behind."""
    for name in lab.names(*CONTROL_KINDS):
        sign = 1 if name.endswith('1') else -1
        lab.launch_with(name, skew=sign * SKEW // 2)
