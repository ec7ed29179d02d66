"""Timed-out requests are sent again, or given up and cleaned up after."""

import itertools

from nova import objects
from nova.scheduler import rpcapi
import oslo_messaging as messaging

from nova_saferaces.coordination import resend_topic
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave
from tests.functional.base import HOST


class TimeoutTestCase(base.Cloud):
    def time_out(self, times, deliver=True):
        """The first calls time out: after they were served, or before."""
        self.topics, self.undelivered = [], []
        calls = itertools.count()

        def call(real, api, context, spec, *args):
            self.topics.append(api.client.target.topic)
            if next(calls) >= times:
                return real(api, context, spec, *args)
            spec = spec.obj_clone()
            self.undelivered.append(lambda: real(api, context, spec, *args))
            if deliver:
                self.deliver_late()
            raise messaging.MessagingTimeout('no reply')

        self.wrap(rpcapi.SchedulerAPI, 'select_destinations', call)

    def deliver_late(self):
        while self.undelivered:
            interleave.start(self.undelivered.pop()).exception(60)

    def use_stock_scheduling(self):
        if self.protected:
            self.restart_schedulers(idempotent_claims=False)


class Builds(TimeoutTestCase):
    @base.race
    def test_a_lost_reply_is_asked_for_again(self):
        self.time_out(2)
        self.ask_to_boot(count=3)

        with self.unless('a lost reply fails the boot'):
            self.assertEqual({'ACTIVE': 3}, self.statuses())
        self.assertEqual([resend_topic.TOPIC] * 3, self.topics)
        self.assert_ledger_matches_servers()

    @base.race
    def test_giving_up_frees_the_claims(self):
        self.options(resend_attempts=1)
        self.time_out(99)
        self.ask_to_boot(count=2)

        self.assertEqual({'ERROR': 2}, self.statuses())
        self.until(lambda: not self.protected or not self.ledger())
        with self.unless('the failed servers keep their claims'):
            self.assertEqual({}, self.ledger())
        self.assertEqual(2, len(self.topics))

    def test_with_no_protected_scheduler_it_is_sent_once_on_novas_topic(self):
        self.use_stock_scheduling()
        self.time_out(1)

        self.assertEqual('ERROR', self.boot()['status'])
        self.assertEqual(['scheduler'], self.topics)
        self.until(lambda: not self.ledger())

    def test_a_scheduler_that_died_unannounced_is_not_waited_for(self):
        self.use_stock_scheduling()
        resend_topic.Announcement().renew()
        self.tasks.query_client._pinger.timeout = 0.1
        self.time_out(0)

        self.assertEqual('ACTIVE', self.boot()['status'])
        self.assertEqual(['scheduler'], self.topics)

    def test_switched_off_it_is_sent_once(self):
        self.options(resend_requests=False)
        self.restart_conductor()
        self.time_out(1)
        self.assertEqual('ERROR', self.boot()['status'])
        self.assertEqual(['scheduler'], self.topics)

    @base.race
    def test_a_request_served_after_the_burial_claims_nothing(self):
        self.time_out(99, deliver=False)
        self.boot()
        self.deliver_late()
        with self.unless('the failed server keeps its claim'):
            self.assertEqual({}, self.ledger())

    @base.race
    def test_a_stock_schedulers_late_claim_is_swept(self):
        self.use_stock_scheduling()
        self.time_out(99, deliver=False)
        self.boot()
        self.deliver_late()

        self.sweep()

        with self.unless('the failed server keeps its claim'):
            self.assertEqual({}, self.ledger())

    @base.race
    def test_a_claim_that_lands_after_the_burial_is_undone(self):
        slow = interleave.Gate()
        self.wire.on(faults.is_claim, slow.before)
        served = []

        def call(real, *args):
            if not served:
                served.append(interleave.start(lambda: real(*args)))
                slow.wait_until_reached()
            raise messaging.MessagingTimeout('no reply')

        self.wrap(rpcapi.SchedulerAPI, 'select_destinations', call)
        self.boot()
        slow.open()
        served[0].exception(60)

        with self.unless('the failed server keeps its claim'):
            self.assertEqual({}, self.ledger())

    @base.race
    def test_a_claim_made_just_before_an_outage_is_swept(self):
        def lose_reply_and_go_down(send):
            self.wire.on(faults.anything, faults.down)
            faults.lose_reply(send)

        self.stub_out('nova_saferaces.cloud.placement._PATIENCE', 0)
        self.wire.on(faults.is_claim, lose_reply_and_go_down)
        self.assertEqual('ERROR', self.boot()['status'])
        self.wire.heal()

        self.sweep()

        with self.unless('the failed server keeps its claim'):
            self.assertEqual({}, self.ledger())


