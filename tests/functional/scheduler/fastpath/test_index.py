"""The provider index may overlook a gain for a while, and nothing else."""

import functools
import json
import os
import threading
import time
import types
import uuid

import fixtures
from nova import exception
from nova.virt import hardware

from nova_saferaces import errors
from nova_saferaces.claims import inflight
from nova_saferaces.coordination import aggregate_sync
from nova_saferaces.scheduler.fastpath import candidate_source
from nova_saferaces.scheduler.fastpath import index
from nova_saferaces.scheduler.fastpath import providers
from nova_saferaces.scheduler.phases import observe
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave
from tests.functional.scheduler import synthetic

AVX2 = 'HW_CPU_X86_AVX2'


def hosts_of(selections):
    return [each.service_host for each in selections]


def claim_of(selection):
    return json.loads(selection.allocation_request)['allocations']


class Indexed(synthetic.Cloud):
    """Of hosts a to d, an earlier one has more memory and weighs better."""

    EXTRA_FILTERS = ['NUMATopologyFilter']

    def setUp(self):
        super().setUp()
        self.patch(providers, '_THOROUGH_AFTER', (10**6, 10**6))
        # As on a large cloud, where a few changes are read one by one.
        self.patch(providers, '_PROVIDERS_A_CALL', 0.01)
        for number, host in enumerate('abcd'):
            self.add_host(host, traits=[AVX2], free_ram_mb=8000 - number)

    def patch(self, owner, name, value):
        self.useFixture(fixtures.MockPatchObject(owner, name, value))

    def searches(self):
        return self.wire.count(faults.is_search)

    def predicted(self, spec=None):
        """As `offered`, which must not have needed placement's query."""
        before = self.searches()
        hosts = self.offered(spec)
        self.assertEqual(before, self.searches())
        return hosts

    def seen(self, spec):
        self.refresh_index()
        self.assertEqual(['a', 'b', 'c'], self.predicted(spec))
        return spec

    def both(self, spec):
        """Nova's Selections, and ours."""
        return [self.ask(each, spec)[0] for each in (self.stock(), self.ours)]

    def assert_same_hosts(self, spec):
        self.assertEqual(*map(hosts_of, self.both(spec)))

    def url_of(self, host):
        return f'/resource_providers/{self.nodes[host].uuid}'

    def add_gpu(self, host):
        name = str(uuid.uuid4())
        parent = self.nodes[host].uuid
        body = {'uuid': name, 'name': name, 'parent_provider_uuid': parent}
        self.placement.post('/resource_providers', body, version='1.20')
        self.nodes[name] = types.SimpleNamespace(uuid=name)
        self.set_inventory(name, VGPU=1)
        return name

    def needs_gpu(self):
        return self.spec(self.make_flavor(**{'resources:VGPU': '1'}))

    def let_pass(self, seconds):
        real = time.monotonic
        self.patch(time, 'monotonic', lambda: real() + seconds)

    def needs_avx2(self):
        return self.spec(self.make_flavor(**{f'trait:{AVX2}': 'required'}))

    def zone(self, hosts):
        zone = self.add_aggregate(hosts, availability_zone='zone')
        for host in hosts:
            self.set_provider_aggregates(host, zone)
        return zone


