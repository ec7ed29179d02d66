"""One whole audit. It writes nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nova_saferaces.tools.audit import aggregates
from nova_saferaces.tools.audit import cases
from nova_saferaces.tools.audit import findings
from nova_saferaces.tools.audit import groups
from nova_saferaces.tools.audit import wording
from nova_saferaces.tools.audit.cloud import Cloud


def run(cloud: Cloud) -> findings.Report:
    providers = list(cloud.topology.providers)
    held, overused = cloud.usage.scan(providers, cloud.pace)
    servers = cases.ServerAudit(cloud)
    servers.run(held)
    found = [
        *servers.findings,
        *_usage_without_consumer(cloud, overused),
        *aggregates.differences(cloud),
        *aggregates.hosts_in_two_zones(),
        *groups.broken(cloud),
    ]
    found.sort(
        key=lambda f: (findings.KINDS.index(f.kind), f.subject, f.evidence)
    )
    return findings.Report(
        found,
        cloud.gaps(),
        len(cloud.topology.live_nodes),
        servers.count,
        servers.left_alone,
    )


def _usage_without_consumer(
    cloud: Cloud, providers: Sequence[str]
) -> Iterator[findings.Finding]:
    for provider, unlisted in cloud.pace.map(
        'Checking usage', cloud.usage.unlisted, providers
    ):
        if unlisted:
            yield findings.Finding(
                findings.NO_CONSUMER,
                cloud.topology.providers[provider].name,
                'Capacity is in use by allocations that have no consumer',
                f'provider {provider} has {wording.spell(unlisted)} more in '
                f'use than its consumers hold',
                'Repair mends those of live servers, which show as missing. '
                'For what is left, "placement-manage db '
                'online_data_migrations" brings the consumers back; then run '
                'repair again',
                basis=provider,
            )
