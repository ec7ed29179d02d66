"""Every probe by name, in the order they run."""

from __future__ import annotations

from nova_saferaces.probes.races import aggregates
from nova_saferaces.probes.races import base
from nova_saferaces.probes.races import bursts
from nova_saferaces.probes.races import groups

_ALL: list[type[base.Probe]] = [
    aggregates.AddHosts,
    aggregates.RemoveHosts,
    aggregates.SetMetadata,
    aggregates.TwoZones,
    aggregates.Membership,
    bursts.MixedBurst,
    bursts.MultiCreate,
    groups.AntiAffinity,
    groups.AntiAffinitySurplus,
    groups.MaxPerHost,
    groups.Affinity,
    groups.SoftAntiAffinity,
    groups.SoftAffinity,
    groups.Spread,
    bursts.Quota,
    bursts.ExactFill,
    aggregates.BeyondLimit,
]
PROBES = {probe.name: probe for probe in _ALL}

# Only a cloud with more hosts than placement returns can answer that one.
DEFAULT = [name for name in PROBES if name != aggregates.BeyondLimit.name]
