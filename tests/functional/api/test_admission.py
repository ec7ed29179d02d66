"""Admission never refuses, fails or delays what stock Nova would accept."""

import json

from nova import objects
from nova.conductor import manager
from nova.tests import fixtures as nova_fixtures
from nova.virt import fake
from oslo_db import exception as db_exc
import sqlalchemy as sa

from nova_saferaces import conf
from nova_saferaces.api import admission
from nova_saferaces.api import pending
from nova_saferaces.api import usage
from nova_saferaces.compat import patches
from nova_saferaces.db import engine
from nova_saferaces.db import leases
from tests.functional import base
from tests.functional import interleave
from tests.functional.api import test_quota


class AdmissionTestCase(test_quota.QuotaTestCase):
    HOSTS = 1

    def boot_up_to(self, step, *args, **kwargs):
        """The conductor goes no further with this one server."""
        gate = interleave.Gate()
        self.addCleanup(gate.open)
        self.wrap(manager.ComputeTaskManager, step, gate.before)
        server = self.ask_to_boot(*args, **kwargs).json()['server']
        gate.wait_until_reached()
        return server, gate

    def codes_of_boots(self, count, *args):
        return [self.ask_to_boot(*args).status_code for _ in range(count)]

    def finish(self, gate):
        gate.open()
        return self.statuses()


class Unreadable(AdmissionTestCase):
    def boot_twice_beside_a_spec(self, rewrite):
        _, gate = self.boot_up_to('_schedule_instances')
        ((text,),) = engine.rows(sa.text('SELECT spec FROM request_specs'))
        store = sa.text(
            'UPDATE request_specs SET spec = :new WHERE spec = :old'
        )
        engine.change(store, old=text, new=rewrite(text))
        codes = self.codes_of_boots(2)
        engine.change(store, old=rewrite(text), new=text)
        self.assertEqual({'ACTIVE': 2}, self.finish(gate))
        self.assertEqual([202, 403], codes)

    def test_a_newer_novas_spec_is_counted(self):
        self.flags(cores=2, count_usage_from_placement=True, group='quota')
        version = '"nova_object.version": "'
        self.boot_twice_beside_a_spec(
            lambda text: text.replace(f'{version}1.', f'{version}1.99')
        )

    def test_a_spec_in_an_unknown_format_is_one_instance(self):
        self.flags(instances=2, group='quota')
        self.boot_twice_beside_a_spec(lambda text: '[]')

    def test_a_note_is_read_as_far_as_it_is_understood(self):
        self.flags(instances=2, group='quota')
        self.options(lease_wait=0)
        prefix = f'admitted:{self.api.project_id}:'
        newer = {**vars(pending.Size('user', 1, 1, 1, {})), 'new': 1}
        with leases.hold(f'{prefix}a', note=json.dumps(newer)):
            with leases.hold(f'{prefix}b', note='?'):
                self.assertEqual([202, 503], self.codes_of_boots(2))
        self.assertEqual({'ACTIVE': 1}, self.statuses())


class Leftovers(AdmissionTestCase):
    @base.as_on_stock
    def test_a_deleted_servers_build_request_takes_no_quota(self):
        self.flags(instances=1, group='quota')
        for deleter in (
            'nova.conductor.manager.ComputeTaskManager._delete_build_request',
            'nova_saferaces.conductor.ended_boots.take_build_request',
        ):
            self.stub_out(deleter, lambda *args: False)
        server = self.ask_to_boot().json()['server']
        mapped = sa.text('SELECT 1 FROM instance_mappings WHERE cell_id > 0')
        self.until(lambda: engine.rows(mapped))
        self.act(server, 'os-resetState', {'state': 'error'})
        self.api.delete_server(server['id'])

        self.assertEqual([202], self.codes_of_boots(1))
        self.until(lambda: len(engine.rows(mapped)) == 2)

    def test_deleting_a_server_that_is_stuck_frees_its_quota(self):
        self.flags(instances=1, group='quota')
        server, gate = self.boot_up_to('_schedule_instances')
        self.assertEqual([403], self.codes_of_boots(1))
        self.api.delete_server(server['id'])

        self.assertEqual([202], self.codes_of_boots(1))
        self.assertEqual({'ACTIVE': 1}, self.finish(gate))


