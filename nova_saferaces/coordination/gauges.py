"""Lets every scheduler report what one of them has measured.

Each gauge is the note of a lease, and goes when the lease runs out.
"""

from __future__ import annotations

from collections.abc import Mapping
import json

from oslo_config import cfg

from nova_saferaces import metrics
from nova_saferaces.db import leases

PREFIX = 'gauge:'


def post(name: str, values: Mapping[str, float], term: float) -> None:
    """`values` are by their labels, joined with commas."""
    leases.overwrite(PREFIX + name, json.dumps(values), term)


def publish() -> None:
    """Call it every sweep_interval."""
    options = cfg.CONF.saferaces
    if options.metrics_port:
        for name, note in leases.live(PREFIX).items():
            values = json.loads(note or '{}')
            lifetime = 3 * options.sweep_interval + 60
            metrics.set_gauge(name[len(PREFIX) :], values, lifetime)
