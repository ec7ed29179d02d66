"""A request claims once, for all its servers or none."""

import functools
import threading

from nova import exception
from nova.scheduler import manager as stock_manager
from nova.virt import fake
from placement import db_api as placement_db
from placement.db.sqlalchemy import models as placement_models

from nova_saferaces.claims import request
from nova_saferaces.db import leases
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave


class ClaimTestCase(base.Cloud):
    SCHEDULERS = 2

    def outcome(self, *args, **kwargs):
        """The hosts and alternates, or the name of the exception."""
        try:
            answer = self.select(*args, **kwargs)
        except Exception as error:
            return type(error).__name__
        return [[each.service_host for each in hosts] for hosts in answer]

    def assert_claimed_once(self, uuids, *outcomes, vcpus=1):
        for outcome in outcomes:
            self.assertIsInstance(outcome, list)
            self.assertEqual(outcomes[0], outcome)
        expected = {
            uuid: {hosts[0]: vcpus} for uuid, hosts in zip(uuids, outcomes[0])
        }
        self.assertEqual(expected, self.ledger())

    def reason(self, spec, uuids):
        error = self.assertRaises(
            exception.NoValidHost, self.select, spec, uuids
        )
        return str(error)


class Repeats(ClaimTestCase):
    def in_turn(self, spec, uuids):
        return [
            self.outcome(spec, uuids, scheduler=scheduler)
            for scheduler in self.schedulers
        ]

    @base.race
    def test_in_turn(self):
        self.flags(host_subset_size=1, group='filter_scheduler')
        uuids = base.new_uuids(4)
        first = self.outcome(self.spec(), uuids)
        self.set_service(first[0][0], status='disabled')

        repeats = self.in_turn(self.spec(), uuids)

        with self.unless('a repeat chooses and claims anew'):
            self.assert_claimed_once(uuids, first, *repeats)

    @base.race
    def test_when_the_first_took_the_last_slot(self):
        spec, uuids = self.spec(self.make_flavor(vcpus=10)), base.new_uuids(3)
        first, repeat = self.in_turn(spec, uuids)

        self.assertIsInstance(first, list)
        with self.unless('the repeat is refused for its own claims'):
            self.assertIsInstance(repeat, list)
        self.assert_claimed_once(uuids, first, repeat, vcpus=10)

    @base.race
    def test_at_once_on_two_schedulers(self):
        spec, uuids = self.spec(), base.new_uuids(2)
        # Both have read that nothing is held, and then write in turn.
        turn = threading.Lock()

        def in_turn(send):
            with turn:
                return send()

        self.wire.on(faults.is_claim, in_turn)
        self.wire.on(faults.is_claim, self.meeting(2).before)

        outcomes = interleave.at_once(
            *(
                functools.partial(self.outcome, spec, uuids, scheduler=each)
                for each in self.schedulers
            )
        )

        with self.unless("one copy fails on the other's claim"):
            self.assertNotIn('AllocationUpdateFailed', outcomes)
        self.assert_claimed_once(uuids, *outcomes)

    def test_after_a_stock_scheduler_answered(self):
        spec, uuids = self.spec(self.make_flavor(vcpus=10)), base.new_uuids(3)
        stock = functools.partial(
            stock_manager.SchedulerManager.select_destinations,
            self.schedulers[0].manager,
            self.new_context(),
        )
        for some in (uuids[:1], uuids[1:2]):
            stock(spec_obj=spec.obj_clone(), instance_uuids=some)
        before = self.ledger()

        outcomes = self.in_turn(spec, uuids)

        self.assert_claimed_once(uuids, *outcomes, vcpus=10)
        self.assertLessEqual(before.items(), self.ledger().items())

    def test_a_scheduler_that_stalls_past_its_lease_adds_nothing(self):
        spec, uuids = self.spec(), base.new_uuids(2)
        stall = interleave.Gate()
        self.wire.on(faults.is_claim, stall.before)
        stalled = interleave.start(lambda: self.outcome(spec, uuids))
        stall.wait_until_reached()
        interleave.expire_leases('claim:')
        self.set_service('host0', status='disabled')

        second = self.outcome(spec, uuids)
        stall.open()

        self.assert_claimed_once(uuids, second, stalled.result(60))

    @base.race
    def test_a_late_copy_for_a_deleted_server_claims_nothing(self):
        server = self.boot()
        self._delete_server(server)

        self.outcome(self.spec(), [server['id']])

        with self.unless('a deleted server holds a claim'):
            self.assertEqual({}, self.ledger())

    def test_a_server_is_scheduled_anew_once_its_claim_is_gone(self):
        spec, uuids = self.spec(), base.new_uuids(1)
        context = self.new_context()
        self.select(spec, uuids, context)
        self._delete_server_allocations(uuids[0])

        self.assert_claimed_once(uuids, self.outcome(spec, uuids, context))

    def test_switched_off_it_is_stock(self):
        self.restart_schedulers(idempotent_claims=False)
        uuids = base.new_uuids(1)
        ((first, *_),) = self.outcome(self.spec(), uuids)
        self.outcome(self.spec(ignore_hosts=[first]), uuids)
        self.assertEqual(2, len(self.ledger()[uuids[0]]))