class AsNovaWillCount(AdmissionTestCase):
    @base.as_on_stock
    def test_bare_metal_takes_no_cores_in_placement(self):
        self.flags(cores=4, count_usage_from_placement=True, group='quota')
        flavor = self.make_flavor(3, **{'resources:VCPU': '0'})
        _, gate = self.boot_up_to('_schedule_instances', flavor)

        self.assertEqual([202], self.codes_of_boots(1, flavor))
        self.assertEqual({'ACTIVE': 2}, self.finish(gate))

    def test_bare_metal_takes_cores_when_nova_falls_back_to_the_cells(self):
        self.flags(cores=4, count_usage_from_placement=True, group='quota')
        self.stub_out(
            'nova.quota._user_id_queued_for_delete_populated', lambda *a: False
        )
        flavor = self.make_flavor(3, **{'resources:VCPU': '0'})
        _, gate = self.boot_up_to('_schedule_instances', flavor)

        self.assertEqual([403], self.codes_of_boots(1, flavor))
        self.assertEqual({'ACTIVE': 1}, self.finish(gate))

    def test_an_override_is_counted_in_placement(self):
        self.flags(cores=4, count_usage_from_placement=True, group='quota')
        flavor = self.make_flavor(1, **{'resources:VCPU': '3'})
        _, gate = self.boot_up_to('_schedule_instances', flavor)

        self.assertEqual([202, 403], self.codes_of_boots(2))
        self.assertEqual({'ACTIVE': 2}, self.finish(gate))

    @base.as_on_stock
    def test_a_boot_from_volume_takes_no_disk(self):
        self.use_unified_limits(**{'class:DISK_GB': 1})
        root = {
            'source_type': 'volume',
            'destination_type': 'volume',
            'uuid': nova_fixtures.CinderFixture.IMAGE_BACKED_VOL,
            'boot_index': 0,
        }
        _, gate = self.boot_up_to(
            '_schedule_instances', imageRef='', block_device_mapping_v2=[root]
        )

        self.assertEqual([202], self.codes_of_boots(1))
        self.assertEqual({'ACTIVE': 2}, self.finish(gate))

    def test_a_users_limit_counts_only_that_users_servers(self):
        objects.Quotas.create_limit(
            self.new_context(), self.api.project_id, 'instances', 1, 'other'
        )
        self.flags(instances=10, group='quota')
        _, gate = self.boot_up_to('_schedule_instances')
        self.api.auth_user = 'other'

        self.assertEqual([202, 403], self.codes_of_boots(2))
        self.assertEqual({'ACTIVE': 2}, self.finish(gate))

    def test_a_range_under_unified_limits_gets_what_is_left(self):
        self.use_unified_limits(**{'class:VCPU': 3})
        _, gate = self.boot_up_to('_schedule_instances')

        self.assertEqual(202, self.ask_to_boot(max_count=5).status_code)
        self.assertEqual({'ACTIVE': 3}, self.finish(gate))

    def test_such_a_range_is_not_counted_again_for_each_size(self):
        self.use_unified_limits(**{'class:VCPU': 6})
        go = self.hold_back_builds()
        self.ask_to_boot(count=5)
        sizes = []

        def note(real, check, held):
            sizes.append(check.size.count)
            return real(check, held)

        self.wrap(admission, 'admit', note)
        codes = [self.ask_to_boot(max_count=6).status_code for _ in range(2)]
        go.set()

        self.assertEqual({'ACTIVE': 6}, self.statuses())
        self.assertEqual([202, 403], codes)
        self.assertEqual([6, 1, 6, 1], sizes)


class Pinned(AdmissionTestCase):
    """An unbuilt server is counted as its allocation will be."""

    def configure(self):
        def add_pcpus(real, driver, tree, node, **kwargs):
            real(driver, tree, node, **kwargs)
            inventory = {**tree.data(node).inventory, 'PCPU': {'total': 8}}
            tree.update_inventory(node, inventory)

        self.wrap(fake.MediumFakeDriver, 'update_provider_tree', add_pcpus)
        # The fake hosts have no NUMA topology to pin to.
        self.stub_out(
            'nova.compute.claims.Claim._test_numa_topology', lambda *a: None
        )
        self.flags(enabled_filters=['ComputeFilter'], group='filter_scheduler')

    def assert_answers_outlast_its_claim(self, expected):
        """To boots of 2 shared, 2 pinned and 4 shared CPUs."""
        pinned = self.make_flavor(2, **{'hw:cpu_policy': 'dedicated'})
        flavors = [self.make_flavor(2), pinned, self.make_flavor(4)]
        server, gate = self.boot_up_to('_schedule_instances', pinned)
        self.stub_out(
            'nova.conductor.api.ComputeTaskAPI.schedule_and_build_instances',
            lambda *args, **kwargs: None,
        )

        def code_of(flavor):
            response = self.ask_to_boot(flavor)
            if response.ok:
                self.api.delete_server(response.json()['server']['id'])
            return response.status_code

        self.assertEqual(expected, list(map(code_of, flavors)))
        self.assertEqual({'ACTIVE': 1}, self.finish(gate))
        held = self._get_allocations_by_server_uuid(server['id'])
        self.assertEqual([2], [a['resources']['PCPU'] for a in held.values()])
        # Nova alone answers the same.
        patches.uninstall()
        patches.install('scheduler', conf.Switches.read())
        self.assertEqual(expected, list(map(code_of, flavors)))

    def test_as_cores_in_placement(self):
        self.flags(cores=4, count_usage_from_placement=True, group='quota')
        self.assert_answers_outlast_its_claim([202, 202, 403])

    def test_as_pcpus_by_unified_limits(self):
        self.use_unified_limits(**{'class:VCPU': 4, 'class:PCPU': 3})
        self.assert_answers_outlast_its_claim([202, 403, 202])

    def test_as_vcpus_too_with_the_workaround(self):
        self.flags(unified_limits_count_pcpu_as_vcpu=True, group='workarounds')
        self.use_unified_limits(**{'class:VCPU': 4, 'class:PCPU': 3})
        self.assert_answers_outlast_its_claim([202, 403, 403])


