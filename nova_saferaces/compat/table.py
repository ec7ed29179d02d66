"""The patch set: all that the plugin changes in Nova, or relies on.

A heading names a package, module or class. Each line below it gives an action
(see ACTIONS) and the names there to which it applies. A colon follows the
module's name, and `*` is the whole module.

- `name(a, b)` must take these parameters. A last `...` allows more.
- `name -> ours` is installed at start-up; `ours` is in this package.
- `new|old` is whichever of the two this release has, and `name?` is missing
  from some releases.
- `name[key]` is an item of a dict, or an event of a SQLAlchemy class.

After changing a row, run tools/fingerprints.py and tools/generate_docs.py.
"""

from __future__ import annotations

from collections.abc import Iterator
import functools
import importlib
import re
from typing import NamedTuple

PURE = 'assume pure'
ACTIONS = {
    'replace': 'Nova gets our object in place of its own.',
    'wrap': "Our function is called, and calls Nova's.",
    'listen': 'Our function is called on this event.',
    'override': "Our subclass has its own method, which mostly calls Nova's.",
    'bypass': "Our code does this work, and Nova's is not called.",
    PURE: 'Its answer is reused for hosts that are alike.',
    'use': 'We call or read it, although it is not a public interface.',
}


class Group(NamedTuple):
    services: str
    #: The option in [saferaces] that turns the change off.
    switch: str | None
    reason: str
    names: str
    #: Its `->` rows are installed early, while nova.conf is parsed.
    is_hook: bool = False


_ALL = 'api conductor scheduler'

