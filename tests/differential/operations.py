"""The calls that a history can make. Those to the API return its response."""

from tests.differential import history
from tests.functional import base

# Servers


def boot(cloud, name, flavor, group=None, zone=None, volume=False, **counts):
    fields = {'name': name, **counts}
    if zone:
        fields['availability_zone'] = zone
    if volume:
        disk = {
            'source_type': 'image',
            'uuid': base.IMAGE,
            'destination_type': 'volume',
            'volume_size': 1,
            'boot_index': 0,
        }
        fields.update(imageRef='', block_device_mapping_v2=[disk])
    hints = group and {'group': cloud.groups[group]}
    return cloud.ask_to_boot(flavor, hints=hints, **fields)


multi_create = boot


def delete(cloud, server):
    if 'soft-delete' in cloud.layout.options:
        return _act(cloud, server, 'forceDelete')
    return soft_delete(cloud, server)


def soft_delete(cloud, server):
    return cloud.call('DELETE', f'/servers/{cloud.server_id(server)}')


def restore(cloud, server):
    return _act(cloud, server, 'restore')


def resize(cloud, server, flavor):
    return _act(cloud, server, 'resize', {'flavorRef': flavor})


def confirm(cloud, server):
    return _act(cloud, server, 'confirmResize')


def revert(cloud, server):
    return _act(cloud, server, 'revertResize')


def migrate(cloud, server, host=None):
    return _act(cloud, server, 'migrate', {'host': host})


def live_migrate(cloud, server, host=None):
    arguments = {'host': host, 'block_migration': 'auto'}
    return _act(cloud, server, 'os-migrateLive', arguments)


def evacuate(cloud, server, down):
    """The host stays down until it is restarted."""
    cloud.set_service(down, forced_down=True)
    return _act(cloud, server, 'evacuate', {})


def shelve(cloud, server):
    return _act(cloud, server, 'shelve')


def unshelve(cloud, server):
    return _act(cloud, server, 'unshelve')


def rebuild(cloud, server, new_image=False):
    """With a new image, the scheduler is asked about the server's host."""
    other = 'a2459075-d96c-40d5-893e-577ff92e721c'
    image = other if new_image else base.IMAGE
    return _act(cloud, server, 'rebuild', {'imageRef': image})


def _act(cloud, server, action, arguments=None):
    path = f'/servers/{cloud.server_id(server)}/action'
    return cloud.call('POST', path, {action: arguments})


# Aggregates


def add_to_aggregate(cloud, aggregate, host):
    return _change(cloud, aggregate, add_host={'host': host})


def remove_from_aggregate(cloud, aggregate, host):
    return _change(cloud, aggregate, remove_host={'host': host})


def set_metadata(cloud, aggregate, **metadata):
    return _change(cloud, aggregate, set_metadata={'metadata': metadata})


def sort_node(cloud, aggregate, node):
    """In placement alone, as operators do with bare-metal nodes."""
    provider = cloud._get_provider_uuid_by_name(node)
    cloud.placement.put(
        f'/resource_providers/{provider}/aggregates',
        [cloud.aggregates[aggregate]['uuid']],
        version='1.1',
    )


def _change(cloud, aggregate, **action):
    return cloud.change_aggregate(cloud.aggregates[aggregate]['id'], **action)


# Groups and quota


def create_group(cloud, group, policy):
    body = {'name': group, 'policy': policy}
    if policy == 'two-a-host':
        body.update(policy='anti-affinity', rules={'max_server_per_host': 2})
    response = cloud.call('POST', '/os-server-groups', {'server_group': body})
    if response.ok:
        cloud.groups[group] = response.json()['server_group']['id']
    return response


def delete_group(cloud, group):
    return cloud.call('DELETE', f'/os-server-groups/{cloud.groups[group]}')


def set_quota(cloud, **limits):
    if cloud.layout.counting == 'unified':
        for name, limit in limits.items():
            for unified_name in history.UNIFIED_NAMES[name]:
                cloud.unified_limits[unified_name] = limit
        return None
    path = f'/os-quota-sets/{cloud.api.project_id}'
    return cloud.call('PUT', path, {'quota_set': {**limits, 'force': True}})


# Hosts


def disable_host(cloud, host):
    cloud.set_service(host, status='disabled')


def enable_host(cloud, host):
    cloud.set_service(host, status='enabled')


def add_host(cloud, host):
    cell = len(cloud.computes) % cloud.layout.cells + 1
    cloud._start_compute(host, cell_name=f'cell{cell}')
    cloud.report_servers(host)


def restart_host(cloud, host):
    cloud.computes[host] = cloud.restart_compute_service(cloud.computes[host])
    cloud.set_service(host, forced_down=False)


def run_periodic_tasks(cloud):
    cloud._run_periodics()
    cloud.sweep()
