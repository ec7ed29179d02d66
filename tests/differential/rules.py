"""What must hold once a cloud is at rest, however its calls overlapped."""

import collections

from tests.differential import history

_SHOWN_BY_FLAVOR = ('VCPU', 'PCPU', 'VGPU', 'CUSTOM_METAL')


def broken(state):
    """A sentence for each rule that the state breaks."""
    checks = (unfinished, _policies, _quota, _allocations, _aggregates)
    return {sentence for check in checks for sentence in check(state)}


def unfinished(state):
    for name, server in state.servers.items():
        if server.task or server.status in ('unbuilt', 'building'):
            yield f'{name} is stuck in {server.task or server.status}'


def _policies(state):
    for group, (policy, most) in state.groups.items():
        members = collections.Counter(
            server.host
            for server in state.servers.values()
            if server.group == group and server.status in ('active', 'resized')
        )
        if policy == 'affinity' and len(members) > 1:
            yield f'{group} has affinity, but is on {len(members)} hosts'
        excess = sum(max(0, count - most) for count in members.values())
        if policy == 'anti-affinity' and excess:
            yield f'{group} has {excess} too many members on a host'


def _quota(state):
    for name, (used, limit) in state.quota.items():
        if 0 <= limit < used:
            yield f'{used} {name} are used, of {limit}'


def _allocations(state):
    owners = set()
    for name, server in state.servers.items():
        if server.host:
            owners.add(name)
            yield from _holds_its_flavor(name, server, state)
        if server.status == 'resized':
            migration = f'{name} migration {len(server.migrations) - 1}'
            owners.add(migration)
            if migration not in state.allocations:
                yield f'{name} is resized, and nothing holds its source'
    for consumer in state.allocations.keys() - owners:
        yield f'{consumer} holds resources, and should hold none'


def _holds_its_flavor(name, server, state):
    nodes = dict(state.allocations.get(name, {}))
    held = nodes.pop(server.node, {})
    held = {kind: held[kind] for kind in _SHOWN_BY_FLAVOR if kind in held}
    if held != history.FLAVORS[server.flavor][2]:
        yield f'{name} is {server.flavor}, but holds {held} on its node'
    # The source of an evacuation is held until that host is restarted.
    if len(nodes) > server.migrations.count('done'):
        yield f'{name} holds resources on a node that it is not on'


def _aggregates(state):
    for host in state.hosts:
        zones = {
            zone
            for aggregate, zone in state.zones.items()
            if host in state.aggregates[aggregate]
        }
        if len(zones) > 1:
            yield f'{host} is in {len(zones)} zones'
    for aggregate, hosts in state.aggregates.items():
        nodes = state.provider_aggregates[aggregate]
        if {*hosts} != {*map(history.host_of, nodes)}:
            yield f'Nova and placement disagree about {aggregate}'


def refusal(call, status, before, after):
    """Why the call did not do all that it asked for, or None."""
    if status >= 400:
        return f'HTTP {status}'
    if call.operation in ('delete', 'soft_delete'):
        return None
    servers = {
        name: server
        for name, server in after.servers.items()
        if call.target in (name, name.rpartition('-')[0])
    }
    for name, server in servers.items():
        if server.faults > getattr(before.servers.get(name), 'faults', 0):
            return f'{name} has a fault'
        if call.operation == 'unshelve' and not server.host:
            return f'{name} is still shelved'
    if len(servers) < call.arguments.get('max_count', 0):
        return f'it got {len(servers)} servers'
    return None