# Each group: its services, its switch, why it is there, and its names.
GROUPS = (
    Group('api', None, 'Starts the compute API protected.', """
nova.api.openstack.compute.routes:APIRouterV21
  wrap __init__ -> startup.api_router
""", is_hook=True),
    Group('conductor', None, 'Starts the conductor protected.', """
nova.service
  replace SERVICE_MANAGERS[nova-conductor] -> startup.conductor_manager
nova.conductor.manager:ConductorManager
  override __init__
  use additional_endpoints compute_task_mgr
nova.conductor.manager:ComputeTaskManager
  override __init__ reset(self)
  use compute_rpcapi query_client
""", is_hook=True),
    Group('scheduler', None, 'Starts the scheduler protected.', """
nova.service
  replace SERVICE_MANAGERS[nova-scheduler] -> startup.scheduler_manager
nova.scheduler.manager
  replace host_manager
  override SchedulerManager.__init__
nova.scheduler.host_manager:HostManager
  override __init__
""", is_hook=True),
    Group('scheduler', None,
          "Records each decision, and in shadow mode keeps Nova's own host "
          'manager current.', """
nova.scheduler.host_manager:HostManager
  override get_filtered_hosts(self, hosts, ...) get_weighed_hosts
nova.scheduler.manager:SchedulerManager
  override reset(self) update_aggregates delete_aggregate update_instance_info
    delete_instance_info sync_instance_info
"""),
    Group('conductor scheduler', None,
          'Starts our work in each worker, and tells `status` that the '
          'service is protected.', """
nova.baserpc:BaseRPCAPI
  wrap ping(self, context, arg) -> coordination.service_registry.ping
  use service_name
nova.manager:Manager
  override pre_start_hook periodic_tasks
  use service_name
"""),
    Group('api conductor', None,
          'The list of cells is read once, so servers in a new cell are '
          'neither listed nor counted until a restart.', """
nova.compute.api
  wrap load_cells() -> cloud.cell_list.load_api_cells
  use CELLS
nova.context
  wrap load_cells() -> cloud.cell_list.load_context_cells
  use CELLS
"""),
    Group(_ALL, None,
          'A call to placement can hang for ever, and a lost reply looks '
          'like a refusal.', """
nova.scheduler.client.report:SchedulerReportClient
  override __init__(self, adapter) get(self, url, version, global_request_id)
    post(self, url, data, version, global_request_id)
    put(self, url, data, version, global_request_id)
    delete(self, url, version, global_request_id)
  use _client
"""),
    Group(_ALL, None,
          'A Galera node that lags does not show what other requests have '
          'committed.', """
sqlalchemy.pool
  listen Pool[checkout] -> db.galera.on_checkout
"""),
    Group('api', None,
          'On Galera, a GET would otherwise wait for a node that lags, and '
          'for any schema change on the cluster.', """
nova.api.openstack.wsgi:Resource
  wrap _process_stack(self, request, action, action_args, content_type, body,
    accept) -> db.galera.process_stack
nova.api.metadata.base
  wrap get_metadata_by_instance_id -> db.galera.get_metadata
"""),
    Group('api', 'serialize_aggregates',
          'Parallel changes to aggregates put a host in two zones, or reach '
          'the schedulers out of order (Launchpad 1747622). Only one node of '
          'a host is changed in placement.', """
nova.compute.api
  replace AggregateAPI -> api.aggregates.AggregateAPI
nova.compute.api:AggregateAPI
  override __init__ placement_client
    update_aggregate(self, context, aggregate_id, values)
    update_aggregate_metadata(self, context, aggregate_id, metadata)
    delete_aggregate(self, context, aggregate_id)
    add_host_to_aggregate(self, context, aggregate_id, host_name)
    remove_host_from_aggregate(self, context, aggregate_id, host_name)
    ensure_no_instances_need_to_move_az_when_host_removed?
  use query_client
nova.scheduler.client.query:SchedulerQueryClient
  override update_aggregates(self, context, aggregates)
    delete_aggregate(self, context, aggregate)
nova.scheduler.client.report:SchedulerReportClient
  bypass aggregate_add_host(self, context, agg_uuid, host_name, ...)
  use aggregate_remove_host(self, context, agg_uuid, host_name)
sqlalchemy.orm
  listen Session[before_commit] -> api.aggregates.check_lease
"""),
    Group('api', 'admit_quota',
          'Parallel requests do not count each other, so a project gets more '
          'than its quota, or less.', """
nova.compute.api
  replace API -> api.quota.API
nova.compute.api:API
  override _provision_instances(self, context, flavor, min_count, max_count,
    base_options, boot_meta, security_groups, block_device_mapping, ...)
    _check_quota_for_upsize(context, instance, current_flavor, new_flavor,
    is_bfv, is_revert) restore(self, context, instance)
    _check_quota_unshelve_offloaded(context, instance, request_spec)
nova.api.openstack.wsgi:Resource
  wrap dispatch(self, method, request, action_args) -> api.quota.dispatch
nova.objects.quotas:Quotas
  wrap check_deltas(context, deltas, ...) -> api.quota.check_deltas
nova.limit.local
  wrap enforce_db_limit(context, entity_type, entity_scope, delta)
    -> api.quota.enforce_db_limit
nova.limit.placement
  wrap enforce_num_instances_and_resources|enforce_num_instances_and_flavor
    -> api.quota.enforce_servers
    _get_usage(context, project_id, resource_names) -> api.usage.add_to_limits
nova.quota
  wrap _instances_cores_ram_count_legacy(context, project_id, user_id)
    -> api.usage.add_to_cells
    _instances_cores_ram_count_api_db_placement(context, project_id, user_id)
    -> api.usage.add_to_placement
nova
  use exception:ValidationError db.main.models:InstanceAction.request_id
nova.db.api.models
  use InstanceGroupMember.group_id BuildRequest.project_id RequestSpec.spec
"""),
    Group('conductor', None,
          'A repeated message builds a server twice, and an unexpected error '
          'leaves a server in BUILD or an evacuation open.', """
nova.conductor.manager:ComputeTaskManager
  override schedule_and_build_instances(self, context, build_requests,
    request_specs, image, admin_password, injected_files, requested_networks,
    block_device_mapping, tags)
    build_instances(self, context, instances, image, filter_properties,
    admin_password, injected_files, requested_networks, security_groups,
    block_device_mapping, legacy_bdm, request_spec, host_lists)
    _schedule_instances(self, context, request_spec, instance_uuids,
    return_alternates) _set_vm_state_and_notify(self, context, instance_uuid,
    method, updates, ex, request_spec)
nova
  use conductor.manager:targets_cell(fn)
    objects.instance_group:InstanceGroup._rules
"""),
    Group('conductor', None,
          'A late message or a slow conductor goes on with an operation that '
          'has been ended.', """
nova.db.main.api
  wrap action_event_start(context, values)
    -> recovery.fence.action_event_start
    action_event_finish(context, values) -> cloud.actions.action_event_finish
nova.objects.instance_mapping:InstanceMapping
  wrap destroy -> conductor.ended_boots.destroy_mapping
nova.conductor.manager:ComputeTaskManager
  override _map_instance_to_cell(context, instance, cell)
    _delete_build_request(self, context, build_request, instance, cell, ...)
nova.db.main.models
  use InstanceAction.message InstanceActionEvent.details
"""),
    Group('scheduler', 'recover_operations',
          'An operation whose conductor dies, or whose message is lost, is '
          'stuck for ever.', """
nova.compute.rpcapi:ComputeAPI
  use terminate_instance(self, ctxt, instance, bdms)
    soft_delete_instance(self, ctxt, instance)
    confirm_resize(self, ctxt, instance, migration, host, ...)
    revert_resize(self, ctxt, instance, migration, host, request_spec)
    shelve_offload_instance(self, ctxt, instance, clean_shutdown, accel_uuids)
nova.db.main.models
  use InstanceActionEvent.details InstanceFault.message Service.last_seen_up
"""),
    Group('conductor', 'release_claims',
          'A build or a move that fails in the conductor keeps its '
          'allocations.', """
nova.conductor.manager:ComputeTaskManager
  override _bury_in_cell0(self, context, request_spec, exc, build_requests,
    instances, block_device_mapping, tags)
    _cleanup_build_artifacts(self, context, exc, instances, build_requests,
    request_specs, block_device_mappings, tags, cell_mapping_cache)
    _cleanup_when_reschedule_fails(self, context, instance, ...)
    _cold_migrate(self, context, instance, ...)
    _live_migrate(self, context, instance, ...)
    unshelve_instance(self, context, instance, ...)
    rebuild_instance(self, context, instance, orig_image_ref, image_ref,
    injected_files, new_pass, orig_sys_metadata, bdms, recreate, ...)
nova.compute.rpcapi:ComputeAPI
  override prep_resize prep_snapshot_based_resize_at_dest live_migration
    rebuild_instance unshelve_instance start_instance
"""),
    Group('conductor', 'ensure_retry',
          'A build that carries no retry information is never rescheduled '
          '(Launchpad 1671648).', """
nova.compute.rpcapi:ComputeAPI
  override build_and_run_instance(self, ctxt, instance, host, image,
    request_spec, filter_properties, admin_password, injected_files,
    requested_networks, security_groups, block_device_mapping, node, ...)
"""),
    Group('conductor', 'resend_requests',
          'A request fails when the scheduler that has it dies.', """
nova.scheduler.client.query:SchedulerQueryClient
  override __init__ select_destinations(self, context, spec_obj,
    instance_uuids, return_objects, return_alternates)
  use scheduler_rpcapi
nova.scheduler.rpcapi:SchedulerAPI
  use client select_destinations(self, ctxt, spec_obj, instance_uuids,
    return_objects, return_alternates)
nova.rpc
  use get_client(target, version_cap, serializer, ...)
"""),
    Group('conductor', 'idempotent_claims',
          "A reschedule can claim twice, or against its group's policy.", """
nova.conductor.manager:ComputeTaskManager
  override report_client _build_cold_migrate_task(self, ...)
nova.conductor.tasks.migrate:MigrationTask
  use _reschedule(self) host_list reportclient request_spec
nova.scheduler.client.report:SchedulerReportClient
  bypass claim_resources(self, context, consumer_uuid, alloc_request,
    project_id, user_id, allocation_request_version, consumer_generation)
"""),
    Group('scheduler', 'idempotent_claims',
          'A repeated request doubles its allocations, and one that fails '
          'half way keeps some (Launchpad 1795992). Parallel requests do not '
          "see each other's claims or group members.", """
nova.scheduler.manager:SchedulerManager
  override select_destinations(self, context, request_spec, filter_properties,
    spec_obj, instance_uuids, return_objects, return_alternates)
  bypass _select_destinations _schedule _ensure_sufficient_hosts
    _cleanup_allocations _get_alternate_hosts _get_all_host_states
  use _sentinel _get_sorted_hosts(self, spec_obj, host_states, index)
    _consume_selected_host(selected_host, spec_obj, instance_uuid)
nova.scheduler
  bypass utils:claim_resources
    client.report:SchedulerReportClient.claim_resources
  use request_filter:process_reqspec(ctxt, request_spec)
    client.report:SAME_SUBTREE_VERSION
    client.report:SchedulerReportClient.get_allocation_candidates(self,
    context, resources)
nova.scheduler.utils
  use ResourceRequest._limit
    resources_from_request_spec(ctxt, spec_obj, host_manager,
    enable_pinning_translate)
nova
  use network.model:NetworkInfo.has_port_with_allocation(self)
    network.model:VNIC_TYPES_ACCELERATOR
    objects.selection:Selection.from_host_state(host_state, allocation_request,
    allocation_request_version)
    compute.utils:notify_about_scheduler_action(context, request_spec, action,
    phase, ...)
"""),
    Group('scheduler', 'idempotent_claims',
          'Listens for requests that a conductor sends again, for as long as '
          'the service runs.', """
nova.service:Service
  wrap stop(self) -> scheduler.manager.stop_service
  use manager
nova
  override manager:Manager.post_start_hook
    scheduler.manager:SchedulerManager.graceful_shutdown?
"""),
    Group('scheduler', 'verify_aggregates',
          'A lost or late message leaves aggregates wrong in a scheduler '
          'until it restarts (Launchpad 1747622).', """
nova.scheduler.host_manager:HostManager
  override _init_aggregates(self) _get_aggregates_info(self, host)
    update_aggregates delete_aggregate
  use refresh_cells_caches(self)
nova.objects.aggregate:Aggregate
  use _from_db_object(context, aggregate, db_aggregate)
"""),
    Group('scheduler', 'private_snapshots',
          "Requests share each host's list of instances, and change it under "
          'each other (as in Launchpad 1739323).', """
nova.scheduler.host_manager:HostManager
  override _get_instance_info(self, context, compute)
"""),
    Group('scheduler', 'cache_hosts',
          'Speed: each request builds the state of every host anew.', """
nova.scheduler.host_manager:HostManager
  override get_host_states_by_uuids(self, context, compute_uuids, spec_obj)
    _init_instance_info(self, computes_by_cell) update_instance_info
    delete_instance_info sync_instance_info
  bypass host_state_cls(self, host, node, cell, ...) _get_instances_by_host
    _get_computes_for_cells(self, ...) _get_host_states(self, ...)
  use _instance_info
nova.scheduler.host_manager:HostState
  override consume_from_request(self, spec_obj)
  bypass update _update_from_compute_node(self, compute)
nova.objects.compute_node:ComputeNode
  use _from_db_object(context, compute, db_compute)
nova
  override scheduler.filters:HostFilterHandler.__init__
    scheduler.weights:HostWeightHandler.__init__
    filters:BaseFilterHandler.get_filtered_objects(self, filters, objs,
    spec_obj, index) weights:BaseWeightHandler.get_weighed_objects(self,
    weighers, obj_list, weighing_properties)
  use weights:normalize(weight_list, minval, maxval)
"""),
    Group('scheduler', 'cache_hosts',
          'Speed: a filter is asked once for hosts that are alike.', """
nova
  assume pure filters:* servicegroup.api:API.service_is_up
    servicegroup.drivers.db:DbDriver.is_up scheduler.utils:parse_options
    virt.hardware:numa_fit_instance_to_host
nova.scheduler
  assume pure filters:*
nova.scheduler.filters
  assume pure utils:* extra_specs_ops:*
    affinity_filter:DifferentHostFilter affinity_filter:SameHostFilter
    affinity_filter:ServerGroupAffinityFilter
    affinity_filter:ServerGroupAntiAffinityFilter
    affinity_filter:SimpleCIDRAffinityFilter all_hosts_filter:AllHostsFilter
    aggregate_image_properties_isolation:AggregateImagePropertiesIsolation
    aggregate_instance_extra_specs:AggregateInstanceExtraSpecsFilter
    aggregate_multitenancy_isolation:AggregateMultiTenancyIsolation
    compute_capabilities_filter:ComputeCapabilitiesFilter
    compute_filter:ComputeFilter image_props_filter:ImagePropertiesFilter
    io_ops_filter:AggregateIoOpsFilter io_ops_filter:IoOpsFilter
    isolated_hosts_filter:IsolatedHostsFilter json_filter:JsonFilter
    metrics_filter:MetricsFilter num_instances_filter:NumInstancesFilter
    num_instances_filter:AggregateNumInstancesFilter
    numa_topology_filter:NUMATopologyFilter
    pci_passthrough_filter:PciPassthroughFilter
    type_filter:AggregateTypeAffinityFilter
"""),
    Group('scheduler', 'cache_hosts',
          'Speed: a weigher is asked once for hosts that are alike.', """
nova
  assume pure weights:*
nova.scheduler
  assume pure weights:* filters.utils:* utils:get_weight_multiplier
    utils:parse_options
nova.scheduler.weights
  assume pure affinity:ServerGroupSoftAffinityWeigher
    affinity:ServerGroupSoftAntiAffinityWeigher compute:BuildFailureWeigher
    cpu:CPUWeigher cross_cell:CrossCellWeigher disk:DiskWeigher
    hypervisor_version:HypervisorVersionWeigher io_ops:IoOpsWeigher
    image_props:ImagePropertiesWeigher? metrics:MetricsWeigher pci:PCIWeigher
    num_instances:NumInstancesWeigher ram:RAMWeigher
"""),
    Group('scheduler', None, "Reads Nova's databases directly.", """
nova.db.api.models
  use Aggregate.uuid AggregateHost.host AggregateMetadata.value
    BuildRequest.instance_uuid HostMapping.host InstanceGroup.uuid
    InstanceGroupMember.instance_uuid InstanceGroupPolicy.rules
nova.db.main.models
  use BlockDeviceMapping.destination_type ComputeNode.hypervisor_type
    Migration.source_node Service.binary
"""),
    Group(_ALL, None, "Reads Nova's databases and placement directly.", """
nova.db.api
  use api:context_manager api:get_engine() models:CellMapping.uuid
    models:HostMapping.cell_id models:InstanceMapping.queued_for_delete
nova.db.main
  use api:get_context_manager(context) models:ComputeNode.hypervisor_hostname
    models:Instance.task_state models:InstanceSystemMetadata.key
    models:Migration.dest_node
nova.context
  use scatter_gather_cells(context, cell_mappings, timeout, fn, ...)
nova.scheduler.client.report
  use CONSUMER_GENERATION_VERSION report_client_singleton()
nova.scheduler.utils
  use ResourceRequest.from_request_spec(request_spec, ...)
    ResourceRequest.merged_resources(self) request_is_rebuild(spec_obj)
"""),
)  # fmt: skip


