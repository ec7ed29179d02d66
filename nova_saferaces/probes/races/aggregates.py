"""Do the schedulers see aggregate changes that were made at once?"""

from __future__ import annotations

from collections.abc import Sequence

from nova_saferaces.probes import aggregate as aggregate_api
from nova_saferaces.probes import errors
from nova_saferaces.probes import hosts as hosts_api
from nova_saferaces.probes import pacing
from nova_saferaces.probes import tenant
from nova_saferaces.probes.races import base

# Each scheduler worker has a view of its own, so ask more than once.
SAMPLES = 4
CONTROL_ATTEMPTS = 3


class FilterProbe(base.Probe):
    """Reads the schedulers' view by booting a flavor that needs a key."""

    least_hosts = 2

    def prepare(self) -> None:
        self.hosts = self.working_hosts(self.least_hosts)
        self.env.control_once('aggregate filter', self._control)

    def keyed_aggregate(self) -> aggregate_api.Aggregate:
        """An aggregate whose name is also a key in its metadata."""
        aggregate = self.env.aggregate()
        aggregate.set_key(aggregate.name)
        return aggregate

    def refused(self, servers: Sequence[tenant.Server]) -> int:
        """How many the filters refused. Any other failure proves nothing."""
        for server in servers:
            if not server.active and not server.was_filtered_out:
                raise errors.CannotTell(f'a build failed: {server.fault}')
        return sum(server.no_valid_host for server in servers)

    def _control(self) -> None:
        aggregate = self.keyed_aggregate()
        flavor = self.env.flavor(self.hosts, keys=[aggregate.name])
        boot = tenant.Boot(flavor, self.hosts[0])
        if not self.refused(self.env.tenant.boot(boot)):
            raise errors.CannotTell(
                'AggregateInstanceExtraSpecsFilter is not enabled: a host '
                'outside the aggregate took its flavor'
            )
        aggregate.add(self.hosts[0])
        self.require_placed(boot)

    def require_placed(self, boot: tenant.Boot) -> None:
        # The first boot may outrun the news of the change.
        for _ in range(CONTROL_ATTEMPTS):
            if not self.refused(self.env.tenant.boot(boot)):
                return
        raise errors.CannotTell(
            'with nothing racing, a host in the aggregate refused its flavor'
        )


class AddHosts(FilterProbe):
    name = 'add-hosts'
    creates = 'an aggregate; a server on each host'

    def trial(self) -> base.Observation:
        aggregate = self.keyed_aggregate()
        flavor = self.env.flavor(self.hosts, keys=[aggregate.name])
        pacing.at_once(aggregate.add, self.hosts)
        listed = len(aggregate.host_names())
        servers = self.env.tenant.boot(
            *(tenant.Boot(flavor, host) for host in self.hosts)
        )
        unseen = self.refused(servers)
        if unseen:
            self.require_room(
                [h for h, s in zip(self.hosts, servers) if not s.active],
                each=1,
            )
        added = len(self.hosts)
        return base.Observation(
            listed == added and not unseen,
            f'{added} hosts added, {listed} listed, '
            f'{added - unseen} schedulable',
        )


class RemoveHosts(FilterProbe):
    name = 'remove-hosts'
    creates = f'an aggregate; {SAMPLES} servers'

    def trial(self) -> base.Observation:
        aggregate = self.keyed_aggregate()
        flavor = self.env.flavor(self.hosts, keys=[aggregate.name])
        for host in self.hosts:
            aggregate.add(host)
        with self.env.cleanup.scope():
            self.require_placed(tenant.Boot(flavor))
        # Full hosts would refuse the servers too, and pass for removed.
        self.require_room(self.hosts, each=1)
        pacing.at_once(aggregate.remove, self.hosts)
        servers = self.env.tenant.boot(*[tenant.Boot(flavor)] * SAMPLES)
        placed = SAMPLES - self.refused(servers)
        return base.Observation(
            not placed,
            f'{len(self.hosts)} hosts removed; {placed} of {SAMPLES} '
            f'servers still went to them',
        )


class SetMetadata(FilterProbe):
    name = 'set-metadata'
    keys = 10
    creates = f'an aggregate with {keys} keys; {SAMPLES} servers'
    least_hosts = 1

    def trial(self) -> base.Observation:
        aggregate = self.env.aggregate()
        aggregate.add(self.hosts[0])
        keys = [f'{aggregate.name}-{n}' for n in range(self.keys)]
        flavor = self.env.flavor(self.hosts, keys=keys)
        self.require_room(self.hosts[:1], each=SAMPLES)
        pacing.at_once(aggregate.set_key, keys)
        servers = self.env.tenant.boot(*[tenant.Boot(flavor)] * SAMPLES)
        return base.Observation(
            not self.refused(servers),
            f'{self.keys} keys set; servers that need them all: '
            f'{tenant.tally(servers)}',
        )


class BeyondLimit(FilterProbe):
    """The one host that passes the filters is not in placement's answer."""

    name = 'beyond-limit'
    creates = 'an aggregate; a server that only the filter keeps on its host'
    least_hosts = 1

    def prepare(self) -> None:
        # First, as most clouds are too small and it needs no server.
        self._beyond(self.env.hosts)
        super().prepare()
        self.aggregate = self.keyed_aggregate()
        self.host = self._beyond(self.hosts)
        self.aggregate.add(self.host)
        # No trait, or placement would do the narrowing. The control has
        # shown that the filter keeps the server on our host.
        self.flavor = self.env.flavor(None, keys=[self.aggregate.name])
        with self.env.cleanup.scope():
            named = tenant.Boot(self.flavor, self.host)
            if self.refused(self.env.tenant.boot(named)):
                raise errors.CannotTell(
                    f'{self.host.name} refused the flavor when named'
                )

    def trial(self) -> base.Observation:
        self._beyond([self.host])
        servers = self.env.tenant.boot(tenant.Boot(self.flavor))
        if servers[0].active and servers[0].host != self.host.name:
            raise errors.CannotTell(
                f'the server went to {servers[0].host}: a scheduler lacks '
                'AggregateInstanceExtraSpecsFilter'
            )
        return base.Observation(
            not self.refused(servers),
            f"only a host past placement's first "
            f'{self.env.placement_limit} fits: {tenant.tally(servers)}',
        )

    def _beyond(self, hosts: Sequence[hosts_api.Host]) -> hosts_api.Host:
        limit = self.env.placement_limit
        cut_off = self._candidates() - self._candidates(limit=limit)
        for host in hosts:
            if host.provider in cut_off:
                return host
        raise errors.CannotTell(
            f"none of the hosts lies past placement's first {limit} results"
        )

    def _candidates(self, **query: int) -> set[str]:
        size = ','.join(f'{k}:{n}' for k, n in self.env.small.items())
        reply = self.env.cloud.placement.get(
            '/allocation_candidates',
            resources=size,
            root_required='!COMPUTE_STATUS_DISABLED',
            **query,
        )
        return {
            provider
            for candidate in reply['allocation_requests']
            for provider in candidate['allocations']
        }
