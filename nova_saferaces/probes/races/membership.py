"""Do the records of membership survive changes made at once?"""

from __future__ import annotations

from nova_saferaces.probes import errors
from nova_saferaces.probes import pacing
from nova_saferaces.probes.races import base


class TwoZones(base.Probe):
    name = 'two-zones'
    creates = (
        'two zones; one empty host that is in no zone joins them, and is '
        'DISABLED meanwhile'
    )

    def prepare(self) -> None:
        listed = self.env.cloud.compute.get('/os-aggregates')['aggregates']
        zoned = {
            name
            for aggregate in listed
            if aggregate['availability_zone']
            for name in aggregate['hosts']
        }
        spare = self.env.empty(
            host for host in self.env.hosts if host.name not in zoned
        )
        [self.host] = base.take(spare, 1, 1, 'empty hosts in no zone')
        # A tenant's server that landed here would be tied to our zone.
        self.env.disable(self.host)
        if not self.env.empty([self.host]):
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
            pacing.at_once(lambda z: z.add(self.host, allow=[409]), zones)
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
        statuses = pacing.at_once(
            lambda change: change[0](change[1], [404, 409, 500]), changes
        )
        providers = {host.name: host.provider for host in self.hosts}
        differing = sum(
            {providers[name] for name in aggregate.host_names()}
            != aggregate.providers()
            for aggregate in aggregates
        )
        lost = sum(joining.name not in a.host_names() for a in aggregates)
        return base.Observation(
            not differing and not lost and 500 not in statuses,
            f'after {len(changes)} calls, Nova and placement differ on '
            f'{differing} of {len(aggregates)} aggregates; {lost} lack '
            f'the host that only joined; '
            f'{statuses.count(500)} calls got a 500',
        )
