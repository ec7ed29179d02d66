"""Each switch turns off its own protection, and only what its help says.

Every test tries every protection, so a new switch fails them all until it has
a `has_` method here.
"""

import contextlib
from unittest import mock

from nova import exception
from nova import objects
from nova.compute import rpcapi as compute_rpcapi
from nova.conductor import manager as conductor_manager
from nova.conductor import rpcapi as conductor_rpcapi
from nova.scheduler import host_manager
from nova.scheduler import rpcapi as scheduler_rpcapi
from nova.scheduler import utils as scheduler_utils
from oslo_config import cfg
import oslo_messaging as messaging

from nova_saferaces import conf
from nova_saferaces.coordination import aggregate_sync
from nova_saferaces.db import leases
from nova_saferaces.recovery import recoverer
from tests import functional
from tests.functional import base
from tests.functional import faults

HELP = {
    switch.name: switch.help
    for switches in conf.SWITCHES.values()
    for switch in switches
}


def lost_without(switch):
    lost = {name for name in HELP if f'Needs {switch}.' in HELP[name]}
    if switch == 'idempotent_claims':
        # No scheduler is left to which a request can safely be sent again.
        lost.add('resend_requests')
    return {switch, *lost}


@contextlib.contextmanager
def option(group, name, value):
    before = cfg.CONF[group][name]
    cfg.CONF.set_override(name, value, group)
    try:
        yield
    finally:
        cfg.CONF.set_override(name, before, group)


