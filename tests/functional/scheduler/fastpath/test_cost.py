"""A request does about the work that Nova's would, and delays no other."""

from nova import exception
from nova import objects
from nova.virt import hardware
from oslo_config import cfg

from tests.functional import base
from tests.functional import interleave
from tests.functional.scheduler import synthetic


class CostTestCase(synthetic.Cloud):
    def calls_to(self, owner, name):
        calls = []

        def note(real, *args, **kwargs):
            calls.append(args)
            return real(*args, **kwargs)

        self.wrap(owner, name, note)
        return calls


class Filtering(CostTestCase):
    EXTRA_FILTERS = ('NUMATopologyFilter',)

    def setUp(self):
        super().setUp()
        self.add_host('a', vcpus=64, numa_topology=synthetic.two_numa_cells())

    def numa_spec(self, vcpus=1, **fields):
        specs = {'hw:numa_nodes': '1', 'group_policy': 'none'}
        spec = self.spec(self.make_flavor(vcpus, **specs), **fields)
        spec.numa_topology = hardware.numa_get_constraints(
            spec.flavor, spec.image
        )
        return spec

    @base.as_on_stock
    def test_a_request_that_is_slow_in_a_filter_holds_up_no_other(self):
        slow = interleave.Gate()
        self.addCleanup(slow.open)
        self.wrap(hardware, 'numa_fit_instance_to_host', slow.before)
        spec = self.numa_spec()
        first = interleave.start(lambda: self.select(spec, base.new_uuids(1)))
        slow.wait_until_reached()

        answer = self.select(self.spec(), base.new_uuids(1))

        self.assertEqual(['a'], base.first_hosts(answer))
        self.assertFalse(first.done())
        slow.open()
        first.result(60)

    def test_a_refusal_runs_each_filter_once_and_logs_as_nova_does(self):
        fits = self.calls_to(hardware, 'numa_fit_instance_to_host')
        self.assertRaises(
            exception.NoValidHost, self.offered, self.numa_spec(16)
        )
        self.assertEqual(1, len(fits))
        self.assertIn(
            'NUMATopologyFilter: (start: 1, end: 0)', self.stdlog.logger.output
        )

    def test_only_the_best_few_hosts_are_fitted(self):
        for number in range(8):
            self.add_host(
                f'n{number}',
                free_ram_mb=8000 - number,
                numa_topology=synthetic.two_numa_cells() if number else None,
            )
        fits = self.calls_to(hardware, 'numa_fit_instance_to_host')

        self.assertEqual(['a', 'n1', 'n2'], self.offered(self.numa_spec()))

        # Those three, one for the weighers' bounds, and the winner again.
        self.assertLessEqual(len(fits), 5)

    def test_a_widened_search_does_not_try_every_device(self):
        """Three of seven devices can be picked in 210 ways."""
        self.flags(max_placement_results=4, group='scheduler')
        self.options(max_search_results=200)
        for number, device in enumerate(base.new_uuids(7)):
            provider = {
                'name': f'gpu{number}',
                'uuid': device,
                'parent_provider_uuid': self.nodes['a'].uuid,
            }
            self.placement.post(
                '/resource_providers', provider, version='1.20'
            )
            self._set_inventory(device, {'resource_class': 'VGPU', 'total': 1})
        groups = [
            objects.RequestGroup(requester_id=name, resources={'VGPU': 1})
            for name in 'xyz'
        ]
        spec = self.numa_spec(16, requested_resources=groups)
        fits = self.calls_to(hardware, 'numa_fit_instance_to_host')

        self.assertRaises(exception.NoValidHost, self.offered, spec)

        self.assertEqual(4 + 8 + 8, len(fits))
        self.assertIn(
            'ended after 200 candidates: max_search_results was reached',
            self.stdlog.logger.output,
        )


class ImageWeigher(CostTestCase):
    HOSTS = 2

    def configure(self):
        if not hasattr(
            cfg.CONF.filter_scheduler, 'image_props_weight_multiplier'
        ):
            self.skipTest('Nova has this weigher from release 31')
        self.flags(image_props_weight_multiplier=1, group='filter_scheduler')

    @base.as_on_stock
    def test_a_request_loads_no_server(self):
        self.ask_to_boot(count=4)
        self.assertEqual({'ACTIVE': 4}, self.statuses())
        self.select(self.spec(), base.new_uuids(1))
        loads = self.calls_to(objects.Instance, 'obj_load_attr')

        self.select(self.spec(), base.new_uuids(1))

        self.assertEqual([], loads)
