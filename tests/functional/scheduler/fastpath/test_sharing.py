"""What one request hands to the next changes no answer."""

import functools
import json

from nova import objects
from nova.virt import hardware

from nova_saferaces.claims import inflight
from nova_saferaces.scheduler.phases import observe
from tests.functional import base
from tests.functional import interleave
from tests.functional.scheduler import synthetic


def numa_node():
    cell = objects.NUMACell(
        id=0,
        cpuset=set(range(10)),
        pcpuset=set(),
        memory=8192,
        cpu_usage=0,
        memory_usage=0,
        pinned_cpus=set(),
        siblings=[{cpu} for cpu in range(10)],
        mempages=[],
    )
    return json.dumps(objects.NUMATopology(cells=[cell]).obj_to_primitive())


class Sharing(synthetic.Cloud):
    """Of hosts a to c, an earlier one has more memory and weighs better."""

    EXTRA_FILTERS = ('NUMATopologyFilter', 'DifferentHostFilter')

    def setUp(self):
        super().setUp()
        for number, host in enumerate('abc'):
            self.add_host(
                host, free_ram_mb=8000 - number, numa_topology=numa_node()
            )
        self.assertEqual(['a', 'b', 'c'], self.offered())

    def test_a_filters_limits_stay_with_their_request(self):
        spec = self.spec(self.make_flavor(**{'hw:numa_nodes': '1'}))
        spec.numa_topology = hardware.numa_get_constraints(
            spec.flavor, spec.image
        )
        (with_numa,) = self.ask(self.ours, spec)
        (plain,) = self.ask(self.ours, self.spec())

        self.assertTrue(all(each.limits.numa_topology for each in with_numa))
        self.assertFalse(any(each.limits.numa_topology for each in plain))

    def test_verdicts_and_listed_servers_stay_with_their_request(self):
        servers = {host: self.add_server(host) for host in 'bc'}
        for shunned, left in ('bc', 'cb'):
            hints = {'different_host': [servers[shunned]]}
            spec = self.spec(scheduler_hints=hints)
            self.assertEqual(['a', left], self.offered(spec))

    def test_each_request_claims_its_own_amounts(self):
        (server,) = base.new_uuids(1)
        self.update_service('a', disabled=True)
        self.select(self.spec(self.make_flavor(vcpus=3)), [server])
        self.assertEqual({server: {'b': 3}}, self.ledger())

    def test_a_claim_that_is_over_no_longer_weighs(self):
        self.select(self.spec(), base.new_uuids(1))
        # Its entry is gone afterwards.
        self.assertEqual(['b', 'c', 'a'], self.offered())
        self.assertEqual(['a', 'b', 'c'], self.offered())

    def test_new_multipliers_count_at_once(self):
        self.add_aggregate(['c'], ram_weight_multiplier='2')
        self.assertEqual(['c', 'a', 'b'], self.offered())
        self.flags(ram_weight_multiplier=-1, group='filter_scheduler')
        self.assertEqual(['c', 'b', 'a'], self.offered())

    def test_a_claim_that_lands_after_anothers_reading_is_not_missed(self):
        (server,) = base.new_uuids(1)
        self.select(self.spec(), [server])

        def land(real, *args, **kwargs):
            self.states(uuids=[node.uuid for node in self.nodes.values()])
            self.add_server('a', uuid=server)
            self.update_node('a', free_ram_mb=4000)
            return real(*args, **kwargs)

        self.wrap(inflight.InFlight, 'drop_finished', land)

        self.assertEqual(['b', 'c', 'a'], self.offered())

    def test_requests_at_once_do_not_share_a_host(self):
        self.select(self.spec(), base.new_uuids(1))
        self.wrap(observe.Observer, 'observe', self.meeting(2).before)
        interleave.at_once(
            *(
                functools.partial(self.select, self.spec(), [server])
                for server in base.new_uuids(2)
            )
        )

        hosts = [host for held in self.ledger().values() for host in held]
        self.assertEqual(['a', 'b', 'c'], sorted(hosts))
