"""Which operations are reported as stuck, however long the grace period."""

from __future__ import annotations

from oslo_config import cfg

from nova_saferaces.recovery import plans
from nova_saferaces.recovery.hosts import Hosts
from nova_saferaces.recovery.operations import Operation


def is_overdue(op: Operation, hosts: Hosts) -> bool:
    """Whether recovery has had its time, and no host can be at work on it."""
    if op.idle_for < 2 * cfg.CONF.saferaces.recovery_wait:
        return False
    if plans.of(op).may_be_slow or hosts.that_has_it_queued(op):
        return bool(hosts.that_is_down(op))
    return True
