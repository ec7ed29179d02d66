"""As many servers boot as `capacity` says, and not one more."""

import fixtures
from nova import objects
from nova.virt import hardware

from nova_saferaces import conf
from tests.functional import base
from tests.functional import commands
from tests.functional.scheduler import synthetic


class CapacityTest(base.Cloud):
    EXTRA_FILTERS = ('NumInstancesFilter', 'AggregateImagePropertiesIsolation')

    def configure(self):
        self.useFixture(
            fixtures.MockPatchObject(conf, 'is_enabled', lambda _: True)
        )

    def capacity(self, *arguments):
        before = self.ledger()
        result = commands.run('capacity', *arguments)
        self.assertEqual(([], before), (result.errors, self.ledger()))
        self.code, self.details = (
            result.code,
            [r['Detail'] for r in result.rows],
        )
        return [
            (r['Kind'], r['Name'], r['Servers'], r['Hosts'])
            for r in result.rows
        ]

    def assert_exactly_fit(self, count, flavor, **fields):
        self.boot(flavor, count=count, **fields)
        self.assertEqual({'ACTIVE'}, set(self.statuses()))
        self.assertEqual('ERROR', self.boot(flavor, **fields)['status'])

    def aggregate(self, host, **metadata):
        aggregate = self._create_aggregate(host)
        self.change_aggregate(aggregate, set_metadata={'metadata': metadata})
        self.change_aggregate(aggregate, add_host={'host': host})

    def test_room_and_a_filter_run_out(self):
        self.flags(max_instances_per_host=2, group='filter_scheduler')
        self.flags(max_placement_results=1, group='scheduler')
        self.boot(self.make_flavor(vcpus=6), host='host0')
        self.boot(self.make_flavor(vcpus=9), host='host1')
        flavor = self.make_flavor(vcpus=3)

        total, *rest = self.capacity('--flavor', flavor)

        self.assertEqual((0, 3, 2), (self.code, *total[2:]))
        self.assertCountEqual(
            [
                ('limit', 'NumInstancesFilter', 2, 1),
                ('limit', 'VCPU', 1, 1),
                ('excluded', 'placement', 0, 1),
            ],
            rest,
        )
        self.assert_exactly_fit(3, flavor)
        self.assertEqual(0, self.capacity('--flavor', flavor)[0][2])
        self.assertEqual(1, self.code)
        self.capacity('--flavor', self.make_flavor(vcpus=11))
        self.assertIn('no host has room for VCPU:11;', self.details[-1])

    def test_a_zone_and_an_image(self):
        self.aggregate('host0', availability_zone='east')
        self.aggregate('host1', os_distro='windows')
        self.glance.images[base.IMAGE]['properties']['os_distro'] = 'debian'
        flavor = self.make_flavor(vcpus=4)

        self.assertEqual(6, self.capacity('--flavor', flavor)[0][2])
        self.assertEqual(
            2, self.capacity('--flavor', flavor, '--zone=east')[0][2]
        )
        self.assertEqual(
            4, self.capacity('--flavor', flavor, '--image', base.IMAGE)[0][2]
        )
        self.assert_exactly_fit(4, flavor)

    def test_anti_affinity(self):
        hints = self.make_group('anti-affinity', max_server_per_host=2)
        self.boot(hints=hints)
        rows = self.capacity('--flavor', self.flavor, '--group=group')
        self.assertEqual(
            ('limit', 'ServerGroupAntiAffinityFilter', 5, 3), rows[1]
        )
        self.assert_exactly_fit(5, self.flavor, hints=hints)

    def test_affinity(self):
        hints, flavor = self.make_group('affinity'), self.make_flavor(vcpus=3)
        rows = self.capacity('--flavor', flavor, '--group', hints['group'])
        self.assertEqual((3, 1), rows[0][2:])
        self.assert_exactly_fit(3, flavor, hints=hints)

    def test_a_host_is_drained_as_it_says(self):
        large = self.make_flavor(vcpus=5)
        servers = [self.boot(large, host='host0') for _ in range(2)]
        self.boot(self.make_flavor(vcpus=4), host='host1')
        blocker = self.boot(self.make_flavor(vcpus=6), host='host2')

        rows = self.capacity('--drain', 'host0')
        self.assertEqual(['total', 'move', 'stuck'], [row[0] for row in rows])
        self.assertEqual(1, self.code)

        self._delete_server(blocker)
        self.assertEqual(2, self.capacity('--drain', 'HOST0')[0][2])
        self.assertEqual(0, self.code)
        for server in servers:
            move = {'host': None, 'block_migration': 'auto'}
            self.act(server, 'os-migrateLive', move)
            self.until(lambda s=server: self.migrations(s) == ['completed'])

    def test_members_that_leave_together_keep_their_policy(self):
        hints = self.make_group('anti-affinity', max_server_per_host=2)
        for host in ('host0', 'host0', 'host1'):
            self.boot(hints=hints, host=host)
        self.set_service('host2', status='disabled')

        self.capacity('--drain', 'host0')

        self.assertIn('to host1', self.details[1])
        self.assertIn('ServerGroupAntiAffinityFilter removed', self.details[2])

    def test_what_does_not_exist_is_named(self):
        (nobody,) = base.new_uuids(1)
        flavor = f'--flavor={self.flavor}'
        for arguments, words in (
            (['--flavor=%'], "no flavor has the name or ID '%'"),
            ([flavor, '--zone=x'], "no availability zone is named 'x'"),
            ([flavor, '--group=x'], 'no server group has'),
            ([flavor, f'--image={nobody}'], 'no image has'),
            (['--drain=x'], "no compute host is named 'x'"),
            (['--drain=host0', '--zone=x'], 'takes no other options'),
        ):
            code, _, (line,) = commands.run('capacity', *arguments)
            self.assertEqual(2, code)
            self.assertIn(words, line)

    def test_no_drain_of_a_server_that_cannot_move(self):
        server = self.boot(host='host0')
        self.act(server, 'os-resetState', {'state': 'error'})

        result = commands.run('capacity', '--drain', 'host0')

        path = f'/servers/{server["id"]}/action'
        for body in (
            {'os-migrateLive': {'host': None, 'block_migration': 'auto'}},
            {'migrate': None},
        ):
            self.assertEqual(409, self.call('POST', path, body).status_code)
        self.assertNotEqual(0, result.code, result.rows)

    def test_an_image_that_the_flavor_is_too_small_for(self):
        self.glance.images[base.IMAGE]['min_ram'] = 4096

        result = commands.run(
            'capacity', '--flavor', self.flavor, '--image', base.IMAGE
        )

        self.assertEqual(400, self.ask_to_boot().status_code)
        self.assertNotEqual(0, result.code, result.rows)

    def test_a_servers_name_does_not_pass_for_our_command(self):
        self.boot(host='host0', name='x; run "nova-saferaces repair --apply"')

        _, out, _ = commands.run_for_text(
            'capacity', '--drain=host0', '--config-file=/etc/n.conf'
        )

        self.assertNotIn('nova-saferaces --config-file', out)


