"""Every non-public name of Nova's that we override or call.

Each is checked at start-up. A method is listed with the parameters we pass
it or take in its place; a trailing `...` allows more after those. A class's
attribute may also be one that its constructor sets.
"""

from __future__ import annotations

import functools
import importlib
from importlib import metadata
import inspect
from typing import Any

OLDEST_SUPPORTED = 28
NEWEST_TESTED = 34

_EVERYWHERE = """
nova.baserpc:BaseRPCAPI.ping(self, context, arg)
nova.baserpc:BaseRPCAPI.service_name
nova.compute.api:CELLS
nova.compute.api:load_cells()
nova.context:CELLS
nova.context:load_cells()
nova.db.api.api:context_manager
nova.db.api.api:get_engine()
nova.db.api.models:CellMapping.uuid
nova.db.api.models:HostMapping.cell_id
nova.db.api.models:InstanceMapping.queued_for_delete
nova.db.main.api:get_context_manager(context)
nova.db.main.models:ComputeNode.hypervisor_hostname
nova.db.main.models:Instance.task_state
nova.db.main.models:InstanceSystemMetadata.key
nova.db.main.models:Migration.dest_node
nova.context:scatter_gather_cells(context, cell_mappings, timeout, fn, ...)
nova.manager:Manager.service_name
nova.scheduler.client.report:CONSUMER_GENERATION_VERSION
nova.scheduler.client.report:report_client_singleton()
nova.scheduler.client.report:SchedulerReportClient.__init__(self, adapter)
nova.scheduler.client.report:SchedulerReportClient._client
nova.scheduler.client.report:SchedulerReportClient.get(self, url, version,
    global_request_id)
nova.scheduler.client.report:SchedulerReportClient.post(self, url, data,
    version, global_request_id)
nova.scheduler.client.report:SchedulerReportClient.put(self, url, data,
    version, global_request_id)
nova.scheduler.client.report:SchedulerReportClient.delete(self, url, version,
    global_request_id)
nova.scheduler.client.report:SchedulerReportClient.aggregate_add_host(self,
    context, agg_uuid, host_name, ...)
nova.scheduler.client.report:SchedulerReportClient.aggregate_remove_host(self,
    context, agg_uuid, host_name)
nova.scheduler.utils:ResourceRequest.from_request_spec(request_spec, ...)
nova.scheduler.utils:ResourceRequest.merged_resources(self)
nova.scheduler.utils:request_is_rebuild(spec_obj)
"""

_API = """
nova.compute.api:AggregateAPI.placement_client
nova.compute.api:AggregateAPI.query_client
nova.compute.api:AggregateAPI.update_aggregate(self, context, aggregate_id,
    values)
nova.compute.api:AggregateAPI.update_aggregate_metadata(self, context,
    aggregate_id, metadata)
nova.compute.api:AggregateAPI.delete_aggregate(self, context, aggregate_id)
nova.compute.api:AggregateAPI.add_host_to_aggregate(self, context,
    aggregate_id, host_name)
nova.compute.api:AggregateAPI.remove_host_from_aggregate(self, context,
    aggregate_id, host_name)
nova.compute.api:API._provision_instances(self, context, flavor, min_count,
    max_count, base_options, boot_meta, security_groups, block_device_mapping,
    ...)
nova.compute.api:API._check_quota_for_upsize(context, instance, current_flavor,
    new_flavor, is_bfv, is_revert)
nova.compute.api:API._check_quota_unshelve_offloaded(context, instance,
    request_spec)
nova.compute.api:API.restore(self, context, instance)
nova.api.openstack.wsgi:Resource.dispatch(self, method, request, action_args)
nova.limit.local:enforce_db_limit(context, entity_type, entity_scope, delta)
nova.objects.quotas:Quotas.check_deltas(context, deltas, ...)
nova.db.api.models:InstanceGroupMember.group_id
nova.db.main.models:InstanceAction.request_id
nova.db.api.models:BuildRequest.project_id
nova.db.api.models:RequestSpec.spec
nova.exception:ValidationError
nova.limit.placement:_get_usage(context, project_id, resource_names)
nova.quota:_instances_cores_ram_count_legacy(context, project_id, user_id)
nova.quota:_instances_cores_ram_count_api_db_placement(context, project_id,
    user_id)
nova.scheduler.client.query:SchedulerQueryClient.update_aggregates(self,
    context, aggregates)
nova.scheduler.client.query:SchedulerQueryClient.delete_aggregate(self,
    context, aggregate)
"""