class Requests(Indexed):
    def test_no_shape_needs_a_query(self):
        self.zone('bcd')
        self.refresh_index()
        for spec, hosts in (
            (self.spec(), 'abc'),
            (self.needs_avx2(), 'abc'),
            (self.spec(self.make_flavor(vcpus=7)), 'abc'),
            (self.spec(availability_zone='zone'), 'bcd'),
        ):
            self.assertEqual(list(hosts), self.predicted(spec))

    def test_there_is_no_index_with_a_window_of_zero(self):
        self.restart_schedulers(candidate_reuse=0)
        used = self.ours.host_manager.candidate_source
        self.assertNotIsInstance(used, candidate_source.CandidateSource)

    def test_only_a_large_cloud_starts_the_index(self):
        started = []
        self.patch(index.Keeper, 'start', lambda _: started.append(None))
        for least, expected in ((5, 0), (4, 1)):
            self.patch(candidate_source, 'MIN_HOSTS', least)
            self.offered()
            self.assertEqual(expected, len(started))

    def test_a_gain_is_overlooked_only_within_the_window(self):
        spec = self.seen(self.spec())
        self.add_host('new', free_ram_mb=8192)
        self.assertEqual('a', self.offered(spec)[0])
        self.let_pass(61)
        self.assertEqual('new', self.offered(spec)[0])

    def test_requests_at_once_share_what_placement_confirms(self):
        self.refresh_index()
        self.wrap(observe.Observer, 'observe', self.meeting(2).before)
        gate = interleave.Gate()
        self.wrap(observe.Observer, 'observe', gate.after)
        self.wire.calls.clear()
        for host in 'bcd':
            self.update_service(host, disabled=True)
        first, second = (
            interleave.start(functools.partial(self.select, self.spec(), [u]))
            for u in base.new_uuids(2)
        )
        gate.wait_until_reached()
        self.until(lambda: first.done() or second.done())
        gate.open()
        for each in (first, second):
            each.result(interleave.DEADLINE)

        asked = self.wire.count(
            lambda _, url: url.startswith(self.url_of('a'))
        )
        self.assertEqual(1, asked)

    def test_a_prediction_that_is_cut_short_moves_over_the_cloud(self):
        self.flags(max_placement_results=1, group='scheduler')
        self.patch(candidate_source, '_STRIDE', 1)
        chosen = []
        for _ in range(4):
            self.refresh_index()
            chosen += self.predicted()
        self.assertEqual(list('abcd'), sorted(chosen))

    def test_a_forbidden_trait_that_placement_lacks_is_refused_as_in_nova(
        self,
    ):
        self.refresh_index()
        spec = self.spec(self.make_flavor(**{'trait:CUSTOM_NO': 'forbidden'}))
        self.assertRaises(exception.NoValidHost, self.offered, spec)

    def test_a_pinned_server_claims_pcpu_that_was_just_freed(self):
        self.flags(disable_fallback_pcpu_query=False, group='workarounds')
        self.add_host(
            'mixed',
            inventory={'PCPU': 8},
            numa_topology=synthetic.two_numa_cells(),
        )
        node, url = self.nodes['mixed'].uuid, f'/allocations/{uuid.uuid4()}'
        body = {
            'allocations': {node: {'resources': {'PCPU': 8}}},
            'project_id': 'project',
            'user_id': 'user',
        }
        self.placement.put(url, body, version='1.12')
        self.refresh_index()
        self.placement.delete(url)
        spec = self.spec(self.make_flavor(**{'hw:cpu_policy': 'dedicated'}))
        spec.numa_topology = hardware.numa_get_constraints(
            spec.flavor, spec.image
        )

        theirs, ours = self.both(spec)

        self.assertEqual(claim_of(theirs[0]), claim_of(ours[0]))

    def test_a_limit_is_not_spent_on_the_devices_of_one_host(self):
        self.flags(max_placement_results=24, group='scheduler')
        for host in 'abcd' * 24:
            self.add_gpu(host)
        self.refresh_index()
        self.assertEqual([3, 3], list(map(len, self.both(self.needs_gpu()))))

    def test_a_host_that_lost_its_room_is_not_an_alternate(self):
        spec = self.seen(self.spec())
        for host in 'bc':
            self.set_inventory(host, VCPU=10, MEMORY_MB=1, DISK_GB=100)
        self.assert_same_hosts(spec)

    def test_a_device_that_moved_to_another_host_is_not_claimed(self):
        gpu = self.add_gpu('a')
        self.refresh_index()
        body = {'name': gpu, 'parent_provider_uuid': self.nodes['b'].uuid}
        moved = self.placement.put(self.url_of(gpu), body, version='1.37')
        self.assertEqual(200, moved.status)
        self.assert_same_hosts(self.needs_gpu())

    def test_a_claimed_host_that_lost_a_trait_is_never_offered(self):
        spec = self.seen(self.needs_avx2())
        self.assertEqual(
            ['a'], base.first_hosts(self.select(spec, base.new_uuids(1)))
        )
        self.set_traits('a')
        self.flags(max_attempts=4, group='scheduler')
        self.assertEqual(['b', 'c', 'd'], self.offered(spec))

    def test_a_recheck_that_cannot_be_made_passes_no_host(self):
        spec = self.seen(self.needs_avx2())
        self.set_traits('c')
        url_of_c = f'/resource_providers/{self.nodes["c"].uuid}'
        self.wire.on(lambda _, url: url.startswith(url_of_c), faults.unwell)
        self.assertEqual(['a', 'b', 'd'], self.offered(spec))

    def test_a_garbled_recheck_fails_no_request(self):
        def cut_short(send):
            response = send()
            response._content = response.content[:9]
            return response

        spec = self.seen(self.spec())
        self.wire.on(
            lambda _, url: url.startswith(self.url_of('c')),
            faults.once(cut_short),
        )
        answer = self.select(spec, base.new_uuids(1))
        self.assertEqual(['a'], base.first_hosts(answer))

    def test_a_disabled_or_forced_down_host_is_never_offered(self):
        spec = self.seen(self.spec())
        self.update_service('a', disabled=True)
        self.update_service('b', forced_down=True)
        self.assertEqual(['c', 'd'], self.offered(spec))

    def test_a_host_that_gained_a_forbidden_trait_is_never_offered(self):
        spec = self.seen(self.spec())
        self.set_traits('a', 'COMPUTE_STATUS_DISABLED')
        self.assertEqual(['b', 'c', 'd'], self.offered(spec))

    def test_a_host_that_lost_a_trait_is_not_even_an_alternate(self):
        spec = self.seen(self.needs_avx2())
        self.set_traits('c')
        self.assertEqual(['a', 'b', 'd'], self.offered(spec))

    def test_a_host_whose_provider_is_deleted_is_never_offered(self):
        spec = self.seen(self.spec())
        self.placement.delete(f'/resource_providers/{self.nodes["b"].uuid}')
        self.assertEqual(['a', 'c', 'd'], self.offered(spec))

    def test_a_host_that_lost_its_room_is_not_chosen(self):
        spec = self.seen(self.spec())
        self.set_inventory('a', VCPU=10, MEMORY_MB=1, DISK_GB=100)
        self.assertEqual(['b', 'c', 'd'], self.offered(spec))

    def test_a_host_that_left_an_aggregate_in_placement_is_never_offered(self):
        self.zone('abcd')
        spec = self.seen(self.spec(availability_zone='zone'))
        self.set_provider_aggregates('a')
        self.assertEqual(['b', 'c', 'd'], self.offered(spec))

    def test_a_host_that_joined_a_forbidden_aggregate_is_never_offered(self):
        self.flags(enable_isolated_aggregate_filtering=True, group='scheduler')
        kept = self.add_aggregate([], **{'trait:CUSTOM_LICENCE': 'required'})
        spec = self.seen(self.spec())
        self.set_provider_aggregates('a', kept)
        self.assertEqual(['b', 'c', 'd'], self.offered(spec))

    def test_an_aggregate_change_is_seen_at_once_and_so_is_its_sync(self):
        zone = self.zone('abcd')
        self.add_host('new', free_ram_mb=8192)
        spec = self.seen(self.spec(availability_zone='zone'))

        note = aggregate_sync.record_change(zone.uuid, 'new')
        zone.add_host('new')
        before = self.searches()
        self.offered(spec)
        self.assertEqual(before + 1, self.searches())
        self.seen(spec)
        self.set_provider_aggregates('new', zone)
        aggregate_sync.forget_change(note)

        self.assertEqual('new', self.offered(spec)[0])

    def test_a_refusal_never_comes_from_the_index(self):
        spec = self.seen(self.spec())
        self.add_host('new')
        for host in 'abcd':
            self.update_service(host, disabled=True)
        self.assertEqual(['new'], self.offered(spec))

    def test_an_empty_prediction_costs_just_one_query(self):
        self.refresh_index()
        spec, before = self.spec(self.make_flavor(vcpus=20)), self.searches()
        self.assertRaises(exception.NoValidHost, self.offered, spec)
        self.assertEqual(before + 1, self.searches())
        self.add_host('large', vcpus=20)
        self.assertEqual(['large'], self.offered(spec))

    def test_room_taken_since_the_reading_costs_no_conflict(self):
        spec = self.seen(self.spec(self.make_flavor(vcpus=6)))
        answers = [self.select(spec, [one]) for one in base.new_uuids(4)]
        self.assertEqual(
            list('abcd'), [base.first_hosts(each)[0] for each in answers]
        )
        self.assertEqual(0, self.wire.conflicts())

    def test_a_claim_that_has_landed_since_the_reading_still_takes_room(self):
        self.patch(inflight, '_COMMIT_LAG', 0)
        self.patch(inflight, '_MOMENT', 0)
        spec = self.seen(self.spec(self.make_flavor(vcpus=6)))
        (server,) = base.new_uuids(1)
        self.select(spec, [server])
        self.add_server('a', uuid=server)
        self.assertEqual(['b', 'c', 'd'], self.predicted(spec))


