"""NoValidHost only when no host could take the request."""

from nova import objects

from tests.functional import base
from tests.functional import faults
from tests.functional.base import HOST


class Search(base.Cloud):
    HOSTS = 4
    EXTRA_FILTERS = ['AggregateInstanceExtraSpecsFilter']

    def flavor_for_the_last_host(self):
        self.flags(max_placement_results=1, group='scheduler')
        (first,) = self.hosts_offered(self.flavor)
        wanted = [host for host in self.hosts if host != first][-1]
        aggregate = self._create_aggregate('a')
        self.change_aggregate(aggregate, add_host={'host': wanted})
        self.change_aggregate(aggregate, set_metadata={'metadata': {'a': 'b'}})
        return self.make_flavor(a='b'), wanted

    @base.race
    def test_a_host_beyond_the_result_limit_is_found(self):
        flavor, wanted = self.flavor_for_the_last_host()
        self.assertEqual(wanted, self.boot(flavor)[HOST])

    def test_the_search_stops_at_its_bound_or_when_switched_off(self):
        flavor, _ = self.flavor_for_the_last_host()
        self.options(max_search_results=1)
        self.assertEqual([], self.hosts_offered(flavor))
        self.options(max_search_results=100, exhaustive_search=False)
        self.assertEqual([], self.hosts_offered(flavor))

    @base.race
    def test_candidates_that_went_stale_are_asked_for_again(self):
        self.flags(max_placement_results=1, group='scheduler')
        whole_host = self.make_flavor(vcpus=10)

        def fill_the_candidate(send):
            response = send()
            (candidate,) = response.json()['allocation_requests']
            self.placement.put(
                f'/allocations/{base.new_uuids(1)[0]}',
                {
                    'allocations': candidate['allocations'],
                    'project_id': 'p',
                    'user_id': 'u',
                },
                version='1.12',
            )
            return response

        self.wire.on(faults.is_search, faults.once(fill_the_candidate))

        self.assertEqual('ACTIVE', self.boot(whole_host)['status'])

    @base.race
    def test_a_host_in_no_cell_is_passed_over(self):
        for host in self.hosts[1:]:
            objects.HostMapping.get_by_host(self.new_context(), host).destroy()
        self.boot(host='host0')  # Now weighed worst.

        self.assertEqual('host0', self.boot()[HOST])

    def test_a_refusal_is_logged_in_one_line_and_kept_from_the_tenant(self):
        response = self.ask_to_boot(self.make_flavor(a='b'))
        server = self.settled(response.json()['server'])

        (line,) = [
            line
            for line in self.stdlog.logger.output.splitlines()
            if 'No valid host for request' in line
        ]
        self.assertIn(response.headers['x-openstack-request-id'], line)
        self.assertIn(
            'AggregateInstanceExtraSpecsFilter removed the last of 4', line
        )
        self.assertEqual(
            'No valid host was found. There are not enough hosts available.',
            server['fault']['message'].splitlines()[0],
        )


class Cells(base.Cloud):
    HOSTS = 0
    NUMBER_OF_CELLS = 2

    def configure(self):
        self.set_disabled(True)

    def set_disabled(self, disabled):
        cell = self.cell_mappings['cell2']
        cell.disabled = disabled
        cell.save()

    @base.race
    def test_a_cell_enabled_after_start_up_is_used(self):
        self._start_compute('far', cell_name='cell2')
        self.assertEqual([], self.hosts_offered(self.flavor))
        self.set_disabled(False)
        self.assertEqual('far', self.boot()[HOST])