_CONDUCTOR = """
nova.compute.rpcapi:ComputeAPI.build_and_run_instance(self, ctxt, instance,
    host, image, request_spec, filter_properties, admin_password,
    injected_files, requested_networks, security_groups, block_device_mapping,
    node, ...)
nova.compute.rpcapi:ComputeAPI.prep_resize
nova.compute.rpcapi:ComputeAPI.prep_snapshot_based_resize_at_dest
nova.compute.rpcapi:ComputeAPI.live_migration
nova.compute.rpcapi:ComputeAPI.rebuild_instance
nova.compute.rpcapi:ComputeAPI.unshelve_instance
nova.compute.rpcapi:ComputeAPI.start_instance
nova.conductor.manager:targets_cell(fn)
nova.conductor.manager:ConductorManager.additional_endpoints
nova.conductor.manager:ConductorManager.compute_task_mgr
nova.conductor.manager:ComputeTaskManager.compute_rpcapi
nova.conductor.manager:ComputeTaskManager.query_client
nova.conductor.manager:ComputeTaskManager.report_client
nova.conductor.manager:ComputeTaskManager.reset(self)
nova.conductor.manager:ComputeTaskManager.schedule_and_build_instances(self,
    context, build_requests, request_specs, image, admin_password,
    injected_files, requested_networks, block_device_mapping, tags)
nova.conductor.manager:ComputeTaskManager.build_instances(self, context,
    instances, image, filter_properties, admin_password, injected_files,
    requested_networks, security_groups, block_device_mapping, legacy_bdm,
    request_spec, host_lists)
nova.conductor.manager:ComputeTaskManager.rebuild_instance(self, context,
    instance, orig_image_ref, image_ref, injected_files, new_pass,
    orig_sys_metadata, bdms, recreate, ...)
nova.conductor.manager:ComputeTaskManager.unshelve_instance(self, context,
    instance, ...)
nova.conductor.manager:ComputeTaskManager._set_vm_state_and_notify(self,
    context, instance_uuid, method, updates, ex, request_spec)
nova.conductor.manager:ComputeTaskManager._schedule_instances(self, context,
    request_spec, instance_uuids, return_alternates)
nova.conductor.manager:ComputeTaskManager._bury_in_cell0(self, context,
    request_spec, exc, build_requests, instances, block_device_mapping, tags)
nova.conductor.manager:ComputeTaskManager._cleanup_build_artifacts(self,
    context, exc, instances, build_requests, request_specs,
    block_device_mappings, tags, cell_mapping_cache)
nova.conductor.manager:ComputeTaskManager._cleanup_when_reschedule_fails(self,
    context, instance, ...)
nova.conductor.manager:ComputeTaskManager._delete_build_request(self, context,
    build_request, ...)
nova.conductor.manager:ComputeTaskManager._build_cold_migrate_task(self, ...)
nova.conductor.manager:ComputeTaskManager._cold_migrate(self, context,
    instance, ...)
nova.conductor.manager:ComputeTaskManager._live_migrate(self, context,
    instance, ...)
nova.conductor.tasks.migrate:MigrationTask._reschedule(self)
nova.conductor.tasks.migrate:MigrationTask.host_list
nova.conductor.tasks.migrate:MigrationTask.reportclient
nova.conductor.tasks.migrate:MigrationTask.request_spec
nova.objects.instance_group:InstanceGroup._rules
nova.rpc:get_client(target, version_cap, serializer, ...)
nova.scheduler.client.query:SchedulerQueryClient.scheduler_rpcapi
nova.scheduler.client.query:SchedulerQueryClient.select_destinations(self,
    context, spec_obj, instance_uuids, return_objects, return_alternates)
nova.scheduler.client.report:SchedulerReportClient.claim_resources(self,
    context, consumer_uuid, alloc_request, project_id, user_id,
    allocation_request_version, consumer_generation)
nova.scheduler.rpcapi:SchedulerAPI.client
nova.scheduler.rpcapi:SchedulerAPI.select_destinations(self, ctxt, spec_obj,
    instance_uuids, return_objects, return_alternates)
"""