class Refreshing(Indexed):
    def fill(self, host):
        """Returns the URL of an allocation that leaves the host no CPU."""
        url = f'/allocations/{base.new_uuids(1)[0]}'
        body = {
            'allocations': {
                self.nodes[host].uuid: {'resources': {'VCPU': 10}}
            },
            'project_id': 'project',
            'user_id': 'user',
        }
        self.placement.put(url, body, version='1.12')
        for _ in range(3):
            self.refresh_index()
        self.assertNotIn(host, self.predicted())
        return url

    def test_an_idle_cloud_costs_two_calls(self):
        for _ in range(3):
            self.refresh_index()
        self.wire.calls.clear()
        self.refresh_index()
        urls = [url for _, url, _ in self.wire.calls]
        self.assertEqual(['/resource_providers', '/traits'], urls)

    def test_a_claim_costs_no_listing_of_aggregates(self):
        self.zone('abcd')
        for _ in range(3):
            self.refresh_index()
        self.select(self.spec(), base.new_uuids(1))
        self.wire.calls.clear()
        self.refresh_index()
        self.assertEqual(0, self.wire.count(lambda _, u: 'member_of' in u))

    def test_gains_are_read_without_a_query(self):
        zone = self.zone('bcd')
        self.set_traits('a')
        self.set_inventory('a', VCPU=1, MEMORY_MB=1, DISK_GB=1)
        spec = self.needs_avx2()
        spec.availability_zone = 'zone'
        for _ in range(2):
            self.refresh_index()
        before = self.searches()

        self.set_traits('a', AVX2)
        self.set_provider_aggregates('a', zone)
        self.set_inventory('a', VCPU=10, MEMORY_MB=8192, DISK_GB=100)
        self.add_host('new', traits=[AVX2], free_ram_mb=8192)
        self.set_provider_aggregates('new', zone)
        self.refresh_index()

        self.assertEqual(['new', 'a', 'b'], self.offered(spec))
        self.assertEqual(before, self.searches())

    def test_a_delete_is_seen_although_its_host_reports_it_first(self):
        allocation = self.fill('a')
        self.update_node('a', running_vms=0)
        self.refresh_index()
        self.placement.delete(allocation)
        self.refresh_index()
        self.assertEqual('a', self.predicted()[0])

    def test_an_allocation_removed_by_hand_is_seen_in_the_end(self):
        self.placement.delete(self.fill('a'))
        self.let_pass(10**6)
        self.refresh_index()
        self.assertEqual('a', self.predicted()[0])

    def test_a_provider_that_was_made_anew_is_read_anew(self):
        def make(vcpus):
            self.placement.delete(self.url_of('a'))
            body = {'uuid': self.nodes['a'].uuid, 'name': 'a'}
            self.placement.post('/resource_providers', body, version='1.20')
            self.set_inventory('a', VCPU=vcpus, MEMORY_MB=8192, DISK_GB=100)
            self.set_traits('a')

        self.patch(providers, '_THOROUGH_AFTER', (0, 0))
        for vcpus in (1, 10):
            make(vcpus)
            for _ in range(3):
                self.refresh_index()
        self.assert_same_hosts(self.spec(self.make_flavor(vcpus=2)))

    def test_a_claim_that_nova_takes_back_is_seen(self):
        """As when a live migration fails its checks on the destination."""
        spec = self.spec(self.make_flavor(vcpus=10))
        (server,) = base.new_uuids(1)
        self.assertEqual(['a'], base.first_hosts(self.select(spec, [server])))
        for _ in range(2):
            self.refresh_index()
        self.ours.placement_client.delete_allocation_for_instance(
            self.context, server, force=True
        )
        for _ in range(2):
            self.refresh_index()
        self.assert_same_hosts(spec)

    def test_a_provider_that_goes_while_it_is_read_is_left_out(self):
        url = f'/resource_providers/{self.nodes["a"].uuid}'

        def delete_first(send):
            self.placement.delete(url)
            return send()

        self.wire.on(lambda _, asked: asked.startswith(url), delete_first)
        self.refresh_index()
        self.assertEqual(['b', 'c', 'd'], self.predicted())

    def test_a_reading_that_fails_is_not_begun_anew(self):
        def is_inventory(method, url):
            return url.endswith('/inventories')

        self.wire.on(lambda _, url: url == '/traits', faults.down)
        self.assertRaises(errors.PlacementUnavailable, self.refresh_index)
        self.assertEqual(4, self.wire.count(is_inventory))
        self.wire.heal()
        self.seen(self.spec())
        self.assertEqual(4, self.wire.count(is_inventory))

    def test_another_worker_takes_it_from_the_file_if_that_is_whole(self):
        keeper = self.refresh_index()
        read, keeper._index = keeper._index, None
        self.assertEqual(['a', 'b', 'c'], self.predicted())
        self.assertEqual(read, keeper._index)

        keeper._index, before = None, self.searches()
        os.pwrite(keeper._file.fileno(), b'torn', 100)
        self.offered()
        self.assertEqual(before + 1, self.searches())

    def test_one_worker_reads_and_another_takes_over_when_it_dies(self):
        keeper = self.refresh_index()
        (hear, say), (wait, end) = os.pipe(), os.pipe()
        if not (worker := os.fork()):
            os.write(say, b'%d' % keeper._is_the_reader())
            os.read(wait, 1)
            os._exit(0)
        try:
            self.assertEqual(b'1', os.read(hear, 1))
            self.assertFalse(keeper._is_the_reader())
        finally:
            os.write(end, b'.')
            os.waitpid(worker, 0)
            for each in (hear, say, wait, end):
                os.close(each)
        self.assertTrue(keeper._is_the_reader())