class LargeRequest(ClaimTestCase):
    DRIVER = 'fake.FakeDriver'

    def test_a_thousand_servers_are_claimed_once(self):
        self.assertEqual(1000, fake.FakeDriver.vcpus)
        self.options(placement_timeout=600, lease_term=600)
        self.flags(rpc_response_timeout=600)
        spec, uuids = self.spec(), base.new_uuids(1000)

        outcomes = [self.outcome(spec, uuids) for _ in range(2)]

        self.assert_claimed_once(uuids, *outcomes)


class Faults(ClaimTestCase):
    SCHEDULERS = 1

    @base.race
    def test_a_lost_reply_is_read_back(self):
        self.wire.on(faults.is_claim, faults.once(faults.lose_reply))
        uuids = base.new_uuids(1)
        outcome = self.outcome(self.spec(), uuids)
        self.assertIsInstance(outcome, list)
        with self.unless('a second host is claimed as well'):
            self.assert_claimed_once(uuids, outcome)

    @base.race
    def test_an_outage_half_way_leaves_all_or_nothing(self):
        def then_go_down(send):
            response = send()
            self.wire.on(faults.anything, faults.down)
            return response

        self.wire.on(faults.is_claim, then_go_down)
        self.outcome(self.spec(), base.new_uuids(3))
        with self.unless('some of the claims stay'):
            self.assertIn(len(self.ledger()), (0, 3))

    def test_a_request_that_does_not_fit_writes_nothing(self):
        spec = self.spec(self.make_flavor(vcpus=6))
        reason = self.reason(spec, base.new_uuids(4))
        self.assertIn('There are not enough hosts available.', reason)
        self.assertEqual(0, self.wire.count(faults.is_claim))

    @base.race
    def test_an_outage_has_its_own_reason(self):
        self.wire.on(faults.anything, faults.down)
        reason = self.reason(self.spec(), base.new_uuids(1))
        with self.unless('the reason hides the outage'):
            self.assertIn('The placement service is unavailable.', reason)

    def test_a_lease_timeout_has_its_own_reason(self):
        uuids = base.new_uuids(1)
        self.options(lease_wait=0)
        with leases.hold(request.lease_name(uuids[0])):
            reason = self.reason(self.spec(), uuids)
        self.assertIn('Timed out waiting for another request', reason)

    @base.race
    def test_a_consumer_left_empty_by_a_dead_placement_is_filled(self):
        self.options(placement_timeout=0.5)
        uuids = base.new_uuids(2)
        with placement_db.get_placement_engine().begin() as conn:
            conn.execute(
                placement_models.Consumer.__table__.insert().values(
                    uuid=uuids[1], project_id=1, user_id=1, generation=0
                )
            )
        outcome = self.outcome(self.spec(), uuids)
        with self.unless('the empty consumer blocks the claim'):
            self.assertNotEqual('AllocationUpdateFailed', outcome)
        self.assert_claimed_once(uuids, outcome)

    def test_endless_conflicts_end_in_a_refusal(self):
        self.options(claim_attempts=2)
        spec = self.spec(self.make_flavor(vcpus=10))
        rival = base.new_uuids(3)

        def lose_to_a_rival(send):
            for uuid, provider in zip(rival, self._get_all_providers()):
                body = {
                    'allocations': {
                        provider['uuid']: {'resources': {'VCPU': 1}}
                    },
                    'project_id': 'p',
                    'user_id': 'u',
                }
                self.placement.put(
                    f'/allocations/{uuid}', body, version='1.12'
                )
            response = send()
            for uuid in rival:
                self._delete_server_allocations(uuid)
            return response

        self.wire.on(faults.is_claim, lose_to_a_rival)

        self.assertIn('conflicts', self.reason(spec, base.new_uuids(1)))
        self.assertEqual({}, self.ledger())

    def test_novas_notifications_are_sent_once(self):
        self.wire.on(faults.is_claim, faults.once(faults.down))
        self.select(self.spec(), base.new_uuids(1))
        expected = [
            f'scheduler.select_destinations.{phase}'
            for phase in ('start', 'end')
        ]
        legacy = [n.event_type for n in self.notifier.notifications]
        versioned = [
            n['event_type'] for n in self.notifier.versioned_notifications
        ]
        for sent in (legacy, versioned):
            self.assertEqual(expected, [e for e in sent if 'select' in e])
