import threading

from nova.compute import api as compute_api
from nova.conductor import manager
from oslo_limit import fixture as limit_fixture
from oslo_utils.fixture import uuidsentinel as uuids

from nova_saferaces.api import usage
from nova_saferaces.db import leases
from tests import functional
from tests.functional import base
from tests.functional import interleave


class QuotaTestCase(base.Cloud):
    def hold_back_builds(self):
        """No server gets past its build request until the event is set."""
        go = threading.Event()
        self.addCleanup(go.set)

        def wait(real, *args, **kwargs):
            go.wait(base.DEADLINE)
            return real(*args, **kwargs)

        self.wrap(manager.ComputeTaskManager, '_schedule_instances', wait)
        return go

    def assert_exactly_ten_of_twenty(self):
        self.options(lease_waiters=20)  # On a slow machine a holder stalls.
        go = self.hold_back_builds()
        self.wrap(
            compute_api.API, '_provision_instances', self.meeting(20).before
        )
        responses = interleave.at_once(*[self.ask_to_boot] * 20)
        go.set()

        statuses = self.statuses()
        with self.unless('boots beyond the quota are accepted'):
            self.assertEqual(
                [202] * 10 + [403] * 10,
                sorted(r.status_code for r in responses),
            )
        self.assertEqual({'ACTIVE': 10}, statuses)
        self.assert_ledger_matches_servers()

    def use_unified_limits(self, **limits):
        self.flags(driver='nova.quota.UnifiedLimitsDriver', group='quota')
        roomy = dict.fromkeys(
            (
                'servers',
                'class:VCPU',
                'class:MEMORY_MB',
                'class:DISK_GB',
                'server_metadata_items',
                'server_injected_files',
                'server_groups',
                'server_group_members',
            ),
            10**6,
        )
        self.useFixture(limit_fixture.LimitFixture({**roomy, **limits}, {}))
        # From Nova 31 it would ask keystone which limits are registered.
        self.stub_out('nova.limit.utils.should_enforce', lambda e: True)


class ParallelBoots(QuotaTestCase):
    @base.race
    def test_counted_in_the_cells(self):
        self.flags(instances=10, group='quota')
        self.assert_exactly_ten_of_twenty()

    @functional.slow
    @base.race
    def test_counted_in_placement(self):
        self.flags(cores=10, count_usage_from_placement=True, group='quota')
        self.assert_exactly_ten_of_twenty()

    @functional.slow
    @base.race
    def test_counted_by_unified_limits(self):
        self.use_unified_limits(**{'class:VCPU': 10})
        self.assert_exactly_ten_of_twenty()


class Admission(QuotaTestCase):
    HOSTS = 1

    @base.race
    def test_a_range_gets_what_unbuilt_servers_leave(self):
        self.flags(instances=3, group='quota')
        go = self.hold_back_builds()
        self.ask_to_boot()
        self.ask_to_boot(max_count=5)
        go.set()

        with self.unless('the range takes what an unbuilt server needs'):
            self.assertEqual({'ACTIVE': 3}, self.statuses())

    def assert_last_slot_is_given_while_a_build_is_half_way(self):
        half_way = interleave.Gate()
        self.wrap(
            manager.ComputeTaskManager, '_recheck_quota', half_way.before
        )
        self.ask_to_boot()
        half_way.wait_until_reached()
        codes = [self.ask_to_boot().status_code for _ in range(2)]
        half_way.open()

        self.assertEqual([202, 403], codes)
        self.assertEqual({'ACTIVE': 2}, self.statuses())

    def test_a_server_in_a_cell_and_unbuilt_is_counted_once(self):
        self.flags(instances=2, group='quota')
        self.assert_last_slot_is_given_while_a_build_is_half_way()

    def test_a_server_claimed_and_unbuilt_is_counted_once(self):
        self.flags(cores=2, count_usage_from_placement=True, group='quota')
        self.assert_last_slot_is_given_while_a_build_is_half_way()

    def test_a_slow_request_does_not_hold_up_its_project(self):
        slow = interleave.Gate()
        self.wrap(compute_api.API, '_validate_vol_az_for_create', slow.before)
        first = interleave.start(self.ask_to_boot)
        slow.wait_until_reached()

        self.assertEqual('ACTIVE', self.boot()['status'])
        slow.open()
        self.assertEqual(202, first.result(60).status_code)
        self.assertEqual({'ACTIVE': 2}, self.statuses())

    def test_a_slow_count_does_not_either(self):
        self.flags(instances=10, group='quota')
        slow = interleave.Gate()
        self.wrap(usage.Correction, 'in_cells', slow.before)
        first = interleave.start(self.ask_to_boot)
        slow.wait_until_reached()

        self.assertEqual(202, self.ask_to_boot(max_count=2).status_code)
        slow.open()
        self.assertEqual(202, first.result(60).status_code)
        self.assertEqual({'ACTIVE': 3}, self.statuses())

    def test_a_request_that_stalls_past_its_reservation_counts_again(self):
        self.flags(instances=1, group='quota')
        go = self.hold_back_builds()
        stall = interleave.Gate()
        self.wrap(usage.Correction, 'in_cells', stall.before)
        stalled = interleave.start(self.ask_to_boot)
        stall.wait_until_reached()
        interleave.expire_leases('admitted:')

        self.assertEqual(202, self.ask_to_boot().status_code)
        stall.open()
        self.assertEqual(403, stalled.result(60).status_code)
        go.set()
        self.assertEqual({'ACTIVE': 1}, self.statuses())

    def test_a_flavor_that_is_valid_only_with_its_image_is_admitted(self):
        uefi = {'hw_firmware_type': 'uefi', 'hw_machine_type': 'q35'}
        image = self.glance.create(
            None, {**self.glance.image1, 'id': uuids.uefi, 'properties': uefi}
        )
        flavor = self.make_flavor(**{'hw:mem_encryption': 'true'})
        response = self.ask_to_boot(flavor, imageRef=image['id'])
        self.assertEqual(202, response.status_code)
        self.all_settled()

    def test_a_timed_out_turn_is_a_503(self):
        self.flags(instances=10, group='quota')
        self.options(lease_wait=0)
        with leases.hold(f'quota:{self.api.project_id}'):
            self.assertEqual(503, self.ask_to_boot().status_code)