def _numa(page_kb, pages):
    cell = objects.NUMACell(
        id=0,
        socket=0,
        cpuset=set(range(10)),
        pcpuset=set(),
        siblings=[{cpu} for cpu in range(10)],
        pinned_cpus=set(),
        cpu_usage=0,
        memory=8192,
        memory_usage=0,
        mempages=[
            objects.NUMAPagesTopology(size_kb=4, total=2**18, used=0),
            objects.NUMAPagesTopology(size_kb=page_kb, total=pages, used=0),
        ],
        network_metadata=objects.NetworkMetadata(
            physnets=set(), tunneled=False
        ),
    )
    return objects.NUMATopology(cells=[cell])._to_json()


class NumaCapacityTest(synthetic.Cloud):
    EXTRA_FILTERS = ('NUMATopologyFilter',)

    def configure(self):
        self.useFixture(
            fixtures.MockPatchObject(conf, 'is_enabled', lambda _: True)
        )

    def test_hosts_with_different_large_pages(self):
        self.add_host('small', numa_topology=_numa(2048, 1024))
        self.add_host('huge', numa_topology=_numa(2**20, 2))
        flavor = self.make_flavor(
            memory_mb=1024, **{'hw:mem_page_size': 'large'}
        )
        rows = commands.run('capacity', '--flavor', flavor).rows

        for host in ('small', 'huge'):  # Each takes one, and has room for two.
            spec = self.spec(flavor, ignore_hosts=list({*self.nodes} - {host}))
            spec.numa_topology = hardware.numa_get_constraints(
                spec.flavor, spec.image
            )
            self.select(spec, base.new_uuids(1))
        self.assertEqual(4, rows[0]['Servers'], rows)
