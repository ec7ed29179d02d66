"""What Nova's own tests check by mocking the calls that we replace."""

import itertools

from tests.functional import base
from tests.functional import faults
from tests.functional import interleave
from tests.functional.base import HOST


class FailedClaims(base.Cloud):
    HOSTS = 2

    def conflict_after(self, good_claims):
        self.options(claim_attempts=1, placement_timeout=0.2)
        number = itertools.count()
        self.wire.on(
            faults.is_claim,
            lambda send: (
                send() if next(number) < good_claims else faults.conflict(send)
            ),
        )

    def test_a_build_ends_in_error_and_holds_nothing(self):
        self.conflict_after(0)

        server = self.boot()

        self.assertEqual('ERROR', server['status'])
        self.assertIn('conflicts', server['fault']['message'])
        self.assertEqual({}, self.ledger())

    def test_a_reschedule_ends_in_error_and_holds_nothing(self):
        self.fail_spawns(lambda host, uuid: True)
        self.conflict_after(1)

        self.assertEqual('ERROR', self.boot()['status'])
        self.assertEqual({}, self.ledger())

    def test_an_evacuation_ends_in_error_with_its_source(self):
        server = self.boot(host='host0')
        self.set_service('host0', forced_down=True)
        self.conflict_after(0)

        self.act(server, 'evacuate', {})

        self.until(lambda: self.migrations(server) == ['error'])
        self.assertEqual({server['id']: {'host0': 1}}, self.ledger())

    def test_a_migration_leaves_the_server_and_its_allocation(self):
        server = self.boot(host='host0')
        self.options(claim_attempts=1, placement_timeout=0.2)

        def refuse_the_destination(real, *args, **kwargs):
            self.wire.on(faults.is_claim, faults.conflict)
            try:
                return real(*args, **kwargs)
            finally:
                self.wire.heal()

        driver = self.schedulers[0].manager._driver
        self.wrap(driver, 'select_destinations', refuse_the_destination)

        self.act(server, 'migrate')

        self.until(lambda: self.migrations(server) == ['error'])
        server = self.settled(server)
        self.assertEqual(('ACTIVE', 'host0'), (server['status'], server[HOST]))
        self.assertEqual({server['id']: {'host0': 1}}, self.ledger())

    def test_deleting_a_build_that_is_stuck_after_its_claim_frees_it(self):
        stuck = interleave.Gate()
        self.addCleanup(stuck.open)
        self.wire.on(faults.is_claim, stuck.after)
        server = self.ask_to_boot().json()['server']
        stuck.wait_until_reached()
        self.assertEqual([server['id']], list(self.ledger()))

        self.api.delete_server(server['id'])

        self.assertEqual({}, self.ledger())
