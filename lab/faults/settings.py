"""The lab's configuration for a fault run: short timeouts, and the proxies."""

from __future__ import annotations

from typing import Any

from lab.cloud import Lab
from lab.faults.message_proxy import MessageProxy
from lab.faults.placement_proxy import PlacementProxy

# Seconds. A pause can outlast the first three, and no pause the last.
LEASE_TERM = 6
PLACEMENT_TIMEOUT = 6
CONTROL_RPC_TIMEOUT = 8
COMPUTE_RPC_TIMEOUT = 20
SWEEP_INTERVAL = 3

COMMON: dict[str, dict[str, Any]] = {
    'DEFAULT': {'rpc_response_timeout': COMPUTE_RPC_TIMEOUT},
    'api_database': {'retry_interval': 1},
    'database': {'retry_interval': 1},
    'oslo_messaging_rabbit': {'rabbit_interval_max': 2},
    'saferaces': {
        'lease_term': LEASE_TERM,
        'lease_wait': 30,
        'placement_timeout': PLACEMENT_TIMEOUT,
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
    for kind in 'api', 'scheduler', 'conductor', 'compute':
        own: dict[str, dict[str, Any]] = {
            'placement': {'endpoint_override': placement.listen(kind)}
        }
        if kind in ('scheduler', 'conductor'):
            own['DEFAULT'] = {
                'transport_url': transport_url,
                'rpc_response_timeout': CONTROL_RPC_TIMEOUT,
            }
        for name in lab.names(kind):
            lab.override(name, own)