class Switches(base.Cloud):
    HOSTS = 2
    EXTRA_FILTERS = ['AggregateInstanceExtraSpecsFilter']

    def configure(self):
        if off := getattr(getattr(self, self._testMethodName), 'off', None):
            self.options(**{off: False})
        # These tests claim for servers that do not exist.
        self.stub_out(
            'nova_saferaces.claims.inflight._UNTRACKED_LIFETIME', 999
        )

    def setUp(self):
        super().setUp()
        self.builds_ended = 0

        def note_end(real, *args, **kwargs):
            try:
                return real(*args, **kwargs)
            finally:
                self.builds_ended += 1

        self.wrap(type(self.tasks), 'schedule_and_build_instances', note_end)

    def build(self, **fields):
        """A server, once the conductor has done with it."""
        before = self.builds_ended
        response = self.ask_to_boot(**fields)
        response.raise_for_status()
        self.until(lambda: self.builds_ended > before)
        return self.api.get_server(response.json()['server']['id'])

    def assert_cloud_works_without(self, lost):
        self.assertEqual('ACTIVE', self.settled(self.build())['status'])
        self.assert_ledger_matches_servers()
        self.assertEqual(
            lost, {name for name in HELP if not getattr(self, f'has_{name}')()}
        )

    def test_with_all_on(self):
        self.assert_cloud_works_without(set())

    def host_states(self):
        states = self.schedulers[0].manager.host_manager
        nodes = [self._get_provider_uuid_by_name(host) for host in self.hosts]
        found = states.get_host_states_by_uuids(
            self.new_context(), nodes, self.spec()
        )
        return {state.host: state for state in found}

    def select_one(self, **fields):
        answer = self.select(self.spec(**fields), base.new_uuids(1))
        return base.first_hosts(answer)[0]

    def has_recover_operations(self):
        with mock.patch.object(
            conductor_rpcapi.ComputeTaskAPI, 'schedule_and_build_instances'
        ):
            server = self.ask_to_boot().json()['server']
        recovery = self.schedulers[0].manager._recoverer
        with mock.patch.object(recoverer, '_wait_for', return_value=0):
            recovery.run(self.new_context())
        status = self.api.get_server(server['id'])['status']
        self.api.delete_server(server['id'])
        return status == 'ERROR'

    def has_serialize_aggregates(self):
        aggregate = self._create_aggregate('locked')
        with option('saferaces', 'lease_wait', 0), leases.hold(
            aggregate_sync.LEASE
        ):
            response = self.change_aggregate(
                aggregate, add_host={'host': 'host0'}
            )
        self.assertIn(response.status_code, (200, 503))
        return response.status_code == 503

    def has_admit_quota(self):
        one_more = len(self.api.get_servers()) + 1
        unbuilt = mock.patch.object(
            conductor_rpcapi.ComputeTaskAPI, 'schedule_and_build_instances'
        )
        with option('quota', 'instances', one_more), unbuilt:
            first, second = (self.ask_to_boot().status_code for _ in range(2))
        self.assertEqual(202, first)
        self.assertIn(second, (202, 403))
        return second == 403

    def has_resend_requests(self):
        with mock.patch.object(
            scheduler_rpcapi.SchedulerAPI,
            'select_destinations',
            side_effect=messaging.MessagingTimeout('no reply'),
        ) as send:
            self.assertEqual('ERROR', self.build()['status'])
        return send.call_count > 1

    def has_release_claims(self):
        with mock.patch.object(
            conductor_manager.ComputeTaskManager,
            '_recheck_quota',
            side_effect=exception.TooManyInstances('over quota'),
        ):
            server = self.build()
        self.assertEqual('ERROR', server['status'])
        return server['id'] not in self.ledger()

    def stopped_before_the_host(self):
        return mock.patch.object(
            compute_rpcapi.ComputeAPI, 'build_and_run_instance'
        )

    def has_ensure_retry(self):
        uncounted = mock.patch.object(scheduler_utils, 'populate_retry')
        with uncounted, self.stopped_before_the_host() as cast:
            self.build()
        return bool(cast.call_args.kwargs['filter_properties'].get('retry'))

    def has_check_groups(self):
        group = self.make_group('affinity')
        with self.stopped_before_the_host() as cast:
            self.build(hints=group, host='host0')
            self.assertEqual(1, cast.call_count)
            self.build(hints=group, host='host1')
        return cast.call_count == 1

    def has_verify_aggregates(self):
        # Straight to the database, so that no fanout is sent.
        aggregate = objects.Aggregate(
            self.new_context(), name='unannounced', metadata={'ssd': 'true'}
        )
        aggregate.create()
        aggregate.add_host('host1')
        flavor = self.make_flavor(
            **{'aggregate_instance_extra_specs:ssd': 'true'}
        )
        return self.hosts_offered(flavor) == ['host1']

    def has_private_snapshots(self):
        reported = objects.InstanceList(
            objects=[objects.Instance(uuid=base.new_uuids(1)[0])]
        )
        # Twice: the first message about a host only makes Nova read it.
        for _ in range(2):
            self.schedulers[0].manager.update_instance_info(
                self.new_context(), 'host1', reported
            )
        (phantom,) = base.new_uuids(1)
        self.host_states()['host1'].instances[phantom] = objects.Instance(
            uuid=phantom
        )
        return phantom not in self.host_states()['host1'].instances

    def has_cache_hosts(self):
        self.host_states()
        with mock.patch.object(
            host_manager.HostState, '_update_from_compute_node'
        ) as build:
            self.host_states()
        return not build.called

    def has_spread_alternates(self):
        answer = self.select(self.spec(), base.new_uuids(4))
        self.assertEqual(set(self.hosts), set(base.first_hosts(answer)))
        return all(len(hosts) > 1 for hosts in answer)

    def has_count_claims_in_flight(self):
        weigher = self.schedulers[0].manager.host_manager
        real, used = weigher.get_weighed_hosts, []

        def note(hosts, spec):
            used.append(sum(host.vcpus_used for host in hosts))
            return real(hosts, spec)

        with mock.patch.object(weigher, 'get_weighed_hosts', note):
            self.select_one()
            second = len(used)
            self.select_one()
        return used[second] > used[0]

    def has_exhaustive_search(self):
        with option('scheduler', 'max_placement_results', 1):
            within_the_limit = self.select_one()
            try:
                self.select_one(ignore_hosts=[within_the_limit])
            except exception.NoValidHost:
                return False
        return True

    def has_idempotent_claims(self):
        uuids = base.new_uuids(1)
        self.select(self.spec(), uuids)
        writes = self.wire.count(faults.is_claim)
        self.select(self.spec(), uuids)
        return self.wire.count(faults.is_claim) == writes


def _test_without(switch):
    def test(self):
        self.assert_cloud_works_without(lost_without(switch))

    test.off = switch
    return functional.slow(test)


for _switch in HELP:
    setattr(Switches, f'test_without_{_switch}', _test_without(_switch))
