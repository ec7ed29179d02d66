"""Nested and sharing providers, and which one serves which request group."""

import json

from nova import exception
from nova import objects
from nova.scheduler import manager as stock_manager

from tests.functional import base
from tests.functional import faults


class Providers(base.Cloud):
    HOSTS = 1

    def add_provider(self, name, resource_class, total, parent=None):
        (uuid,) = base.new_uuids(1)
        body = {'name': name, 'uuid': uuid, 'parent_provider_uuid': parent}
        self.placement.post('/resource_providers', body, version='1.20')
        self._set_inventory(
            uuid, {'resource_class': resource_class, 'total': total}
        )
        return uuid

    def add_devices(self, count):
        root = self._get_provider_uuid_by_name('host0')
        return [
            self.add_provider(f'gpu{n}', 'VGPU', 1, root) for n in range(count)
        ]

    def device_spec(self):
        group = objects.RequestGroup(
            requester_id='port', resources={'VGPU': 1}
        )
        return self.spec(requested_resources=[group])

    def mapped(self, answer):
        return [
            json.loads(selections[0].allocation_request)['mappings']['port']
            for selections in answer
        ]

    @base.race
    def test_the_second_candidate_is_used_when_the_first_is_taken(self):
        devices = self.add_devices(2)
        spec, uuids = self.device_spec(), base.new_uuids(2)
        try:
            answer = self.select(spec, uuids)
        except exception.NoValidHost as error:
            with self.unless('the request is refused with a device free'):
                self.fail(str(error))

        self.assertCountEqual([[d] for d in devices], self.mapped(answer))
        self.assertEqual(answer, self.select(spec, uuids))

    def test_a_stock_schedulers_claim_is_returned_with_its_mapping(self):
        self.add_devices(2)
        spec, uuids = self.device_spec(), base.new_uuids(1)
        first = stock_manager.SchedulerManager.select_destinations(
            self.schedulers[0].manager,
            self.new_context(),
            spec_obj=spec.obj_clone(),
            instance_uuids=uuids,
            return_objects=True,
        )
        before = self.ledger()

        second = self.select(spec, uuids)

        self.assertEqual(self.mapped(first), self.mapped(second))
        self.assertEqual(before, self.ledger())

    def test_room_on_a_sharing_provider_is_counted_across_hosts(self):
        self._start_compute('host1')
        pool = self.add_provider('pool', 'IPV4_ADDRESS', 2)
        self._set_provider_traits(pool, ['MISC_SHARES_VIA_AGGREGATE'])
        (aggregate,) = base.new_uuids(1)
        for provider in self._get_all_providers():
            self._set_aggregate(provider['uuid'], aggregate)
        flavor = self.make_flavor(**{'resources:IPV4_ADDRESS': '1'})

        self.ask_to_boot(flavor, count=3)
        self.assertEqual({'ERROR': 3}, self.statuses())
        self.assertEqual(0, self.wire.count(faults.is_claim))
        self.ask_to_boot(flavor, count=2)
        self.assertEqual({'ACTIVE': 2, 'ERROR': 3}, self.statuses())
        self.assertEqual({'IPV4_ADDRESS': 2}, self._get_provider_usages(pool))
