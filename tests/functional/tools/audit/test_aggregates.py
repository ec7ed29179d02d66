import fixtures
from nova import objects
from nova.virt import fake

from nova_saferaces.api.aggregates import AggregateAPI
from tests.functional import faults
from tests.functional.base import HOST
from tests.functional.base import new_uuids
from tests.functional.base import only_on_stock
from tests.functional.tools.audit import base

STOCK_CHECK = 'ensure_no_instances_need_to_move_az_when_host_removed'


class Aggregates(base.Audited):
    HOSTS = 2

    def aggregate(self, name, *hosts, zone=None):
        body = {'name': name, 'availability_zone': zone}
        made = self.api.post_aggregate({'aggregate': body})
        for host in hosts:
            self.api.add_host_to_aggregate(made['id'], host)
        return made

    def mirrored(self):
        return {
            provider['name']: set(
                self._get_provider_aggregates(provider['uuid'])
            )
            for provider in self._get_all_providers()
        }

    def put_in(self, name, *aggregates):
        url = f'/resource_providers/{self.node(name)}/aggregates'
        self.placement.put(url, list(aggregates), version='1.1')

    def start_host_of_two_nodes(self):
        def init_host(real, driver, host):
            real(driver, host)
            driver._set_nodes(['node-a', 'node-b'])

        self.wrap(fake.FakeDriver, 'init_host', init_host)
        uuids = dict(zip(['node-a', 'node-b'], new_uuids(2)))

        def resources(real, driver, nodename):
            return {**real(driver, nodename), 'uuid': uuids[nodename]}

        self.wrap(fake.FakeDriver, 'get_available_resource', resources)
        self.useFixture(
            fixtures.MockPatchObject(
                fake.FakeDriver,
                'get_nodenames_by_uuid',
                lambda *args, **kwargs: {u: n for n, u in uuids.items()},
            )
        )
        self._start_compute('twins')

    @only_on_stock
    def test_placement_is_brought_in_line_both_ways(self):
        self.start_host_of_two_nodes()
        pool = self.aggregate('pool', 'host0', 'twins')['uuid']
        (foreign,) = new_uuids(1)
        self.add_provider('storage')
        self.put_in('storage', pool)
        self.put_in('host0', foreign)
        self.put_in('host1', pool, foreign)
        before = self.mirrored()
        # Nova mirrors only the first node of a host.
        (second,) = (n for n in ('node-a', 'node-b') if not before[n])

        expected = {
            ('member-only-in-nova', 'host0'): True,
            ('member-only-in-nova', second): True,
            ('member-only-in-placement', 'host1'): True,
        }
        self.assertEqual(expected, self.audit())
        self.assertEqual(
            [('member-only-in-placement', 'host1')],
            list(self.audit(grace=3600)),
        )
        self.assertEqual(['done'] * 3, list(self.repair().values()))
        self.assertEqual(
            {
                'host0': {pool, foreign},
                'host1': {foreign},
                'node-a': {pool},
                'node-b': {pool},
                'storage': {pool},
            },
            self.mirrored(),
        )
        self.assertEqual({}, self.audit())
        self.assertEqual(['done'] * 3, list(self.undo().values()))
        self.assertEqual(before, self.mirrored())
        self.sql("UPDATE compute_nodes SET hypervisor_type = 'ironic'")
        self.assertEqual(['manual'] * 3, list(self.repair().values()))

    @only_on_stock
    def test_a_change_through_a_stock_api_wins(self):
        pool = self.aggregate('pool', 'host0')
        self.put_in('host0')
        self.put_in('host1', pool['uuid'])
        # Neither raises the provider's generation: placement is right for it.
        changes = iter(
            [
                {'remove_host': {'host': 'host0'}},
                None,
                {'add_host': {'host': 'host1'}},
            ]
        )

        def change_first(send):
            if change := next(changes, None):
                self.change_aggregate(pool['id'], **change).raise_for_status()
            return send()

        self.wire.on(base.is_write, change_first)
        self.assertEqual(
            {'host0': 'changed', 'host1': 'changed'}, self.repair()
        )
        self.assertEqual(
            {'host0': set(), 'host1': {pool['uuid']}}, self.mirrored()
        )

    def test_a_member_that_is_gone_costs_no_scan_of_the_archives(self):
        group = self.make_group('anti-affinity')['group']
        objects.InstanceGroup.add_members(self.context, group, new_uuids(1))
        self.sql('DROP TABLE shadow_instances')
        self.assertEqual(({}, 0), (self.audit(), self.code))

    def test_zones_and_groups_are_only_reported(self):
        self.aggregate('east', 'host0', 'host1', zone='east')
        self.aggregate('rack', 'host1', zone='east')
        west = self.aggregate('west', zone='west')
        # What two add-host calls at once leave on stock.
        objects.Aggregate.get_by_id(self.context, west['id']).add_host('host0')
        self.put_in('host0', west['uuid'], *self.mirrored()['host0'])
        groups = {}
        for name, policy, rules, hosts in (
            ('split', 'affinity', {}, 'host0 host1'),
            ('crowded', 'anti-affinity', {}, 'host1 host1'),
            (
                'roomy',
                'anti-affinity',
                {'max_server_per_host': 2},
                'host1 host1',
            ),
            ('soft', 'soft-affinity', {}, 'host0 host1'),
        ):
            groups[name] = self.make_group(policy, **rules)['group'], hosts
        for host, count in (('host0', 2), ('host1', 6)):
            self.ask_to_boot(count=count, availability_zone=f'east:{host}')
        servers = {'host0': [], 'host1': []}
        for server in self.all_settled():
            servers[server[HOST]].append(server['id'])
        for group, hosts in groups.values():
            members = [servers[host].pop() for host in hosts.split()]
            objects.InstanceGroup.add_members(self.context, group, members)

        self.assertEqual(
            {
                ('two-zones', 'host0'): False,
                ('group-policy', groups['split'][0]): False,
                ('group-policy', groups['crowded'][0]): False,
            },
            self.audit(),
        )
        self.wire.on(base.is_write, faults.down)
        self.assertEqual(['manual'] * 3, list(self.repair().values()))


class TwoZones(base.Audited):
    HOSTS = 2

    def add_to_zone(self, zone):
        """As the second of two stock calls that overlapped did."""
        body = {'aggregate': {'name': zone, 'availability_zone': zone}}
        number = self.api.post_aggregate(body)['id']
        objects.Aggregate.get_by_id(self.context, number).add_host('host0')
        return number

    def leave(self, aggregate):
        action = {'remove_host': {'host': 'host0'}}
        return self.change_aggregate(aggregate, **action).status_code

    def test_the_remedy_works_for_a_host_that_has_servers(self):
        body = {'aggregate': {'name': 'east', 'availability_zone': 'east'}}
        east = self.api.post_aggregate(body)['id']
        self.change_aggregate(east, add_host={'host': 'host0'})
        self.assertEqual(
            'ACTIVE', self.boot(availability_zone='east')['status']
        )
        west = self.add_to_zone('west')
        self.assertIn(('two-zones', 'host0'), self.audit())
        if hasattr(AggregateAPI.__base__, STOCK_CHECK):
            self.assertEqual(409, self.leave(east))
        self.assertEqual(200, self.leave(west))
        self.assertNotIn(('two-zones', 'host0'), self.audit())