class Keeping(synthetic.Cloud):
    patch = Indexed.patch

    def keep_for(self, keeper, seconds, clock):
        """Run the thread's loop here, on a clock that only it moves."""

        def sleep(pause):
            clock.now += pause
            if clock.now > seconds:
                raise SystemExit()

        fake = types.SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
        for module in (index, providers):
            self.patch(module, 'time', fake)
        self.assertRaises(SystemExit, keeper._keep)

    def test_a_placement_that_times_out_is_given_rest(self):
        clock = types.SimpleNamespace(now=0, busy=0)

        def time_out():
            clock.now += 40
            clock.busy += 40
            raise errors.PlacementUnavailable('timed out')

        keeper = index.Keeper(None, 60)
        keeper.refresh = time_out
        self.keep_for(keeper, 3600, clock)
        self.assertLess(clock.busy / clock.now, 0.5)

    def test_a_short_window_does_not_keep_a_large_placement_busy(self):
        clock = types.SimpleNamespace(now=0, busy=0)

        def read():
            clock.now += 1
            clock.busy += 1
            return types.SimpleNamespace(trees=range(10000))

        keeper = index.Keeper(None, 1)
        keeper.refresh = read
        self.keep_for(keeper, 3600, clock)
        self.assertLess(clock.busy / clock.now, 0.05)

    def test_two_first_requests_start_one_thread(self):
        keeper, kept = index.Keeper(None, 60), threading.Semaphore(0)
        keeper._keep = kept.release
        starts = []

        def let_another_in(real, thread):
            # Thread.start() gives up the GIL before is_alive() is true.
            if thread.name == 'provider index':
                starts.append(thread)
                if len(starts) == 1:
                    other = threading.Thread(target=keeper.start, daemon=True)
                    other.start()
                    other.join(1)
                    self.assertEqual(1, len(starts))
            real(thread)

        self.wrap(threading.Thread, 'start', let_another_in)
        keeper.start()
