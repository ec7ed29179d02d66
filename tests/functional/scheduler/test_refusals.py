"""NoValidHost only when no host could take the request."""

import fixtures
from nova import context as nova_context
from nova import objects

from nova_saferaces.cloud import cells
from tests.functional import base
from tests.functional import faults
from tests.functional import interleave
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
        with self.unless('the host beyond the limit is missed'):
            self.assertEqual(wanted, self.boot(flavor)[HOST])

    def test_the_search_stops_at_its_bound_or_when_switched_off(self):
        flavor, _ = self.flavor_for_the_last_host()
        self.options(max_search_results=1)
        self.assertEqual([], self.hosts_offered(flavor))
        self.restart_schedulers(
            max_search_results=100, exhaustive_search=False
        )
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

        with self.unless('the boot is refused with hosts free'):
            self.assertEqual('ACTIVE', self.boot(whole_host)['status'])

    @base.race
    def test_a_host_in_no_cell_is_passed_over(self):
        for host in self.hosts[1:]:
            objects.HostMapping.get_by_host(self.new_context(), host).destroy()
        self.boot(host='host0')  # Now weighed worst.

        server = self.boot()
        with self.unless('a host in no cell is chosen'):
            self.assertEqual('host0', server[HOST])
        # A move needs no mapping.
        self.act(server, 'migrate')
        self.assertEqual('VERIFY_RESIZE', self.settled(server)['status'])

    def test_a_refusal_is_logged_in_one_line_and_kept_from_the_tenant(self):
        server = self.boot(self.make_flavor(a='b'))
        (action,) = self.api.get_instance_actions(server['id'])

        (line,) = [
            line
            for line in self.stdlog.logger.output.splitlines()
            if 'No valid host for request' in line
        ]
        self.assertIn(action['request_id'], line)
        self.assertIn(
            'AggregateInstanceExtraSpecsFilter removed the last of 4', line
        )
        self.assertIn('the search ended after 4 candidates', line)
        self.assertIn('max_allocation_candidates', line)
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
        with self.unless('the enabled cell is overlooked'):
            self.assertEqual('far', self.boot()[HOST])

    def test_a_disabled_cell_is_not_asked_about_its_claims(self):
        self._start_compute('near')
        self._start_compute('far', cell_name='cell2')
        self.set_disabled(False)
        self.boot(host='far')
        self.set_disabled(True)
        self.schedulers[0].manager.reset()
        asked = set()

        def note(real, context, cells, *args):
            asked.update(cell.name for cell in cells)
            return real(context, cells, *args)

        self.wrap(nova_context, 'scatter_gather_cells', note)

        self.assertEqual(['near'], self.hosts_offered(self.flavor))
        self.assertEqual({'cell1'}, asked)

    def test_a_stuck_read_keeps_only_background_work_from_its_cell(self):
        stuck = interleave.Gate()
        self.addCleanup(stuck.open)
        cell = self.cell_mappings['cell2'].uuid

        def ask():
            return cells.ask_cells(self.new_context(), lambda *a: 1, [cell])

        sweep = cells.in_background()(ask)
        self.wrap(cells, 'in_cell', stuck.before)
        first = interleave.start(sweep)
        stuck.wait_until_reached()
        with fixtures.MockPatchObject(cells, 'TIMEOUT', 0):
            self.assertEqual({}, sweep())
        self.assertEqual({cell: 1}, ask())
        stuck.open()

        self.assertEqual({cell: 1}, first.result(60))
        self.assertEqual({cell: 1}, sweep())
