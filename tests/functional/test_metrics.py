"""The services record what the metrics are said to count."""

import collections

import fixtures

from nova_saferaces import metrics
from tests.functional import base
from tests.functional import faults


class Tally(collections.Counter):
    def record(self, family, label, value):
        self[family, label] += value if family == 'events' else 1

    def __bool__(self):
        return True


class MetricsTest(base.Cloud):
    HOSTS = 2

    def test_each_event_is_counted_once(self):
        tally = Tally()
        self.useFixture(fixtures.MockPatchObject(metrics, '_recorder', tally))

        def events():
            return [
                tally['events', event]
                for event in (
                    metrics.CONFLICT,
                    metrics.DUPLICATE_ABSORBED,
                    metrics.STALE_VIEW_CORRECTED,
                )
            ]

        spec, servers = self.spec(), base.new_uuids(1)
        self.select(spec, servers)
        self.assertEqual([0, 0, 0], events())
        self.assertEqual(1, tally['lease_waits', 'claim'])
        for phase in ('total', 'recall', 'observe', 'decide', 'commit'):
            self.assertEqual(1, tally['phases', phase])

        self.select(spec, servers)
        self.assertEqual([0, 1, 0], events())

        self.api.post_aggregate({'aggregate': {'name': 'new'}})
        self.select(self.spec(), base.new_uuids(1))
        self.assertEqual([0, 1, 1], events())

        def fill_the_hosts_first(send):
            self.wire.heal()
            for host in self.hosts:
                provider = self._get_provider_uuid_by_name(host)
                url = f'/resource_providers/{provider}/inventories'
                body = self.placement.get(url).body
                body['inventories']['VCPU']['total'] = 1
                body['inventories']['VCPU']['max_unit'] = 1
                self._update_inventory(provider, body)
            return send()

        self.wire.on(faults.is_claim, fill_the_hosts_first)
        self.assertEqual([], self.hosts_offered(self.flavor))
        self.assertEqual([1, 1, 1], events())

        self.wire.on(faults.anything, faults.down)
        self.hosts_offered(self.flavor)
        reasons = ('', 'no_candidates', 'placement_down')
        self.assertEqual(
            [3, 1, 1], [tally['events', f'request:{r}'] for r in reasons]
        )
