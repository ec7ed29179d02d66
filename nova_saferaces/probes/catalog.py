"""Every probe by name, in the order they run."""

from __future__ import annotations

from nova_saferaces.probes.races import aggregates
from nova_saferaces.probes.races import base
from nova_saferaces.probes.races import bursts
from nova_saferaces.probes.races import groups
from nova_saferaces.probes.races import membership
from nova_saferaces.probes.races import weighing

_ALL: list[type[base.Probe]] = [
    aggregates.AddHosts,
    aggregates.RemoveHosts,
    aggregates.SetMetadata,
    membership.TwoZones,
    membership.Membership,
    bursts.MixedBurst,
    bursts.MultiCreate,
    groups.AntiAffinity,
    groups.AntiAffinitySurplus,
    groups.MaxPerHost,
    groups.Affinity,
    weighing.SoftAntiAffinity,
    weighing.SoftAffinity,
    weighing.Spread,
    bursts.Quota,
    bursts.ExactFill,
    aggregates.BeyondLimit,
]
PROBES = {probe.name: probe for probe in _ALL}

# Only a cloud with more hosts than placement returns can answer that one.
DEFAULT = [name for name in PROBES if name != aggregates.BeyondLimit.name]
