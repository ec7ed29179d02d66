"""Each operation that Nova checks against a limit, however it counts."""

import functools
import threading

from nova import objects
from nova.compute import api as compute_api
from nova.compute import manager as compute_manager
from nova.conductor import manager
from nova.tests.unit import fake_crypto

from nova_saferaces.api import admission
from tests.functional import base
from tests.functional import interleave
from tests.functional.api import test_quota


class LimitsTestCase(test_quota.QuotaTestCase):
    HOSTS = 2

    def hold_back(self, owner, name):
        go = threading.Event()
        self.addCleanup(go.set)

        def wait(real, *args, **kwargs):
            go.wait(base.DEADLINE)
            return real(*args, **kwargs)

        self.wrap(owner, name, wait)
        return go

    def ask(self, server, action, arguments=None):
        path = f'/servers/{server["id"]}/action'
        return self.call('POST', path, {action: arguments})

    def ask_to_resize(self, server, flavor):
        return self.ask(server, 'resize', {'flavorRef': flavor})

    def assert_codes(self, expected, responses):
        with self.unless('the quota is overrun'):
            self.assertEqual(expected, [r.status_code for r in responses])

    def resize_two_from_1_to_4_cores(self):
        large = self.make_flavor(4)
        servers = [self.boot(), self.boot()]
        go = self.hold_back(manager.ComputeTaskManager, '_cold_migrate')
        self.wrap(compute_api.API, 'resize', self.meeting(2).before)
        responses = interleave.at_once(
            *(functools.partial(self.ask_to_resize, s, large) for s in servers)
        )
        go.set()

        statuses = self.statuses()
        responses.sort(key=lambda response: response.status_code)
        self.assert_codes([202, 403], responses)
        self.assertEqual({'ACTIVE': 1, 'VERIFY_RESIZE': 1}, statuses)


class Resizes(LimitsTestCase):
    @base.race
    def test_two_counted_in_the_cells(self):
        self.flags(cores=6, group='quota')
        self.resize_two_from_1_to_4_cores()

    @base.race
    def test_two_counted_in_placement(self):
        self.flags(cores=6, count_usage_from_placement=True, group='quota')
        self.resize_two_from_1_to_4_cores()

    @base.race
    def test_two_counted_by_unified_limits(self):
        self.use_unified_limits(**{'class:VCPU': 6})
        self.resize_two_from_1_to_4_cores()

    def boot_twice_while_a_resize_waits_at(self, owner, step):
        server = self.boot()
        gate = interleave.Gate()
        self.wrap(owner, step, gate.before)
        self.ask_to_resize(server, self.make_flavor(4))
        gate.wait_until_reached()
        responses = [self.ask_to_boot(), self.ask_to_boot()]
        gate.open()

        statuses = self.statuses()
        self.assert_codes([202, 403], responses)
        self.assertEqual({'ACTIVE': 1, 'VERIFY_RESIZE': 1}, statuses)

    @base.race
    def test_boots_get_what_a_resize_leaves(self):
        self.flags(cores=5, group='quota')
        self.boot_twice_while_a_resize_waits_at(
            compute_manager.ComputeManager, '_finish_resize'
        )

    def test_a_resize_that_has_claimed_is_counted_once(self):
        self.flags(cores=6, count_usage_from_placement=True, group='quota')
        self.boot_twice_while_a_resize_waits_at(
            compute_manager.ComputeManager, '_finish_resize'
        )

    @base.race
    def test_a_resize_gets_what_an_unbuilt_server_leaves(self):
        self.flags(cores=4, group='quota')
        server = self.boot()
        go = self.hold_back_builds()
        responses = [
            self.ask_to_boot(),
            self.ask_to_resize(server, self.make_flavor(4)),
        ]
        go.set()

        self.all_settled()
        self.assert_codes([202, 403], responses)

    @base.as_on_stock
    def test_one_that_failed_takes_nothing_during_a_later_move(self):
        self.flags(cores=12, group='quota')
        server = self.boot()
        self.ask_to_resize(server, self.make_flavor(12))  # Fits no host.
        self.assertEqual('ACTIVE', self.settled(server)['status'])
        go = self.hold_back(manager.ComputeTaskManager, '_cold_migrate')
        self.act(server, 'migrate')

        self.assertEqual(202, self.ask_to_boot().status_code)
        go.set()
        self.assertEqual({'ACTIVE': 1, 'VERIFY_RESIZE': 1}, self.statuses())

    @base.race
    def test_a_revert_to_a_larger_flavor_is_counted(self):
        self.flags(cores=4, group='quota')
        server = self.boot(self.make_flavor(4))
        self.ask_to_resize(server, self.flavor)
        self.settled(server)
        go = self.hold_back(compute_manager.ComputeManager, 'revert_resize')
        responses = [self.ask(server, 'revertResize'), self.ask_to_boot()]
        go.set()

        self.all_settled()
        self.assert_codes([202, 403], responses)


