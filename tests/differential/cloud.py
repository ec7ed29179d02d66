"""One cloud of real Nova and placement, which does as a history says."""

import collections
import functools
import json
import logging
import os

from nova import context as nova_context
from nova import rpc
from oslo_limit import fixture as limit_fixture

from nova_saferaces.scheduler.fastpath import index
from nova_saferaces.scheduler.fastpath import providers
from tests.differential import activity
from tests.differential import allowed
from tests.differential import history
from tests.differential import holds
from tests.differential import hypervisor
from tests.differential import operations
from tests.differential import state
from tests.functional import base
from tests.functional import interleave

#: What each name in `Layout.options` sets: {(group, option): value}.
OPTIONS = {
    'soft-delete': {(None, 'reclaim_instance_interval'): 3600},
    'same-host-resize': {(None, 'allow_resize_to_same_host'): True},
    'packing': {('filter_scheduler', 'ram_weight_multiplier'): -5.0},
    'two-io-ops': {('filter_scheduler', 'max_io_ops_per_host'): 2},
    'pci-in-placement': {
        ('pci', 'report_in_placement'): True,
        ('filter_scheduler', 'pci_in_placement'): True,
    },
}

#: The HTTP status of each call, and the state once they had all ended.
Outcome = collections.namedtuple('Outcome', 'statuses state')