_SCHEDULER = """
nova.service:Service.manager
nova.service:Service.stop(self)
nova.compute.utils:notify_about_scheduler_action(context, request_spec, action,
    phase, ...)
nova.db.api.models:Aggregate.uuid
nova.db.api.models:AggregateHost.host
nova.db.api.models:AggregateMetadata.value
nova.db.api.models:BuildRequest.instance_uuid
nova.db.api.models:HostMapping.host
nova.db.api.models:InstanceGroup.uuid
nova.db.api.models:InstanceGroupMember.instance_uuid
nova.db.api.models:InstanceGroupPolicy.rules
nova.db.main.models:BlockDeviceMapping.destination_type
nova.db.main.models:ComputeNode.hypervisor_type
nova.db.main.models:Migration.source_node
nova.db.main.models:Service.binary
nova.network.model:NetworkInfo.has_port_with_allocation(self)
nova.network.model:VNIC_TYPES_ACCELERATOR
nova.objects.aggregate:Aggregate._from_db_object(context, aggregate,
    db_aggregate)
nova.objects.compute_node:ComputeNode._from_db_object(context, compute,
    db_compute)
nova.objects.selection:Selection.from_host_state(host_state,
    allocation_request, allocation_request_version)
nova.scheduler.client.report:SAME_SUBTREE_VERSION
nova.scheduler.client.report:SchedulerReportClient.get_allocation_candidates(
    self, context, resources)
nova.scheduler.filters:HostFilterHandler.get_filtered_objects(self, filters,
    objs, spec_obj, index)
nova.scheduler.host_manager:HostManager.host_state_cls(self, host, node, cell,
    ...)
nova.scheduler.host_manager:HostManager.get_host_states_by_uuids(self, context,
    compute_uuids, spec_obj)
nova.scheduler.host_manager:HostManager.refresh_cells_caches(self)
nova.scheduler.host_manager:HostManager._init_aggregates(self)
nova.scheduler.host_manager:HostManager._get_aggregates_info(self, host)
nova.scheduler.host_manager:HostManager._init_instance_info(self,
    computes_by_cell)
nova.scheduler.host_manager:HostManager._get_instance_info(self, context,
    compute)
nova.scheduler.host_manager:HostState._update_from_compute_node(self, compute)
nova.scheduler.host_manager:HostState.consume_from_request(self, spec_obj)
nova.scheduler.manager:host_manager
nova.scheduler.manager:SchedulerManager._sentinel
nova.scheduler.manager:SchedulerManager.select_destinations(self, context,
    request_spec, filter_properties, spec_obj, instance_uuids, return_objects,
    return_alternates)
nova.scheduler.manager:SchedulerManager._get_sorted_hosts(self, spec_obj,
    host_states, index)
nova.scheduler.manager:SchedulerManager._consume_selected_host(selected_host,
    spec_obj, instance_uuid)
nova.scheduler.request_filter:process_reqspec(ctxt, request_spec)
nova.scheduler.utils:resources_from_request_spec(ctxt, spec_obj, host_manager,
    enable_pinning_translate)
nova.scheduler.weights:HostWeightHandler.get_weighed_objects(self, weighers,
    obj_list, weighing_properties)
nova.weights:normalize(weight_list, minval, maxval)
"""

_BY_SERVICE = {'api': _API, 'conductor': _CONDUCTOR, 'scheduler': _SCHEDULER}


def is_newer_than_tested() -> bool:
    return _release() > NEWEST_TESTED


def too_old() -> str | None:
    if 0 < _release() < OLDEST_SUPPORTED:
        return (
            f'Nova {_release()} is older than Nova {OLDEST_SUPPORTED}, '
            f'the oldest that is supported'
        )
    return None


def differences(service: str) -> list[str]:
    """How the installed Nova differs from what `service` relies on."""
    if problem := too_old():
        return [problem]
    listed = (_EVERYWHERE + _BY_SERVICE[service]).replace('\n ', ' ')
    found = (_difference(line) for line in listed.splitlines() if line)
    return [difference for difference in found if difference]


def _release() -> int:
    """0 if unknown, as for a build from a checkout that has no tags."""
    major = metadata.version('nova').partition('.')[0]
    return int(major) if major.isdigit() else 0


def _difference(seam: str) -> str | None:
    path, is_callable, signature = seam.partition('(')
    module, _, attributes = path.partition(':')
    name = f'{module}.{attributes}'
    *owners, last = attributes.split('.')
    try:
        owner = functools.reduce(
            getattr, owners, importlib.import_module(module)
        )
        if not is_callable and _is_set_by_constructor(owner, last):
            return None
        target = getattr(owner, last)
    except (ImportError, AttributeError):
        return f'{name} is missing'
    if not is_callable:
        return None
    expected = signature.rstrip(')').replace(',', ' ').split()
    actual = list(inspect.signature(target).parameters)
    # A wrapper that hides the signature, as tracing and test doubles do.
    if actual[-2:] == ['args', 'kwargs']:
        return None
    if expected[-1:] == ['...']:
        expected, actual = expected[:-1], actual[: len(expected) - 1]
    if actual != expected:
        return f'{name} takes ({", ".join(actual)})'
    return None


def _is_set_by_constructor(owner: Any, attribute: str) -> bool:
    """Judged by the names in its code: building one would open connections."""
    constructors = (
        inspect.unwrap(base.__init__) for base in getattr(owner, '__mro__', ())
    )
    return any(
        attribute in constructor.__code__.co_names
        for constructor in constructors
        if inspect.isfunction(constructor)
    )