class Returns(LimitsTestCase):
    """Servers that come back into the count."""

    @base.race
    def test_two_restores_share_one_slot(self):
        self.flags(reclaim_instance_interval=3600)
        servers = [self.boot(), self.boot()]
        for server in servers:
            self.api.delete_server(server['id'])
            self.settled(server)
        self.flags(instances=1, group='quota')
        go = self.hold_back(compute_manager.ComputeManager, 'restore_instance')
        responses = [self.ask(server, 'restore') for server in servers]
        go.set()

        self.settled(servers[0])
        self.assert_codes([202, 403], responses)

    def shelve_two_and_boot_two(self):
        servers = [self.boot(), self.boot()]
        for server in servers:
            self.act(server, 'shelve')
        self.until(lambda: self.all_settled() and not self.ledger())
        self.boot(count=2)
        return servers

    def unshelve_both(self, servers):
        go = self.hold_back_builds()
        responses = [self.ask(server, 'unshelve') for server in servers]
        go.set()

        statuses = self.statuses()
        self.assert_codes([202, 403], responses)
        self.assertEqual({'ACTIVE': 3, 'SHELVED_OFFLOADED': 1}, statuses)

    @base.race
    def test_two_unshelves_counted_in_placement(self):
        self.flags(cores=3, count_usage_from_placement=True, group='quota')
        self.unshelve_both(self.shelve_two_and_boot_two())

    @base.race
    def test_two_unshelves_counted_by_unified_limits(self):
        self.use_unified_limits(**{'class:VCPU': 3})
        self.unshelve_both(self.shelve_two_and_boot_two())


class Members(LimitsTestCase):
    def boot_four_times(self, count):
        group = self.make_group('soft-anti-affinity')
        self.wrap(
            compute_api.API, '_provision_instances', self.meeting(4).before
        )
        ask = functools.partial(self.ask_to_boot, count=count, hints=group)
        responses = interleave.at_once(*[ask] * 4)
        statuses = self.statuses()
        return sorted(responses, key=lambda r: r.status_code), statuses

    @base.race
    def test_four_boots_get_two_places(self):
        self.flags(server_group_members=2, group='quota')
        responses, statuses = self.boot_four_times(count=1)
        self.assert_codes([202, 202, 403, 403], responses)
        self.assertEqual({'ACTIVE': 2}, statuses)
        self.assert_ledger_matches_servers()

    @base.race
    def test_one_of_four_pairs_gets_three_places(self):
        self.flags(server_group_members=3, instances=20, group='quota')
        responses, statuses = self.boot_four_times(count=2)
        self.assert_codes([202, 403, 403, 403], responses)
        self.assertEqual({'ACTIVE': 2}, statuses)


class LastRow(LimitsTestCase):
    HOSTS = 1

    def assert_second_is_refused(self, ask, owner, write, accepted):
        """The first has passed its check, and not yet written its row."""
        checked = interleave.Gate()
        self.wrap(owner, write, checked.before)
        first = interleave.start(lambda: ask('a'))
        checked.wait_until_reached()
        waits = threading.Event()
        self.wrap(
            admission,
            '_reserve_exactly',
            lambda real, *args: waits.set() or real(*args),
        )
        second = interleave.start(lambda: ask('b'))
        self.until(lambda: waits.is_set() or second.done())
        checked.open()

        self.assert_codes(
            [accepted, 403], [first.result(60), second.result(60)]
        )

    def import_two_key_pairs(self):
        def ask(name):
            key = {
                'name': name,
                'public_key': fake_crypto.get_ssh_public_key(),
            }
            return self.call('POST', '/os-keypairs', {'keypair': key})

        self.assert_second_is_refused(ask, objects.KeyPair, 'create', 201)

    def make_two_groups(self):
        def ask(name):
            body = {'server_group': {'name': name, 'policy': 'affinity'}}
            return self.call('POST', '/os-server-groups', body)

        self.assert_second_is_refused(
            ask, objects.InstanceGroup, 'create', 200
        )

    @base.race
    def test_key_pairs(self):
        self.flags(key_pairs=1, group='quota')
        self.import_two_key_pairs()

    @base.race
    def test_key_pairs_under_unified_limits(self):
        self.use_unified_limits(server_key_pairs=1)
        self.import_two_key_pairs()

    @base.race
    def test_server_groups(self):
        self.flags(server_groups=1, recheck_quota=False, group='quota')
        self.make_two_groups()

    @base.race
    def test_server_groups_under_unified_limits(self):
        self.use_unified_limits(server_groups=1)
        self.make_two_groups()

    @base.race
    def test_members_under_unified_limits(self):
        self.use_unified_limits(server_group_members=1)
        group = self.make_group('affinity')
        self.assert_second_is_refused(
            lambda name: self.ask_to_boot(hints=group, name=name),
            objects.InstanceGroup,
            'add_members',
            202,
        )
        self.assertEqual({'ACTIVE': 1}, self.statuses())