class LiveServers(TimeoutTestCase):
    def setUp(self):
        super().setUp()
        self.server = self.boot(host='host0')
        self.untouched = {self.server['id']: {'host0': 1}}

    def evacuate(self):
        self.set_service('host0', forced_down=True)
        self.act(self.server, 'evacuate', {})

    def wait_for_failure(self):
        def failed():
            actions = self.api.get_instance_actions(self.server['id'])
            return actions[0]['message'] == 'Error'

        self.until(failed)

    @base.race
    def test_a_timed_out_evacuation_ends_in_error_with_its_source(self):
        self.time_out(99)
        self.evacuate()
        self.wait_for_failure()

        with self.unless('the evacuation stays accepted'):
            self.assertEqual(['error'], self.migrations(self.server))
        self.assertEqual(self.untouched, self.ledger())

    @base.race
    def test_an_evacuation_that_fails_before_scheduling_ends_in_error(self):
        def neutron_is_down(*args):
            raise ConnectionError()

        self.wrap(
            self.tasks.network_api,
            'get_requested_resource_for_instance',
            neutron_is_down,
        )
        self.evacuate()
        self.wait_for_failure()

        self.until(
            lambda: (
                not self.protected
                or self.migrations(self.server) != ['accepted']
            )
        )
        with self.unless('the evacuation stays accepted'):
            self.assertEqual(['error'], self.migrations(self.server))

    def test_an_evacuation_during_an_outage_ends_in_error(self):
        self.stub_out('nova_saferaces.cloud.placement._PATIENCE', 0)
        self.set_service('host0', forced_down=True)
        self.wire.on(faults.anything, faults.down)
        self.act(self.server, 'evacuate', {})

        fault = self._wait_for_state_change(self.server, 'ERROR', 100)['fault']
        self.assertIn('placement service is unavailable', fault['message'])
        self.assertEqual(['error'], self.migrations(self.server))

    def test_a_late_evacuation_claim_by_a_stock_scheduler_is_swept(self):
        self.use_stock_scheduling()
        self.time_out(1, deliver=False)
        self.evacuate()
        self.wait_for_failure()
        self.deliver_late()
        self.assertEqual(2, len(self.ledger()[self.server['id']]))

        self.sweep()

        self.assertEqual(self.untouched, self.ledger())

    def test_the_sweep_spares_the_evacuation_that_followed(self):
        self.time_out(3, deliver=False)
        self.evacuate()
        self.wait_for_failure()
        self.evacuate()
        destination = self.settled(self.server)[HOST]
        self.deliver_late()

        self.sweep()

        self.assertEqual(
            {self.server['id']: {'host0': 1, destination: 1}}, self.ledger()
        )

    @base.race
    def test_a_late_migration_claim_leaves_the_restored_source_alone(self):
        self.time_out(99, deliver=False)
        self.act(self.server, 'migrate')
        self.wait_for_failure()
        self.settled(self.server)
        self.deliver_late()

        self.sweep()

        with self.unless('the late claim stays beside the source'):
            self.assertEqual(self.untouched, self.ledger())

    @base.race
    def test_a_lost_reply_to_moving_the_source_onto_the_migration(self):
        self.wire.on(faults.is_claim, faults.once(faults.lose_reply))
        self.act(self.server, 'migrate')
        self.wait_for_failure()
        self.settled(self.server)

        self.sweep()

        with self.unless('the source stays on the migration'):
            self.assertEqual(self.untouched, self.ledger())

    @base.race
    def test_a_rollback_that_meets_an_outage_is_finished_later(self):
        def go_down(send):
            self.wire.on(faults.anything, faults.down)
            faults.down(send)

        self.stub_out('nova_saferaces.cloud.placement._PATIENCE', 0)
        self.wire.on(faults.is_search, go_down)
        live = {'host': None, 'block_migration': 'auto'}
        self.act(self.server, 'os-migrateLive', live)
        self.wait_for_failure()
        self.wire.heal()

        self.sweep()

        with self.unless('the source stays on the migration'):
            self.assertEqual(self.untouched, self.ledger())

    @base.race
    def test_a_timed_out_unshelve_holds_nothing(self):
        self._shelve_server(self.server)
        self.settled(self.server)
        self.time_out(99)
        self.act(self.server, 'unshelve')
        self.wait_for_failure()

        with self.unless('the shelved server keeps a claim'):
            self.assertEqual({}, self.ledger())

    def test_a_timed_out_rebuild_keeps_its_allocation(self):
        self.time_out(99)
        image = 'a2459075-d96c-40d5-893e-577ff92e721c'
        self.act(self.server, 'rebuild', {'imageRef': image})
        self.wait_for_failure()

        self.sweep()

        self.assertEqual(self.untouched, self.ledger())

    def test_burying_a_server_that_is_in_a_cell_frees_nothing(self):
        context = self.new_context()
        instance = objects.Instance.get_by_uuid(context, self.server['id'])

        self.tasks._bury_in_cell0(
            context, self.spec(), RuntimeError(), instances=[instance]
        )

        self.assertEqual(self.untouched, self.ledger())