class Waiting(AdmissionTestCase):
    def leases_of_a_boot_into_a_group(self):
        group = self.make_group('soft-affinity')
        taken = []

        def note(real, name, *args, **kwargs):
            taken.append(name.partition(':')[0])
            return real(name, *args, **kwargs)

        self.wrap(leases, 'hold', note)
        self.assertEqual('ACTIVE', self.boot(hints=group)['status'])
        return [kind for kind in taken if kind in ('quota', 'admitted')]

    def test_no_lease_is_taken_where_no_limit_applies(self):
        self.flags(server_group_members=-1, group='quota')
        self.assertEqual([], self.leases_of_a_boot_into_a_group())

    def test_far_from_the_limits_nobody_takes_a_turn(self):
        self.flags(instances=10, group='quota')
        _, gate = self.boot_up_to('_schedule_instances')
        self.assertEqual(
            ['admitted'] * 2, self.leases_of_a_boot_into_a_group()
        )
        self.finish(gate)

    def test_a_stalled_turn_holds_up_no_request_that_fits(self):
        self.flags(instances=10, group='quota')
        self.options(lease_wait=0)
        with leases.hold(f'quota:{self.api.project_id}', note='turn'):
            self.assertEqual('ACTIVE', self.boot()['status'])

    def test_what_fits_in_no_case_is_refused_without_its_turn(self):
        self.flags(instances=2, group='quota')
        self.options(lease_wait=0)
        _, gate = self.boot_up_to('_schedule_instances')
        with leases.hold(f'quota:{self.api.project_id}', note='turn'):
            code = self.ask_to_boot(count=2).status_code

        self.assertEqual({'ACTIVE': 1}, self.finish(gate))
        self.assertEqual(403, code)

    def test_what_fits_in_no_case_is_refused_beside_a_stalled_request(self):
        self.flags(instances=2, group='quota')
        stall = interleave.Gate()
        self.wrap(usage.Correction, 'in_cells', stall.before)
        stalled = interleave.start(self.ask_to_boot)
        stall.wait_until_reached()

        self.assertEqual(403, self.ask_to_boot(count=3).status_code)
        stall.open()
        self.assertEqual(202, stalled.result(60).status_code)
        self.assertEqual({'ACTIVE': 1}, self.statuses())


class DatabaseErrors(AdmissionTestCase):
    HOSTS = 2

    def fail_lease(self, method, prefix):
        def fail(real, lease, *args):
            if lease.name.startswith(prefix):
                raise db_exc.DBConnectionError()
            return real(lease, *args)

        self.wrap(leases.Lease, method, fail)

    def test_one_before_acceptance_is_a_503_that_leaves_nothing(self):
        self.flags(instances=10, group='quota')
        group = self.make_group('affinity')
        self.fail_lease('check', 'admitted:server_group_members:')

        response = self.ask_to_boot(hints=group)

        self.assertEqual(503, response.status_code)
        self.assertIn('database', response.text)
        self.assertEqual([], self.api.get_servers())
        self.assertEqual({}, leases.live('admitted:'))

    def test_one_after_acceptance_fails_nothing(self):
        self.flags(cores=10, group='quota')
        server = self.boot()
        self.fail_lease('try_acquire', 'changing:')

        self.act(server, 'resize', {'flavorRef': self.make_flavor(2)})

        self.assertEqual('VERIFY_RESIZE', self.settled(server)['status'])
