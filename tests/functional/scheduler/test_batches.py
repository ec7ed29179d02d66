"""A large request is written in batches, and is still all or nothing."""

from nova import objects

from nova_saferaces import threads
from nova_saferaces.cloud import allocations
from nova_saferaces.db import claim_journal
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave
from tests.functional.scheduler import synthetic
from tests.functional.scheduler import test_claims


class Batches(test_claims.ClaimTestCase, synthetic.Cloud):
    SCHEDULERS = 1

    def setUp(self):
        super().setUp()
        for number in range(12):
            self.add_host(f'host{number}')
        self.whole_host = self.spec(self.make_flavor(vcpus=10))
        self.uuids = base.new_uuids(11)

    def hold(self, consumer, claim):
        body = {
            **allocations.as_request(claim),
            'project_id': 'p',
            'user_id': 'u',
        }
        self.placement.put(f'/allocations/{consumer}', body, version='1.12')

    def take_hosts_meanwhile(self, count):
        """After the first batch, strangers fill hosts that were chosen."""
        self.first_batch = {}
        self.strangers = base.new_uuids(count)

        def take(send):
            response = send()
            self.first_batch = self.ledger()
            waiting = [
                entry.facts.claim
                for entry in claim_journal.of_servers(self.uuids)
                if entry.instance_uuid not in self.first_batch
            ]
            for stranger, claim in zip(self.strangers, waiting):
                self.hold(stranger, claim)
            return response

        self.wire.on(faults.is_claim, faults.once(take))

    def forget_strangers(self):
        for stranger in self.strangers:
            self._delete_server_allocations(stranger)

    def test_what_landed_is_kept_and_only_the_rest_is_chosen_again(self):
        self.take_hosts_meanwhile(1)

        outcome = self.outcome(self.whole_host, self.uuids)

        self.forget_strangers()
        self.assert_claimed_once(self.uuids, outcome, vcpus=10)
        self.assertEqual(5, len(self.first_batch))
        self.assertLessEqual(self.first_batch.items(), self.ledger().items())
        self.assertEqual(0, self.wire.count(lambda m, _: m == 'delete'))

    def test_anti_affinity_counts_what_landed(self):
        group = self.make_group('anti-affinity')['group']
        spec = self.spec(
            self.make_flavor(vcpus=1),
            instance_group=objects.InstanceGroup.get_by_uuid(
                self.context, group
            ),
        )
        spec.instance_group.hosts = []
        refusals = iter([False, True, True])

        def refuse_a_batch_and_then_a_server(send):
            return faults.busy(send) if next(refusals, False) else send()

        self.wire.on(faults.is_claim, refuse_a_batch_and_then_a_server)

        outcome = self.outcome(spec, self.uuids)

        self.assert_claimed_once(self.uuids, outcome)
        self.assertEqual(11, len({hosts[0] for hosts in outcome}))

    def test_what_landed_is_freed_if_the_rest_does_not_fit(self):
        self.take_hosts_meanwhile(2)

        reason = self.reason(self.whole_host, self.uuids)

        self.assertIn('There are not enough hosts available.', reason)
        self.assertEqual(set(self.strangers), set(self.ledger()))

    def test_what_landed_is_freed_if_placement_takes_no_more(self):
        writes = iter([True])
        self.wire.on(
            faults.is_claim,
            lambda send: send() if next(writes, False) else faults.down(send),
        )
        self.assertIn('unavailable', self.reason(self.whole_host, self.uuids))
        self.assertEqual({}, self.ledger())

    def test_a_write_that_lands_beside_a_failed_one_is_freed(self):
        both_sent, writes = self.meeting(2), iter(['first', 'fails', 'lands'])

        def write(send):
            fate = next(writes, 'later')
            if fate in ('fails', 'lands'):
                both_sent.arrive()
            return send() if fate in ('first', 'lands') else faults.down(send)

        self.wire.on(faults.is_claim, write)

        self.assertIn('unavailable', self.reason(self.whole_host, self.uuids))
        self.assertEqual({}, self.ledger())

    def test_a_landed_consumer_sorts_between_those_of_two_writes(self):
        # Or the two can lock one gap in MySQL's index, and deadlock.
        for number in range(12, 15):
            self.add_host(f'host{number}')
        uuids, both_sent, written = base.new_uuids(15), self.meeting(2), []

        def write(real, context, changes, *args):
            written.append(sorted(change.consumer for change in changes))
            if len(written) in (2, 3):
                both_sent.arrive()
            return real(context, changes, *args)

        self.wrap(allocations, 'write', write)

        outcome = self.outcome(self.whole_host, uuids)

        self.assert_claimed_once(uuids, outcome, vcpus=10)
        first, (low, high) = written[0], sorted(written[1:3])
        self.assertTrue(any(low[-1] < each < high[0] for each in first))

    def test_with_no_thread_to_spare_the_batches_go_one_by_one(self):
        def start(real, work):
            if self.wire.count(faults.is_claim):
                raise RuntimeError("can't start new thread")
            return real(work)

        self.wrap(threads, 'start', start)

        outcome = self.outcome(self.whole_host, self.uuids)

        self.assert_claimed_once(self.uuids, outcome, vcpus=10)

    def test_a_host_that_was_full_for_one_attempt_is_tried_again(self):
        (stranger,) = base.new_uuids(1)
        spec = self.spec(self.make_flavor(vcpus=2), force_hosts=['host0'])

        def fill_the_host(send):
            self.hold(stranger, {self.nodes['host0'].uuid: {'VCPU': 10}})
            return send()

        def free_the_host(send):
            self._delete_server_allocations(stranger)
            return send()

        self.wire.on(faults.is_claim, faults.once(fill_the_host))
        self.wire.on(faults.is_search, faults.once(free_the_host, skip=1))

        outcome = self.outcome(spec, self.uuids[:4])

        self.assert_claimed_once(self.uuids[:4], outcome, vcpus=2)

    def test_one_late_claim_does_not_prove_that_its_batch_landed(self):
        def land_only_the_first(send):
            first = min(
                claim_journal.of_servers(self.uuids),
                key=lambda entry: entry.instance_uuid,
            )
            self.hold(first.instance_uuid, first.facts.claim)
            return faults.down(send)

        self.wire.on(faults.is_claim, faults.once(land_only_the_first))

        outcome = self.outcome(self.whole_host, self.uuids)

        self.assert_claimed_once(self.uuids, outcome, vcpus=10)

    def stall_after_the_first_batch(self):
        stall = interleave.Gate()
        self.addCleanup(stall.open)
        self.wire.on(faults.is_claim, stall.after)
        stalled = interleave.start(
            lambda: self.outcome(self.whole_host, self.uuids)
        )
        stall.wait_until_reached()
        interleave.expire_leases('claim:')
        return stall, stalled

    def test_a_repeat_finishes_what_a_crash_between_batches_left(self):
        stall, stalled = self.stall_after_the_first_batch()
        landed = self.ledger()

        outcomes = [self.outcome(self.whole_host, self.uuids) for _ in 'ab']
        stall.open()

        self.assert_claimed_once(
            self.uuids, *outcomes, stalled.result(60), vcpus=10
        )
        self.assertLessEqual(landed.items(), self.ledger().items())

    def test_a_repeat_that_does_not_fit_frees_what_the_crash_left(self):
        stall, stalled = self.stall_after_the_first_batch()
        taken = {host for held in self.ledger().values() for host in held}
        for host in sorted(self.nodes.keys() - taken)[:2]:
            self.update_service(host, disabled=True)

        self.reason(self.whole_host, self.uuids)
        self.assertEqual({}, self.ledger())

        stall.open()
        stalled.result(60)
        self.assertIn(len(self.ledger()), (0, len(self.uuids)))
