"""What the commands that schedule without claiming have in common."""

from __future__ import annotations

from collections.abc import Collection, Iterator
import contextlib

from nova import exception
from nova import objects
from nova.context import RequestContext
from oslo_config import cfg
import sqlalchemy as sa

from nova_saferaces import conf
from nova_saferaces import errors
from nova_saferaces.cloud import allocations
from nova_saferaces.cloud.cells import Node
from nova_saferaces.db import decisions
from nova_saferaces.db import schema
from nova_saferaces.scheduler import loading
from nova_saferaces.scheduler.host_manager import HostManager

CONF = cfg.CONF

# Without these the scheduler searches as stock does, and reads none of our
# tables.
_NOT_IN_STOCK = ('idempotent_claims', 'verify_aggregates')
# Enough for each scheduler to have made one.
_LAST_DECISIONS = 50


@contextlib.contextmanager
def host_manager(silent_cells: Collection[str]) -> Iterator[HostManager]:
    """As a scheduler with this configuration would have it."""
    if not conf.is_enabled(CONF) or schema.version() is None:
        for switch in _NOT_IN_STOCK:
            CONF.set_override(switch, False, group='saferaces')
    hosts = loading.scheduler_classes()[1]()
    hosts.track_instance_changes = False  # No compute host reports to us.
    hosts.start()
    with hosts.current_view():
        hosts.enabled_cells = [
            c for c in hosts.enabled_cells if c.uuid not in silent_cells
        ]
        yield hosts


def other_filters() -> Iterator[str]:
    """A sentence on each scheduler that last decided with other filters."""
    if not schema.has_decisions():
        return
    ours = set(CONF.filter_scheduler.enabled_filters)
    last = {
        each.details['service']: set(each.details['filters'])
        for each in decisions.newest(_LAST_DECISIONS, kind=decisions.DECISION)
    }
    for scheduler, theirs in sorted(last.items()):
        parts = [
            f'{verb} {", ".join(sorted(names))}'
            for verb, names in (
                ('lacks', theirs - ours),
                ('adds', ours - theirs),
            )
            if names
        ]
        if parts:
            yield (
                f'this configuration {" and ".join(parts)}, compared with the '
                f'last decision of scheduler {scheduler}'
            )


def nodes_named(
    name: str, nodes: Collection[Node], gaps: Collection[str]
) -> list[Node]:
    """By the name of their host, or their own."""
    found = [
        node
        for node in nodes
        if name.lower() in (node.host.lower(), str(node.name).lower())
    ]
    if not found:
        doubt = ''.join(f', but {gap}' for gap in gaps)
        raise errors.Failure(f'no compute host is named {name!r}{doubt}')
    return found


def stored_request(
    context: RequestContext, server_uuid: str
) -> objects.RequestSpec:
    try:
        spec = objects.RequestSpec.get_by_instance_uuid(context, server_uuid)
    except exception.RequestSpecNotFound:
        raise errors.NoSuchServer(
            f'no server has the UUID {server_uuid}'
        ) from None
    spec.num_instances = 1
    # Nova does not store these, and makes them again for each request.
    spec.requested_resources = []
    spec.generate_request_groups_from_pci_requests()
    return spec


def left_out(
    spec: objects.RequestSpec, held: allocations.Amounts
) -> Iterator[str]:
    """What the request is known to have had, and Nova has not stored."""
    if 'accel:device_profile' in spec.flavor.extra_specs:
        yield "the request's accelerators are left out"
    if any(name.startswith('NET_') for each in held.values() for name in each):
        yield "the resources of the server's ports are left out"
    if cfg.CONF.scheduler.query_placement_for_routed_network_aggregates:
        yield "the segments of the server's networks are left out"
    if not spec.obj_attr_is_set('is_bfv'):
        yield 'the request is too old to say whether it boots from a volume'


@contextlib.contextmanager
def never_committing() -> Iterator[None]:
    """Nova mends some old records as it loads them. Roll that back."""

    def roll_back(conn: sa.Connection) -> None:
        conn.connection.rollback()

    sa.event.listen(sa.engine.Engine, 'commit', roll_back)
    try:
        yield
    finally:
        sa.event.remove(sa.engine.Engine, 'commit', roll_back)