class Cloud(base.Cloud):
    """Starts with an API and a conductor. `build` adds the rest."""

    NUMBER_OF_CELLS = 2
    HOSTS = 0
    SCHEDULERS = 0
    EXTRA_FILTERS = (
        'AggregateInstanceExtraSpecsFilter',
        'IoOpsFilter',
        'NUMATopologyFilter',
        'PciPassthroughFilter',
    )

    # The base class tells the two sides apart by its test method.
    def with_plugin(self):
        pass

    @base.only_on_stock
    def stock(self):
        pass

    def configure(self):
        self.activity = self.useFixture(activity.Activity())
        logging.disable(logging.INFO)
        self.flags(report_interval=0)
        self.flags(
            hypervisor_version_weight_multiplier=0.001,
            group='filter_scheduler',
        )
        self.flags(
            skip_hypervisor_version_check_on_lm=True, group='workarounds'
        )
        card = hypervisor.PCI_CARD
        self.flags(
            device_spec=[json.dumps(card)],
            alias=[json.dumps({**card, 'name': 'card'})],
            group='pci',
        )
        self.stub_out(
            'nova.api.openstack.identity.verify_project_id', lambda *_: True
        )

    def start(self):
        os.environ['OS_TEST_TIMEOUT'] = '0'  # It serves many tests.
        self.setUp()
        # Nothing reads notifications, and they are costly to make.
        self.wrap(type(rpc.NOTIFIER), 'is_enabled', lambda *_: False)
        # As in production. Or a forced delete on a dead host would fail.
        self.patch(rpc.LegacyValidatingNotifier, 'fatal', False)
        self.patch(index.Keeper, 'start', lambda _: None)
        # So that the index must notice each change by its usual signs.
        self.patch(providers, '_THOROUGH_AFTER', (10**6, 10**6))
        self.holds = holds.Holds(self)
        for name, (vcpus, specs, _) in history.FLAVORS.items():
            self._create_flavor(
                name, name, 512 * vcpus, vcpus, 1, 0, extra_spec=specs or None
            )
        self.aggregates = {
            name: self.api.post_aggregate(
                {'aggregate': {'name': name, 'availability_zone': zone}}
            )
            for name, zone in history.AGGREGATES.items()
        }
        operations.set_metadata(self, 'rack', fast='yes')
        self.groups = {}
        self._warm_up()

    def _warm_up(self):
        """Have Nova compile its queries once, and not in every copy."""
        self.build(history.Layout(hosts=0))
        for call in (
            history.Call('add_host', 'retired1'),
            history.Call('add_host', 'retired2'),
            history.Call('boot', 'old', flavor='small', group='group'),
            history.Call('live_migrate', 'old'),
            history.Call('resize', 'old', flavor='medium'),
            history.Call('confirm', 'old'),
            history.Call('delete', 'old'),
            history.Call('delete_group', 'group'),
        ):
            self.run_call(call)
        for service in (self.scheduler, *self.computes.values()):
            service.stop()
        for service in self.api.get_services(binary='nova-compute'):
            self.api.api_delete(f'/os-services/{service["id"]}')
        self.computes.clear()
        self.host_mappings.clear()

    def build(self, layout):
        self.layout = layout
        for name in layout.options:
            for (group, option), value in OPTIONS[name].items():
                self.flags(group=group, **{option: value})
        self._count_quota(layout.counting)
        driver = hypervisor.DRIVERS[layout.hardware]
        self.stub_out(f'nova.virt.{self.DRIVER}', driver)
        self.scheduler = self.start_scheduler('scheduler')
        for number in range(layout.hosts):
            operations.add_host(self, f'host{number}')
        operations.create_group(self, 'group', layout.policy)
        if layout.quota:
            operations.set_quota(self, **layout.quota)
        self.activity.run_until_done()
        return state.read(self)

    def _count_quota(self, counting):
        self.flags(
            count_usage_from_placement=counting == 'placement', group='quota'
        )
        if counting == 'unified':
            self.flags(
                driver='nova.quota.UnifiedLimitsDriver',
                group='quota',
            )
            names = sum(history.UNIFIED_NAMES.values(), [])
            names += ['server_metadata_items', 'server_injected_files']
            names += ['class:DISK_GB', 'class:VGPU', 'class:CUSTOM_METAL']
            names += ['class:CUSTOM_PCI_8086_1520']
            self.unified_limits = dict.fromkeys(names, 10**6)
            self.useFixture(
                limit_fixture.LimitFixture(self.unified_limits, {})
            )
            # It would ask keystone which limits are registered.
            self.stub_out('nova.limit.utils.should_enforce', lambda _: True)

    def report_servers(self, host):
        """Twice, since stock trusts its list once a report confirms it."""
        context = self.new_context()
        cell = self.host_mappings[host].cell_mapping
        with nova_context.target_cell(context, cell) as in_cell:
            for _ in range(2):
                self.computes[host].manager._sync_scheduler_instance_info(
                    in_cell
                )

    def server_id(self, name):
        return state.server_ids(self).get(name, base.new_uuids(1)[0])

    def _refresh_index(self):
        """With two cells there is none, so that both paths are compared."""
        if self.protected and self.layout.cells == 1 and self.layout.hosts:
            hosts = self.scheduler.manager.host_manager
            hosts.candidate_source.keeper.refresh()

    def run_call(self, call):
        self._refresh_index()
        outcome = self._finish([self._start(call)])
        if not self.protected and allowed.leaves_phantoms_on_stock(call):
            for host in self.computes:
                self.report_servers(host)
            self.activity.run_until_done()
        return outcome

    def run_overlap(self, overlap):
        self._refresh_index()
        started, gates = [], []
        for call in overlap.calls:
            gates.append(self.holds.hold_only(call.held))
            started.append(self._start(call))
            self.activity.run_until_blocked()
        for gate in reversed(gates) if overlap.last_first else gates:
            gate.open()
            self.activity.run_until_blocked()
        # What a deleted server still holds is promised free after a sweep.
        self.activity.run_until_done()
        self.sweep()
        return self._finish(started)

    def steps_held(self):
        return self.holds.reached

    def _start(self, call):
        target = [call.target] if call.target else []
        operation = getattr(operations, call.operation)
        work = functools.partial(operation, self, *target, **call.arguments)
        return self.activity.watch(interleave.start(work))

    def _finish(self, started):
        self.activity.run_until_done()
        responses = [future.result() for future in started]
        statuses = [getattr(r, 'status_code', 200) for r in responses]
        return Outcome(statuses, state.read(self))