class Row(NamedTuple):
    group: Group
    action: str
    #: As `module:Class.attribute`.
    name: str
    parameters: list[str] | None
    ours: str | None
    is_optional: bool

    @property
    def dotted(self) -> str:
        return self.name.replace(':', '.')

    def is_on(self, switches: object) -> bool:
        return not self.group.switch or getattr(switches, self.group.switch)

    @property
    def is_plugin(self) -> bool:
        """Whether it names a filter or a weigher."""
        return self.action == PURE and bool(
            re.search(r':[A-Z]\w+$', self.name)
        )

    @property
    def bodies(self) -> list[str]:
        """The code that has a fingerprint: for a plugin, its whole module."""
        if self.action in ('replace', 'listen', 'use'):
            return []  # What replaces a class has rows for its overrides.
        if self.is_plugin:
            return [self.name.partition(':')[0] + ':*']
        module, _, path = self.name.partition(':')
        return [f'{module}:{each}' for each in path.split('|')]


_LINE = re.compile(rf'  ({"|".join(ACTIONS)}) (.*)')
_NAME = re.compile(r'([^\s(?]+)(\?)?(?:\((.*?)\))?(?: -> (\S+))?')


def _rows(group: Group) -> Iterator[Row]:
    for line in re.sub(r'\n {4}', ' ', group.names).strip().splitlines():
        if not (entry := _LINE.fullmatch(line)):
            heading = line
            continue
        for match in _NAME.finditer(entry[2]):
            name, optional, listed, ours = match.groups()
            yield Row(
                group,
                entry[1],
                heading + ('.' if ':' in heading + name else ':') + name,
                None if listed is None else listed.replace(',', ' ').split(),
                ours and f'nova_saferaces.{ours}',
                bool(optional),
            )


ROWS = [row for group in GROUPS for row in _rows(group)]


def rows_of(service: str) -> list[Row]:
    return [row for row in ROWS if service in row.group.services.split()]


def locate(name: str) -> tuple[object, str]:
    """Nova's module or class that holds a name, and the name there."""
    module, _, path = name.partition('[')[0].partition(':')
    *classes, last = path.split('.')
    owner = functools.reduce(getattr, classes, importlib.import_module(module))
    while classes and owner.__module__.startswith('nova_saferaces.'):
        owner = owner.__base__  # Our subclass has replaced it.
    names = last.split('|')
    return owner, next((n for n in names if hasattr(owner, n)), names[0])
