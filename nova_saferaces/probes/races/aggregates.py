"""Do the schedulers and the records keep aggregate changes made at once?"""

from __future__ import annotations

from collections.abc import Sequence

from nova_saferaces.probes import cloud
from nova_saferaces.probes import errors
from nova_saferaces.probes import hosts as hosts_api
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

    def keyed_aggregate(
        self, hosts: Sequence[hosts_api.Host] | None
    ) -> hosts_api.Aggregate:
        """A new aggregate, with a key that `boot` needs from now on."""
        aggregate = self.env.aggregate()
        aggregate.set_key(aggregate.name)
        self.flavor = self.env.flavor(hosts, keys=[aggregate.name])
        return aggregate

    def require_placed(self, host: hosts_api.Host | None = None) -> None:
        # The first boot may outrun the news of the change.
        for _ in range(CONTROL_ATTEMPTS):
            if not _refused(self.boot(host=host)):
                return
        raise errors.CannotTell(
            'with nothing racing, a host in the aggregate refused its flavor'
        )

    def _control(self) -> None:
        aggregate = self.keyed_aggregate(self.hosts)
        if not _refused(self.boot(host=self.hosts[0])):
            raise errors.CannotTell(
                'AggregateInstanceExtraSpecsFilter is not enabled: a host '
                'outside the aggregate took its flavor'
            )
        aggregate.add(self.hosts[0])
        self.require_placed(self.hosts[0])


def _refused(servers: Sequence[tenant.Server]) -> int:
    """How many the filters refused. Any other failure proves nothing."""
    for server in servers:
        # An outage or a timeout gives NoValidHost with another reason.
        filtered = server.no_valid_host and 'not enough hosts' in server.fault
        if not server.active and not filtered:
            raise errors.CannotTell(f'a build failed: {server.fault}')
    return sum(server.no_valid_host for server in servers)


class AddHosts(FilterProbe):
    name = 'add-hosts'
    creates = 'an aggregate; a server on each host'

    def trial(self) -> base.Observation:
        aggregate = self.keyed_aggregate(self.hosts)
        cloud.at_once(aggregate.add, self.hosts)
        listed = len(aggregate.host_names())
        servers = self.env.tenant.boot(
            *(tenant.Boot(self.flavor, host) for host in self.hosts)
        )
        unseen = _refused(servers)
        if unseen:
            failed = [h for h, s in zip(self.hosts, servers) if not s.active]
            self.require_room(failed, each=1)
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
        aggregate = self.keyed_aggregate(self.hosts)
        for host in self.hosts:
            aggregate.add(host)
        with self.env.cleanup.scope():
            self.require_placed()
        # Full hosts would refuse the servers too, and pass for removed.
        self.require_room(self.hosts, each=1)
        cloud.at_once(aggregate.remove, self.hosts)
        placed = SAMPLES - _refused(self.boot(SAMPLES))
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
        self.flavor = self.env.flavor(self.hosts, keys=keys)
        self.require_room(self.hosts[:1], each=SAMPLES)
        cloud.at_once(aggregate.set_key, keys)
        servers = self.boot(SAMPLES)
        return base.Observation(
            not _refused(servers),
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
        self.host = self._beyond(self.hosts)
        # No trait, or placement would do the narrowing. The control has
        # shown that the filter keeps the server on our host.
        self.keyed_aggregate(hosts=None).add(self.host)
        with self.env.cleanup.scope():
            if _refused(self.boot(host=self.host)):
                raise errors.CannotTell(
                    f'{self.host.name} refused the flavor when named'
                )

    def trial(self) -> base.Observation:
        self._beyond([self.host])
        servers = self.boot()
        if servers[0].active and servers[0].host != self.host.name:
            raise errors.CannotTell(
                f'the server went to {servers[0].host}: a scheduler lacks '
                'AggregateInstanceExtraSpecsFilter'
            )
        return base.Observation(
            not _refused(servers),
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
        candidates = reply['allocation_requests']
        return {uuid for each in candidates for uuid in each['allocations']}


class TwoZones(base.Probe):
    name = 'two-zones'
    creates = (
        'two zones; one empty host that is in no zone joins them, and is '
        'DISABLED meanwhile'
    )

    def prepare(self) -> None:
        zoned = self.env.hosts_in_zones()
        unzoned = [host for host in self.env.hosts if host.name not in zoned]
        spare = [host for host in unzoned if not host.usage()]
        [self.host] = base.take(spare, 1, 1, 'empty hosts in no zone')
        # A tenant's server that landed here would be tied to our zone.
        self.env.disable(self.host)
        if self.host.usage():
            raise errors.CannotTell(f'{self.host.name} is no longer empty')
        with self.env.cleanup.scope():
            self.env.aggregate(as_zone=True).add(self.host)
            second = self.env.aggregate(as_zone=True)
            if second.add(self.host, allow=[409]) != 409:
                raise errors.CannotTell(
                    'with nothing racing, the host was let into two zones'
                )

    def trial(self) -> base.Observation:
        zones = [self.env.aggregate(as_zone=True) for _ in range(2)]
        statuses = sorted(
            cloud.at_once(lambda z: z.add(self.host, allow=[409]), zones)
        )
        joined = sum(self.host.name in zone.host_names() for zone in zones)
        return base.Observation(
            joined == 1 and statuses == [200, 409],
            f'the host is in {joined} of 2 zones; the calls got '
            f'{statuses[0]} and {statuses[1]}',
        )


class Membership(base.Probe):
    """Nova copies each change to placement in a separate write."""

    name = 'membership'
    aggregates = 6
    creates = f'{aggregates} aggregates'

    def prepare(self) -> None:
        self.hosts = base.take(self.env.hosts, 2, 2, 'hosts')
        with self.env.cleanup.scope():
            aggregate = self.env.aggregate()
            for host in self.hosts:
                aggregate.add(host)
            if aggregate.providers() != {h.provider for h in self.hosts}:
                raise errors.CannotTell(
                    'with nothing racing, Nova does not mirror aggregates '
                    'to placement'
                )

    def trial(self) -> base.Observation:
        joining, wavering = self.hosts
        aggregates = [self.env.aggregate() for _ in range(self.aggregates)]
        changes = []
        for aggregate in aggregates:
            changes += [
                (aggregate.add, joining),
                (aggregate.add, wavering),
                (aggregate.remove, wavering),
            ]
        # A call may lose to its opposite; the records must agree even so.
        statuses = cloud.at_once(
            lambda change: change[0](change[1], [404, 409, 500]), changes
        )
        providers = {host.name: host.provider for host in self.hosts}
        differing = lost = 0
        for aggregate in aggregates:
            listed = {providers[name] for name in aggregate.host_names()}
            differing += listed != aggregate.providers()
            lost += joining.provider not in listed
        return base.Observation(
            not differing and not lost and 500 not in statuses,
            f'after {len(changes)} calls, Nova and placement differ on '
            f'{differing} of {len(aggregates)} aggregates; {lost} lack '
            f'the host that only joined; '
            f'{statuses.count(500)} calls got a 500',
        )
